#include "server/websocket/websocket.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/basic_stream_descriptor.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/websocket/stream.hpp>
#include <chrono>
#include <thread>
#include <utility>

namespace reflexd {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
namespace ws = boost::beast::websocket;

using Error = boost::system::error_code;
using Executor = asio::io_context::executor_type;
using Moved = std::function<void(Error, size_t bytes)>;

constexpr size_t kMaxHttpRequestBytes = size_t{16} * 1024;
constexpr size_t kMaxBytesOfWrite = size_t{64} * 1024;
constexpr size_t kMaxReasonBytes = 123;
// For the HTTP request, and again for the opening and the closing handshake.
constexpr std::chrono::seconds kLongestHandshake(60);
// A ping goes out half way, to notice a robot that lost power.
constexpr std::chrono::seconds kLongestSilence(60);

// A ByteStream that waits on its loop. Each operation keeps it alive.
class Wire : public std::enable_shared_from_this<Wire> {
 public:
  Wire(const Executor& executor, int socket, ssl_ctx_st* tls)
      : descriptor_(executor), bytes_(socket, tls) {
    Error error;
    descriptor_.assign(socket, error);
    if (!error) return;
    bytes_.End();
    close(socket);
  }

  Executor executor() { return descriptor_.get_executor(); }

  void Read(asio::mutable_buffer room, Moved then) {
    const auto read = [this, room]() -> ByteStream::Result {
      if (room.size() == 0) return {ByteStream::Progress::kDone};
      return bytes_.Read(static_cast<char*>(room.data()), room.size());
    };
    Try(read, std::move(then), /*has_waited=*/false);
  }

  // Gathers the buffers, so that a frame's header takes no packet of its own.
  template <typename Buffers>
  void Write(const Buffers& buffers, Moved then) {
    sending_.resize(std::min(asio::buffer_size(buffers), kMaxBytesOfWrite));
    asio::buffer_copy(asio::buffer(sending_), buffers);
    const auto write = [this]() -> ByteStream::Result {
      if (sending_.empty()) return {ByteStream::Progress::kDone};
      return bytes_.Write(sending_.data(), sending_.size());
    };
    Try(write, std::move(then), /*has_waited=*/false);
  }

  void Close() {
    if (!descriptor_.is_open()) return;
    bytes_.End();
    Error ignored;
    descriptor_.close(ignored);
  }

 private:
  using Descriptor = asio::posix::basic_stream_descriptor<Executor>;

  void Try(std::function<ByteStream::Result()> attempt, Moved then,
           bool has_waited) {
    using enum ByteStream::Progress;
    const ByteStream::Result result = attempt();
    if (result.progress == kAwaitReadable ||
        result.progress == kAwaitWritable) {
      return descriptor_.async_wait(
          result.progress == kAwaitReadable ? Descriptor::wait_read
                                            : Descriptor::wait_write,
          [self = shared_from_this(), attempt = std::move(attempt),
           then = std::move(then)](Error error) mutable {
            if (error) return then(error, 0);
            self->Try(std::move(attempt), std::move(then), /*has_waited=*/true);
          });
    }
    const Error error =
        result.progress == kDone ? Error() : Error(asio::error::eof);
    // Beast must not be called back inside the call that began the operation.
    if (has_waited) return then(error, result.bytes);
    asio::post(executor(), [then = std::move(then), error,
                            bytes = result.bytes] { then(error, bytes); });
  }

  Descriptor descriptor_;
  ByteStream bytes_;
  std::string sending_;
};

// A Wire as Beast wants it. One type for TLS and plaintext alike means that
// Beast is compiled only once.
struct BeastStream {
  using executor_type = Executor;

  Executor get_executor() { return wire->executor(); }

  template <typename Buffers, typename Handler>
  void async_read_some(const Buffers& buffers, Handler&& handler) {
    asio::mutable_buffer room;
    for (auto part = asio::buffer_sequence_begin(buffers);
         part != asio::buffer_sequence_end(buffers) && room.size() == 0; ++part)
      room = *part;
    wire->Read(room, Copyable(std::forward<Handler>(handler)));
  }

  template <typename Buffers, typename Handler>
  void async_write_some(const Buffers& buffers, Handler&& handler) {
    // The handler may own the buffers, so they are copied before it moves.
    const Buffers copy = buffers;
    wire->Write(copy, Copyable(std::forward<Handler>(handler)));
  }

  template <typename Handler>
  static Moved Copyable(Handler handler) {
    return [held = std::make_shared<Handler>(std::move(handler))](
               Error error, size_t bytes) { (*held)(error, bytes); };
  }

  friend void beast_close_socket(BeastStream& stream) { stream.wire->Close(); }

  template <typename Handler>
  friend void async_teardown(boost::beast::role_type /*role*/,
                             BeastStream& stream, Handler&& handler) {
    stream.wire->Close();
    asio::post(stream.get_executor(),
               [handler = std::forward<Handler>(handler)]() mutable {
                 handler(Error());
               });
  }

  std::shared_ptr<Wire> wire;
};

class BeastWebSocket final : public WebSocket {
 public:
  explicit BeastWebSocket(std::shared_ptr<Wire> wire)
      : wire_(std::move(wire)),
        stream_(BeastStream{wire_}),
        request_timer_(wire_->executor()) {
    stream_.set_option(ws::stream_base::timeout{kLongestHandshake,
                                                kLongestSilence,
                                                /*keep_alive_pings=*/true});
    stream_.set_option(ws::stream_base::decorator([](ws::response_type& reply) {
      reply.set(http::field::server, "reflexd");
    }));
    stream_.auto_fragment(false);
    // Beast's own limit would close the connection without saying why.
    stream_.read_message_max(0);
    request_timer_.expires_after(kLongestHandshake);
    request_timer_.async_wait([wire = wire_](Error cancelled) {
      if (!cancelled) wire->Close();
    });
  }
  ~BeastWebSocket() override { wire_->Close(); }

