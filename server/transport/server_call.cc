#include "server/transport/server_call.h"

#include <atomic>
#include <optional>
#include <utility>

#include "core/base/status.h"
#include "core/base/text.h"
#include "google/rpc/status.pb.h"
#include "server/observe/log.h"
#include "server/transport/message_guard.h"

namespace reflexd {
namespace {

// A status travels in trailers, which clients cap at 8 KiB. The message is
// percent-encoded there, and appears twice more in the details.
constexpr size_t kMaxStatusMessageBytes = 900;

// For the methods that need no token.
constexpr size_t kMaxPublicRequestBytes = 4096;
constexpr int64_t kMaxPublicStreams = 10'000;

TimePoint Now() { return std::chrono::steady_clock::now(); }

grpc::Status ToGrpcStatus(const absl::Status& status, const Message* detail) {
  if (status.ok()) return grpc::Status::OK;
  const auto code = static_cast<grpc::StatusCode>(status.code());
  const std::string message =
      Printable(status.message().substr(0, kMaxStatusMessageBytes));
  if (detail == nullptr || status.message().size() > kMaxStatusMessageBytes) {
    return {code, message};
  }
  google::rpc::Status details;
  details.set_code(code);
  details.set_message(message);
  details.add_details()->PackFrom(*detail);
  return {code, message, details.SerializeAsString()};
}

absl::Status Parse(grpc::ByteBuffer& buffer, Message& request) {
  grpc::Slice slice;
  if (!buffer.TrySingleSlice(&slice).ok()) buffer.DumpToSingleSlice(&slice);
  buffer.Clear();
  const absl::string_view bytes(reinterpret_cast<const char*>(slice.begin()),
                                slice.size());
  RETURN_IF_ERROR(CheckElementCount(*request.GetDescriptor(), bytes));
  if (request.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) {
    return absl::OkStatus();
  }
  return Invalid(
      "the request is not a valid %s, or holds text that is not UTF-8",
      request.GetTypeName());
}

grpc::ByteBuffer Serialize(const Message& response) {
  const grpc::Slice slice(response.ByteSizeLong());
  response.SerializeWithCachedSizesToArray(const_cast<uint8_t*>(slice.begin()));
  return {&slice, 1};
}

// Deletes itself once it has ended and gRPC has reported it done.
class ServerCall final : public Call {
 public:
  ServerCall(const CallContext& shared, EventLoop& loop)
      : shared_(shared), loop_(loop) {
    loop_.Hold();
    context_.AsyncNotifyWhenDone(done_.tag());
    shared_.service.RequestCall(&context_, &stream_, loop_.queue(),
                                loop_.queue(), accepted_.tag());
  }

  void Read() override {
    OnLoop([this] { stream_.Read(&buffer_, read_.tag()); });
  }

  void Reply(const Message& response, absl::StatusCode outcome) override {
    OnLoop([this, &response, outcome] {
      const grpc::ByteBuffer bytes = Serialize(response);
      reply_bytes_ = bytes.Length();
      Count(outcome);
      if (route_->method->server_streaming()) {
        stream_.Write(bytes, written_.tag());
      } else {
        stream_.WriteAndFinish(bytes, {}, grpc::Status::OK, ended_.tag());
      }
    });
  }

  void Finish(absl::Status status, const Message* detail) override {
    if (!status.ok()) {
      Log(LogLevel::kDebug, "call_refused",
          {{"method", context_.method()}, {"error", status.ToString()}});
    }
    OnLoop([this, code = status.code(), result = ToGrpcStatus(status, detail)] {
      Count(code);
      stream_.Finish(result, ended_.tag());
    });
  }

  void AfterReading(std::function<void()> task) override {
    loop_.AfterReadyEvents(this, std::move(task));
  }

  const Caller& caller() const override { return caller_; }

  Author author() const override {
    Author author{caller_.name, context_.peer(), route_->method->name()};
    if (!author.name.empty()) return author;
    const auto certificate = context_.auth_context();
    const auto names = certificate == nullptr ? std::vector<grpc::string_ref>()
                                              : certificate->GetPeerIdentity();
    author.name = names.empty() ? "anonymous"
                                : std::string(names[0].data(), names[0].size());
    return author;
  }

  absl::string_view Header(const char* name) const override {
    const auto& headers = context_.client_metadata();
    const auto found = headers.find(name);
    if (found == headers.end()) return "";
    return {found->second.data(), found->second.size()};
  }

  TimePoint deadline() const override { return deadline_; }
  bool cancelled() const override { return cancelled_; }
  size_t exchange_bytes() const override {
    return request_bytes_ + reply_bytes_;
  }

 private:
  ~ServerCall() {
    if (is_stream()) route_->open_streams.Add(-1);
    loop_.Release();
  }

  template <typename Task>
  void OnLoop(Task task) {
    loop_.IsCurrentThread() ? task() : loop_.Post(std::move(task));
  }

  bool is_stream() const {
    return route_ != nullptr && (route_->method->client_streaming() ||
                                 route_->method->server_streaming());
  }

  // Counts the answer to the latest request, once.
  void Count(absl::StatusCode outcome) {
    if (!request_time_) return;
    route_->outcomes[static_cast<int>(outcome)].Add();
    route_->latency.Observe(Now() - *std::exchange(request_time_, {}));
  }

