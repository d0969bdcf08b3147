#include "server/websocket/websocket_call.h"

#include <unistd.h>

#include <algorithm>
#include <future>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "core/base/status.h"
#include "server/openpi/conversation.h"
#include "server/transport/acceptor.h"
#include "server/transport/call_access.h"
#include "server/transport/call_memory.h"
#include "server/websocket/origin.h"

namespace reflexd {
namespace {

// What openpi's server closes with after any error.
constexpr int kInternalErrorCode = 1011;

// openpi's client sends a token as "Api-Key TOKEN".
std::string AsBearer(absl::string_view authorization) {
  constexpr absl::string_view kScheme = "api-key ";
  if (!absl::StartsWithIgnoreCase(authorization, kScheme))
    return std::string(authorization);
  return absl::StrCat("Bearer ", authorization.substr(kScheme.size()));
}

int HttpStatusOf(const absl::Status& refusal) {
  if (absl::IsUnauthenticated(refusal)) return 401;
  return absl::IsPermissionDenied(refusal) ? 403 : 503;
}

}  // namespace

// One connection. Each of its operations shares ownership, so it ends when none
// is left. It belongs to its loop's thread, except that the conversation has
// the request and the Receiver's methods from Start until it answers.
class WebSocketCall final : public std::enable_shared_from_this<WebSocketCall>,
                            private Receiver {
 public:
  static void Serve(WebSocketCalls& calls, int socket) {
    const auto tls = calls.context_.tls.Latest();
    if (!tls.ok()) {
      close(socket);
      --calls.open_count_;
      return;
    }
    // The last owner may be on any thread.
    const std::shared_ptr<WebSocketCall> call(
        new WebSocketCall(calls, socket, tls->get()), [](WebSocketCall* ended) {
          ended->loop_.Post([ended] { ended->Retire(); });
        });
    call->socket_->ReadRequest([call](std::optional<HttpRequest> request) {
      request ? call->OnRequest(*request)
              : call->Respond(400, "this is not a whole HTTP request");
    });
  }

  // Does what is due, if nothing is in progress.
  void Advance() {
    if (busy_ || ended_) return;
    if (calls_.refusing_) return Fail(StoppingError());
    if (arrival_) Start(*std::exchange(arrival_, {}));
  }

 private:
  using Arrival = WebSocket::Arrival;

  WebSocketCall(WebSocketCalls& calls, int socket, ssl_ctx_st* tls)
      : calls_(calls),
        options_(calls.context_.options),
        loop_(*calls.loop_),
        peer_(PeerOfSocket(socket)),
        socket_(loop_.Adopt(socket, tls)) {
    calls_.open_.insert(this);
  }

  ~WebSocketCall() {
    if (conversation_) options_.route.open_streams.Add(-1);
    if (connection_ != nullptr) connection_->EndCall();
  }

  void Retire() {
    calls_.open_.erase(this);
    socket_.reset();
    const auto destroy = [this, &open_count = calls_.open_count_] {
      delete this;
      --open_count;
    };
    if (!conversation_) return destroy();
    conversation_->Close([&loop = loop_, destroy] { loop.Post(destroy); });
  }

  void OnRequest(const HttpRequest& request) {
    if (request.is_get && request.target == "/healthz" &&
        !request.asks_for_websocket) {
      return options_.is_ready() ? Respond(200, "OK")
                                 : Respond(503, "the server is not ready");
    }
    if (!request.asks_for_websocket)
      return Respond(426, "this port speaks openpi's WebSocket protocol");
    if (const absl::Status refusal = Admit(request); !refusal.ok()) {
      NoteRefusal(refusal);
      return Respond(HttpStatusOf(refusal), refusal.message());
    }
    options_.route.open_streams.Add();
    conversation_.emplace(options_.dispatcher, access_.caller(), request.target,
                          NewChannelId());
    socket_->Accept([this, self = shared_from_this()](bool ok) {
      if (!ok) return End();
      Read();
      Send({.bytes = conversation_->Greeting()});
    });
  }

  void Respond(int status, absl::string_view text) {
    socket_->Respond(status, absl::StrCat(text, "\n"),
                     [self = shared_from_this()](bool /*ok*/) {});
  }

  absl::Status Admit(const HttpRequest& request) {
    RETURN_IF_ERROR(CheckOrigin(request, options_.tokens != nullptr));
    authorization_ = AsBearer(request.authorization);
    if (absl::Status status = Authorize(); !status.ok())
      return Within("api_key", status);
    const std::string& name = access_.caller().name;
    // Without tokens, the connection is all that tells clients apart.
    client_ = name.empty() ? peer_ : name;
    ASSIGN_OR_RETURN(connection_, options_.acceptor.connections().Admit(
                                      calls_.context_.server, peer_, name));
    return memory_.ReserveCall();
  }

  absl::Status Authorize() {
    return access_.Check(options_.tokens, options_.route,
                         [this] { return absl::string_view(authorization_); });
  }

  // This goes on during a request, to answer pings and to notice the end.
  void Read() {
    socket_->Read(next_, options_.max_request_bytes,
                  [this, self = shared_from_this()](Arrival arrival) {
                    if (arrival == Arrival::kEnded) return End();
                    arrival_ = arrival;
                    Advance();
                  });
  }

  void Start(Arrival arrival) {
    started_ = Clock().Now();
    // No buffer is reused, since one that a read waits on could not be freed.
    request_ = std::exchange(next_, {});
    if (connection_ != nullptr)
      connection_->arrivals().NoteRequest(request_.size());
    if (absl::Status refusal = Check(arrival); !refusal.ok())
      return OnAnswer(std::move(refusal));
    busy_ = true;
    ++calls_.answering_;
    Read();
    RunSized(request_.size(), [this, self = shared_from_this()] {
      conversation_->Answer(
          {request_.data(), request_.size()}, *this,
          [this, self](absl::StatusOr<openpi::Reply> reply) {
            // Never at once, because the conversation is still running.
            loop_.Post([this, self, reply = std::move(reply)]() mutable {
              --calls_.answering_;
              OnAnswer(std::move(reply));
            });
          });
    });
  }

  absl::Status Check(Arrival arrival) {
    RETURN_IF_ERROR(Authorize());
    if (arrival == Arrival::kText)
      return Invalid("the message is text; send msgpack, in a binary message");
    if (arrival == Arrival::kTooLarge) {
      return absl::ResourceExhaustedError(
          absl::StrFormat("the message has over %d bytes; send less, or raise "
                          "--max-request-bytes",
                          options_.max_request_bytes));
    }
    return memory_.ReserveRequest(request_.size(), options_.max_request_bytes);
  }

  void OnAnswer(absl::StatusOr<openpi::Reply> reply) {
    memory_.ReleaseRequest();
    options_.route.latency.Observe(Clock().Now() - started_);
    const absl::Status status =
        reply.ok() ? memory_.ReserveReply(reply->bytes.size()) : reply.status();
    if (!status.ok()) {
      NoteRefusal(status);
      return Fail(status);
    }
    options_.route.outcomes[0].Add();
    Send(*std::move(reply));
  }

  void NoteRefusal(const absl::Status& refusal) const {
    options_.route.outcomes[refusal.raw_code()].Add();
    Log(LogLevel::kDebug, "call_refused",
        {{"method", "openpi"}, {"error", refusal.ToString()}});
  }

  void Send(openpi::Reply reply) {
    if (ended_) return;
    busy_ = true;
    reply_ = std::move(reply);
    socket_->Write(
        reply_.bytes, reply_.is_text,
        [this, self = shared_from_this()](bool ok) { ok ? OnSent() : End(); });
    if (reply_.bytes.size() <= CallMemory::kSmallBytes) return;
    memory_.NoteSending(reply_.bytes.size(),
                        [&loop = loop_, weak = weak_from_this()] {
                          loop.Post([weak] {
                            if (const auto self = weak.lock()) self->End();
                          });
                        });
  }

  void OnSent() {
    const size_t bytes =
        request_.size() + std::exchange(reply_, {}).bytes.size();
    memory_.ReleaseReply();
    if (memory_.KeepBuffers(bytes)) {
      request_ = {};
      return Resume();
    }
    RunOffLoop([this, self = shared_from_this()] {
      request_ = {};
      conversation_->FreeBuffers();
      memory_.NoteBuffersFreed(0);
      loop_.Post([self] { self->Resume(); });
    });
  }

  void Resume() {
    busy_ = false;
    Advance();
  }

  // The protocol's error: a text, and then the end. A client that is not
  // waiting for a reply sees only the reason of the close.
  void Fail(const absl::Status& status) {
    if (ended_.exchange(true)) return;
    request_ = {};
    reply_.bytes = Printable(absl::StrCat(
        absl::StatusCodeToString(status.code()), ": ", status.message()));
    const auto close = [this, self = shared_from_this()](bool ok) {
      if (!ok) return End();
      std::ranges::replace_if(reply_.bytes, std::not_fn(absl::ascii_isprint),
                              '?');
      socket_->Close(kInternalErrorCode, reply_.bytes,
                     [self](bool /*ok*/) { self->End(); });
    };
    socket_->Write(reply_.bytes, /*is_text=*/true, close);
  }

  void End() {
    ended_ = true;
    socket_->Abort();
  }

  absl::Status ReserveReply(size_t bytes) override {
    // The estimate leaves out names, and the tags of plain numbers.
    return memory_.ReserveReply(2 * bytes + CallMemory::kSmallBytes / 2);
  }

  void RunOffLoop(std::function<void()> task) override {
    if (!loop_.IsCurrentThread()) return task();
    calls_.context_.background.Post(client_, std::move(task));
  }

  void AfterReading(std::function<void()> task) override {
    loop_.IsCurrentThread() ? loop_.Post(std::move(task)) : task();
  }

  bool cancelled() const override { return ended_; }

  WebSocketCalls& calls_;
  const WebSocketOptions& options_;
  WebSocketLoop& loop_;
  const std::string peer_;
  std::unique_ptr<WebSocket> socket_;

  std::string authorization_;
  CallAccess access_;
  std::string client_;  // Whose shares the call uses.
  ConnectionPtr connection_;
  CallMemory memory_{options_.budgets, client_};
  std::optional<openpi::Conversation> conversation_;

  bool busy_ = true;  // With the handshake, a request or its reply.
  std::atomic<bool> ended_ = false;
  MessageBuffer next_;
  std::optional<Arrival> arrival_;  // Once `next_` is complete.
  MessageBuffer request_;
  TimePoint started_;
  openpi::Reply reply_;
};

void WebSocketCalls::Serve(int socket) {
  ++open_count_;
  loop_->Post([this, socket] { WebSocketCall::Serve(*this, socket); });
}

void WebSocketCalls::Refuse() {
  const auto begun = std::make_shared<std::promise<void>>();
  const std::future<void> has_begun = begun->get_future();
  loop_->Post([this, begun] {
    refusing_ = true;
    for (WebSocketCall* call : open_) call->Advance();
    begun->set_value();
  });
  has_begun.wait();
}

}  // namespace reflexd