  void ReadRequest(
      std::function<void(std::optional<HttpRequest>)> then) override {
    const size_t had = http_.size();
    http_.resize(std::min(had + 2048, kMaxHttpRequestBytes));
    wire_->Read(
        asio::buffer(http_) + had,
        [this, had, then = std::move(then)](Error error, size_t bytes) mutable {
          if (error || bytes == 0) return then(std::nullopt);
          http_.resize(had + bytes);
          const size_t unsearched = std::max<size_t>(had, 3) - 3;
          if (http_.find("\r\n\r\n", unsearched) == std::string::npos)
            return ReadRequest(std::move(then));
          then(ParseRequest());
        });
  }

  void Respond(int status, const std::string& text, Done then) override {
    http_ = "HTTP/1.1 " + std::to_string(status) + " " +
            std::string(http::obsolete_reason(http::int_to_status(status))) +
            "\r\nContent-Type: text/plain; charset=utf-8\r\n"
            "X-Content-Type-Options: nosniff\r\nConnection: close\r\n"
            "Content-Length: " +
            std::to_string(text.size()) + "\r\n\r\n" + text;
    SendResponse(std::move(then));
  }

  void Accept(Done then) override {
    request_timer_.cancel();
    stream_.async_accept(
        request_, [then = std::move(then)](Error error) { then(!error); });
  }

  void Read(MessageBuffer& message, size_t limit,
            std::function<void(Arrival)> then) override {
    const std::span<char> room = message.Room();
    if (room.empty()) {
      return asio::post(wire_->executor(),
                        [then = std::move(then)] { then(Arrival::kTooLarge); });
    }
    stream_.async_read_some(
        asio::buffer(room.data(), room.size()),
        [this, &message, limit, then = std::move(then)](Error error,
                                                        size_t bytes) mutable {
          if (error) return then(Arrival::kEnded);
          message.Commit(bytes);
          if (message.size() > limit) return then(Arrival::kTooLarge);
          if (!stream_.is_message_done())
            return Read(message, limit, std::move(then));
          then(stream_.got_text() ? Arrival::kText : Arrival::kBinary);
        });
  }

  void Write(const std::string& message, bool is_text, Done then) override {
    stream_.text(is_text);
    stream_.async_write(asio::buffer(message),
                        [then = std::move(then)](Error error, size_t /*sent*/) {
                          then(!error);
                        });
  }

  void Close(int code, const std::string& reason, Done then) override {
    stream_.async_close(
        ws::close_reason(static_cast<ws::close_code>(code),
                         reason.substr(0, kMaxReasonBytes)),
        [then = std::move(then)](Error error) { then(!error); });
  }

  void Abort() override { wire_->Close(); }

 private:
  std::optional<HttpRequest> ParseRequest() {
    http::request_parser<http::empty_body> parser;
    parser.header_limit(kMaxHttpRequestBytes);
    Error error;
    const size_t used = parser.put(asio::buffer(http_), error);
    if (error || !parser.is_header_done()) return std::nullopt;
    request_ = parser.release();
    HttpRequest request{
        .is_get = request_.method() == http::verb::get,
        // A client must wait for the response before it sends a frame.
        .asks_for_websocket = ws::is_upgrade(request_) && used == http_.size(),
        .target = std::string(request_.target()),
        .host = std::string(request_[http::field::host]),
        .authorization = std::string(request_[http::field::authorization])};
    if (request_.count(http::field::origin) > 0)
      request.origin = std::string(request_[http::field::origin]);
    http_ = std::string();
    return request;
  }

  void SendResponse(Done then) {
    wire_->Write(asio::buffer(http_), [this, then = std::move(then)](
                                          Error error, size_t bytes) mutable {
      http_.erase(0, bytes);
      error || http_.empty() ? then(!error) : SendResponse(std::move(then));
    });
  }

  const std::shared_ptr<Wire> wire_;
  ws::stream<BeastStream, /*deflateSupported=*/false> stream_;
  asio::steady_timer request_timer_;
  std::string http_;  // The request as it arrives, or what is left to respond.
  http::request<http::empty_body> request_;
};

class AsioLoop final : public WebSocketLoop {
 public:
  ~AsioLoop() override {
    // What is left can only be the timers of connections that are gone.
    context_.stop();
    thread_.join();
  }

  void Post(std::function<void()> task) override {
    asio::post(context_, std::move(task));
  }

  bool IsCurrentThread() const override {
    return std::this_thread::get_id() == thread_.get_id();
  }

  std::unique_ptr<WebSocket> Adopt(int socket, ssl_ctx_st* tls) override {
    return std::make_unique<BeastWebSocket>(
        std::make_shared<Wire>(context_.get_executor(), socket, tls));
  }

 private:
  asio::io_context context_{/*concurrency_hint=*/1};
  const asio::executor_work_guard<Executor> work_{context_.get_executor()};
  // It makes Asio open its own descriptors now, while there are some to spare.
  const asio::steady_timer first_timer_{context_};
  std::thread thread_{[this] {
    pthread_setname_np(pthread_self(), "reflexd-web");
    context_.run();
  }};
};

}  // namespace

std::unique_ptr<WebSocketLoop> WebSocketLoop::Start() {
  return std::make_unique<AsioLoop>();
}

}  // namespace reflexd