  // Also for each message, so that withdrawing a token ends its streams.
  absl::Status Authorize() {
    if (shared_.tokens == nullptr) caller_.role = Role::kOperator;
    if (shared_.tokens == nullptr || route_->role == Role::kAnyone)
      return absl::OkStatus();
    const uint64_t generation = shared_.tokens->generation();
    if (std::exchange(tokens_seen_, generation) == generation)
      return absl::OkStatus();
    ASSIGN_OR_RETURN(
        caller_, shared_.tokens->value()->Identify(Header("authorization")));
    if (caller_.role >= route_->role) return absl::OkStatus();
    return absl::PermissionDeniedError(
        absl::StrFormat("the token of %s is a robot's, which may only infer; "
                        "%s needs an operator's",
                        Quote(caller_.name), route_->method->name()));
  }

  // Returns whether the call may go on. If not, it is finished.
  bool Admit() {
    absl::Status status = Authorize();
    if (status.ok()) return true;
    request_time_ = Now();
    Finish(std::move(status), nullptr);
    return false;
  }

  void OnAccepted(bool ok) {
    if (!ok) {  // Shutting down. gRPC reports no "done" for such a call.
      delete this;
      return;
    }
    AcceptCalls(shared_, loop_);
    route_ = shared_.router.Find(context_.method());
    if (route_ == nullptr) {
      return Finish(absl::UnimplementedError(absl::StrFormat(
                        "this server has no method %s; list them with grpcurl",
                        Quote(context_.method()))),
                    nullptr);
    }
    if (is_stream()) route_->open_streams.Add();
    if (route_->role == Role::kAnyone &&
        route_->open_streams.value() > kMaxPublicStreams) {
      return Finish(absl::ResourceExhaustedError(
                        "too many such calls are open; close some"),
                    nullptr);
    }
    if (!Admit()) return;
    const auto left = context_.deadline() - std::chrono::system_clock::now();
    if (left < std::chrono::years(1)) deadline_ = Now() + left;
    handler_ = route_->make_handler();
    Read();
  }

  void OnRead(bool ok) {
    if (!Admit()) return;
    if (!ok && route_->method->client_streaming()) {
      if (route_->method->server_streaming())
        return handler_->OnRequestsEnd(*this);
      // A read fails alike for a stream that ended and one that was cut off.
      // Only on the first can anything still be sent.
      request_time_ = Now();
      return stream_.SendInitialMetadata(probed_.tag());
    }
    if (!ok) return Finish(Invalid("the call sent no request"), nullptr);
    request_time_ = Now();
    request_bytes_ = buffer_.Length();
    reply_bytes_ = 0;
    if (route_->role == Role::kAnyone &&
        request_bytes_ > kMaxPublicRequestBytes) {
      buffer_.Clear();
      return Finish(absl::ResourceExhaustedError(absl::StrFormat(
                        "this method takes requests of at most %d bytes",
                        kMaxPublicRequestBytes)),
                    nullptr);
    }
    absl::Status parsed = Parse(buffer_, handler_->request());
    parsed.ok() ? handler_->OnRequest(*this)
                : handler_->OnBadRequest(*this, std::move(parsed));
  }

  void OnProbed(bool ok) {
    ok ? handler_->OnRequestsEnd(*this)
       : Finish(absl::CancelledError(), nullptr);
  }

  void OnWritten(bool ok) {
    if (!ok) return Unreference(ok);
    if (Admit()) handler_->OnSent(*this);
  }

  void OnDone(bool ok) {
    cancelled_ = context_.IsCancelled();
    if (cancelled_ && handler_ != nullptr) handler_->OnCancel();
    Unreference(ok);
  }

  void Unreference(bool /*ok*/) {
    if (--references_ == 0) delete this;
  }

  const CallContext& shared_;
  EventLoop& loop_;
  grpc::GenericServerContext context_;
  grpc::GenericServerAsyncReaderWriter stream_{&context_};
  grpc::ByteBuffer buffer_;

  Route* route_ = nullptr;
  Caller caller_;
  uint64_t tokens_seen_ = 0;  // The generation that admitted the caller.
  std::unique_ptr<Handler> handler_;
  TimePoint deadline_ = kNever;
  std::optional<TimePoint> request_time_;
  size_t request_bytes_ = 0;
  size_t reply_bytes_ = 0;
  std::atomic<bool> cancelled_ = false;
  int references_ = 2;  // The turns, and gRPC's "done".

  MemberEvent<ServerCall, &ServerCall::OnAccepted> accepted_{this};
  MemberEvent<ServerCall, &ServerCall::OnRead> read_{this};
  MemberEvent<ServerCall, &ServerCall::OnProbed> probed_{this};
  MemberEvent<ServerCall, &ServerCall::OnWritten> written_{this};
  MemberEvent<ServerCall, &ServerCall::Unreference> ended_{this};
  MemberEvent<ServerCall, &ServerCall::OnDone> done_{this};
};

}  // namespace

void AcceptCalls(const CallContext& shared, EventLoop& loop) {
  new ServerCall(shared, loop);
}

}  // namespace reflexd
