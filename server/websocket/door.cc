#include "server/websocket/door.h"

#include <algorithm>
#include <deque>
#include <thread>
#include <utility>

#include "core/base/status.h"
#include "server/transport/acceptor.h"
#include "server/websocket/websocket_call.h"

namespace reflexd {
namespace {

// For replies and closing handshakes that are on their way when the door stops.
constexpr std::chrono::milliseconds kClosingGrace(200);

class OpenDoor final : public WebSocketDoor {
 public:
  explicit OpenDoor(const WebSocketOptions& options)
      : background_("reflexd-message", options.background_threads),
        context_{options, this, background_, TlsContext(options.certificates)} {
    for (int i = 0; i < options.loops; ++i) loops_.emplace_back(context_);
  }

  ~OpenDoor() override {
    listening_.reset();
    for (WebSocketCalls& calls : loops_) calls.Refuse();
    WaitUntil(&WebSocketCalls::is_idle, kNever);
    WaitUntil(&WebSocketCalls::empty, Clock().Now() + kClosingGrace);
    context_.options.acceptor.connections().ShutDownAll(this);
    WaitUntil(&WebSocketCalls::empty, kNever);
  }

  absl::Status Listen(std::unique_ptr<ServerSocket> socket) {
    ASSIGN_OR_RETURN(
        listening_,
        context_.options.acceptor.Listen(
            std::move(socket), this, [this](int /*listener*/, int connection) {
              loops_[accepted_++ % loops_.size()].Serve(connection);
            }));
    return absl::OkStatus();
  }

 private:
  void WaitUntil(bool (WebSocketCalls::*condition)() const, TimePoint limit) {
    while (!std::ranges::all_of(loops_, condition) && Clock().Now() < limit)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }

  // Each member may refer to those before it.
  FairPool background_;
  WebSocketContext context_;
  std::deque<WebSocketCalls> loops_;
  size_t accepted_ = 0;  // Only the acceptor's thread uses it.
  std::unique_ptr<Acceptor::Listening> listening_;
};

absl::StatusOr<std::unique_ptr<WebSocketDoor>> StartDoor(
    std::unique_ptr<ServerSocket> socket, const WebSocketOptions& options) {
  auto door = std::make_unique<OpenDoor>(options);
  RETURN_IF_ERROR(door->Listen(std::move(socket)));
  return door;
}

}  // namespace

extern "C" const WebSocketModule reflexd_websocket_module = {
    REFLEXD_MODULE_VERSION, StartDoor};

}  // namespace reflexd
