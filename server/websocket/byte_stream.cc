#include "server/websocket/byte_stream.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <sys/socket.h>

#include <cerrno>
#include <utility>

namespace reflexd {
namespace {

ByteStream::Result PlainResult(ssize_t count, ByteStream::Progress await) {
  if (count > 0)
    return {ByteStream::Progress::kDone, static_cast<size_t>(count)};
  const bool may_go_on = count < 0 && (errno == EAGAIN || errno == EINTR);
  return {may_go_on ? await : ByteStream::Progress::kEnded};
}

}  // namespace

ByteStream::ByteStream(int socket, SSL_CTX* tls)
    : socket_(socket), tls_(tls == nullptr ? nullptr : SSL_new(tls), SSL_free) {
  const int on = 1;
  setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  if (tls == nullptr) return;
  ended_ = tls_ == nullptr || SSL_set_fd(tls_.get(), socket) != 1;
  if (!ended_) SSL_set_accept_state(tls_.get());
}

ByteStream::Result ByteStream::Read(char* bytes, size_t size) {
  if (ended_) return {Progress::kEnded};
  if (tls_ == nullptr)
    return PlainResult(recv(socket_, bytes, size, 0), Progress::kAwaitReadable);
  ERR_clear_error();
  size_t count = 0;
  const int returned = SSL_read_ex(tls_.get(), bytes, size, &count);
  return TlsResult(returned, count);
}

ByteStream::Result ByteStream::Write(const char* bytes, size_t size) {
  if (ended_) return {Progress::kEnded};
  if (tls_ == nullptr) {
    return PlainResult(send(socket_, bytes, size, MSG_NOSIGNAL),
                       Progress::kAwaitWritable);
  }
  ERR_clear_error();
  size_t count = 0;
  const int returned = SSL_write_ex(tls_.get(), bytes, size, &count);
  return TlsResult(returned, count);
}

void ByteStream::End() {
  if (!std::exchange(ended_, true) && tls_ != nullptr) SSL_shutdown(tls_.get());
  shutdown(socket_, SHUT_RDWR);
}

ByteStream::Result ByteStream::TlsResult(int returned, size_t bytes) {
  switch (SSL_get_error(tls_.get(), returned)) {
    case SSL_ERROR_NONE:
      return {Progress::kDone, bytes};
    case SSL_ERROR_WANT_READ:
      return {Progress::kAwaitReadable};
    case SSL_ERROR_WANT_WRITE:
      return {Progress::kAwaitWritable};
    default:
      ended_ = true;  // OpenSSL allows no further call after an error.
      return {Progress::kEnded};
  }
}

}  // namespace reflexd
