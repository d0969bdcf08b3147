#pragma once

#include <cstddef>
#include <memory>

struct ssl_st;
struct ssl_ctx_st;

namespace reflexd {

// The bytes of a non-blocking TCP socket, through TLS or not. It never waits.
// Not thread-safe.
class ByteStream {
 public:
  // With anything but kDone, no bytes have moved. After kAwait..., repeat the
  // same call once the socket is ready.
  enum class Progress { kDone, kAwaitReadable, kAwaitWritable, kEnded };
  struct Result {
    Progress progress;
    size_t bytes = 0;
  };

  // Borrows `socket`. With `tls`, the first read makes the handshake.
  ByteStream(int socket, ssl_ctx_st* tls);

  Result Read(char* bytes, size_t size);
  Result Write(const char* bytes, size_t size);
  // Tells the client that no more will come. Every later call gives kEnded.
  void End();

 private:
  Result TlsResult(int returned, size_t bytes);

  const int socket_;
  std::unique_ptr<ssl_st, void (*)(ssl_st*)> tls_;
  bool ended_ = false;
};

}  // namespace reflexd
