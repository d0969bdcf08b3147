#pragma once

// All that the server needs of Boost.Beast. Beast is slow to compile, so only
// websocket.cc includes it, and that includes little else.

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "server/websocket/byte_stream.h"
#include "server/websocket/message_buffer.h"

namespace reflexd {

struct HttpRequest {
  bool is_get = false;
  bool asks_for_websocket = false;
  std::string target;
  std::string host;
  std::string authorization;
  std::optional<std::string> origin;
};

// A connection, from its HTTP request on. Use it only on its loop's thread, and
// keep it and the arguments alive until each callback has been called, which is
// later and on that thread. One read and one write may be under way at a time.
class WebSocket {
 public:
  enum class Arrival { kBinary, kText, kTooLarge, kEnded };
  using Done = std::function<void(bool ok)>;

  virtual ~WebSocket() = default;

  // It gives nothing if the request is malformed, too long or too slow.
  virtual void ReadRequest(
      std::function<void(std::optional<HttpRequest>)> then) = 0;
  // One of these two answers the request.
  virtual void Respond(int status, const std::string& text, Done then) = 0;
  virtual void Accept(Done then) = 0;

  // Reads a message of at most `limit` bytes, and answers pings meanwhile. A
  // client that has long answered none of ours is taken to be gone.
  virtual void Read(MessageBuffer& message, size_t limit,
                    std::function<void(Arrival)> then) = 0;
  virtual void Write(const std::string& message, bool is_text, Done then) = 0;
  // A write, which then discards what arrives until the client closes too. Only
  // the beginning of `reason`, which must be ASCII, is sent.
  virtual void Close(int code, const std::string& reason, Done then) = 0;
  // Makes all that is under way fail.
  virtual void Abort() = 0;
};

// The thread of some WebSockets. Destroy those first.
class WebSocketLoop {
 public:
  static std::unique_ptr<WebSocketLoop> Start();
  virtual ~WebSocketLoop() = default;

  // Runs `task` on the thread, after what is ready there. Thread-safe.
  virtual void Post(std::function<void()> task) = 0;
  virtual bool IsCurrentThread() const = 0;
  // Takes ownership of `socket`. `tls` may be null. Only on the thread.
  virtual std::unique_ptr<WebSocket> Adopt(int socket, ssl_ctx_st* tls) = 0;
};

}  // namespace reflexd
