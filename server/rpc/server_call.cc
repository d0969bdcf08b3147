#include "server/rpc/server_call.h"

#include <atomic>
#include <optional>
#include <utility>

#include "core/base/status.h"
#include "core/base/text.h"
#include "google/rpc/status.pb.h"
#include "server/observe/log.h"
#include "server/rpc/message_guard.h"

namespace reflexd {
namespace {

// A status travels in trailers, which clients cap at 8 KiB. The message is
// percent-encoded there, and appears twice more in the details.
constexpr size_t kMaxStatusMessageBytes = 900;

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
  ServerCall(grpc::AsyncGenericService& service, Router& router,
             EventLoop& loop)
      : service_(service), router_(router), loop_(loop) {
    loop_.Hold();
    context_.AsyncNotifyWhenDone(done_.tag());
    service_.RequestCall(&context_, &stream_, loop_.queue(), loop_.queue(),
                         accepted_.tag());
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

  void OnAccepted(bool ok) {
    if (!ok) {  // Shutting down. gRPC reports no "done" for such a call.
      delete this;
      return;
    }
    AcceptCalls(service_, router_, loop_);
    route_ = router_.Find(context_.method());
    if (route_ == nullptr) {
      return Finish(absl::UnimplementedError(absl::StrFormat(
                        "this server has no method %s; list them with grpcurl",
                        Quote(context_.method()))),
                    nullptr);
    }
    if (is_stream()) route_->open_streams.Add();
    const auto left = context_.deadline() - std::chrono::system_clock::now();
    if (left < std::chrono::years(1)) deadline_ = Now() + left;
    handler_ = route_->make_handler();
    Read();
  }

  void OnRead(bool ok) {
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
    absl::Status parsed = Parse(buffer_, handler_->request());
    parsed.ok() ? handler_->OnRequest(*this)
                : handler_->OnBadRequest(*this, std::move(parsed));
  }

  void OnProbed(bool ok) {
    ok ? handler_->OnRequestsEnd(*this)
       : Finish(absl::CancelledError(), nullptr);
  }

  void OnWritten(bool ok) { ok ? handler_->OnSent(*this) : Unreference(ok); }

  void OnDone(bool ok) {
    cancelled_ = context_.IsCancelled();
    if (cancelled_ && handler_ != nullptr) handler_->OnCancel();
    Unreference(ok);
  }

  void Unreference(bool /*ok*/) {
    if (--references_ == 0) delete this;
  }

  grpc::AsyncGenericService& service_;
  Router& router_;
  EventLoop& loop_;
  grpc::GenericServerContext context_;
  grpc::GenericServerAsyncReaderWriter stream_{&context_};
  grpc::ByteBuffer buffer_;

  Route* route_ = nullptr;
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

void AcceptCalls(grpc::AsyncGenericService& service, Router& router,
                 EventLoop& loop) {
  new ServerCall(service, router, loop);
}

}  // namespace reflexd
