#include "server/transport/server_call.h"

#include <algorithm>
#include <future>
#include <memory>
#include <optional>
#include <utility>

#include "absl/strings/match.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "server/observe/clock.h"
#include "server/observe/log.h"
#include "server/transport/acceptor.h"
#include "server/transport/call_access.h"
#include "server/transport/wire.h"

namespace reflexd {
namespace {

// Calls that may arrive on one loop between two of its turns.
constexpr int kCallsAwaited = 8;

// For the methods that need no token.
constexpr size_t kMaxPublicRequestBytes = 4096;
constexpr int64_t kMaxPublicStreams = 10'000;
constexpr size_t kMaxUnheardCalls = 1000;

}  // namespace

// Deletes itself once it has ended and gRPC has reported it done.
class ServerCall final : public RpcCall {
 public:
  // Waits for a call. When that arrives another wait begins, until the server
  // shuts down. Only on the loop's thread.
  static void Await(LoopCalls& calls) { new ServerCall(calls); }

  // Ends the call if it is waiting for a request. Only on the loop's thread.
  void Interrupt(absl::Status why) {
    if (!StopReading()) return;
    interrupted_ = true;
    ++references_;  // For the read, which is still under way.
    Finish(std::move(why), nullptr);
  }

  void Read() override {
    OnLoop([this] { MustFreeBuffers() ? FreeBuffersAndRead() : StartRead(); });
  }

  void Reply(const Message& response, absl::StatusCode outcome) override {
    reply_bytes_ = response.ByteSizeLong();
    if (absl::Status room = memory_.ReserveReply(reply_bytes_); !room.ok()) {
      return Finish(Within("the request was carried out", room), nullptr);
    }
    outcome_ = outcome;
    if (reply_bytes_ <= kLargeMessageBytes) {
      return OnLoop(
          [this, &response] { Send(SerializeReply(response, reply_bytes_)); });
    }
    // Not even on a step's worker, where the rest of the batch would wait.
    InBackground([this, &response] {
      const grpc::ByteBuffer bytes = SerializeReply(response, reply_bytes_);
      if (MustFreeBuffers()) FreeBuffers();
      loop_.Post([this, bytes] { Send(bytes); });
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
      DropLargeHandler();
      memory_.NoteBuffersFreed(0);
    });
  }

  absl::Status ReserveReply(size_t bytes) override {
    // The estimate may leave out names and shapes, for which Reply must not
    // find the budget spent.
    constexpr size_t kSlack = CallMemory::kSmallBytes / 2;
    return memory_.ReserveReply(bytes + bytes / 64 + kSlack);
  }

  absl::Status ReservePixels(size_t samples, size_t held_bytes) override {
    ASSIGN_OR_RETURN(const size_t bytes,
                     memory_.ReservePixels(request_bytes_, samples, held_bytes,
                                           shared_.max_request_bytes));
    request_bytes_ += bytes;
    return absl::OkStatus();
  }

  void RunOffLoop(std::function<void()> task) override {
    loop_.IsCurrentThread() ? InBackground(std::move(task)) : task();
  }

  void AfterReading(std::function<void()> task) override {
    loop_.IsCurrentThread() ? loop_.AfterReadyEvents(this, std::move(task))
                            : task();
  }

  const Caller& caller() const override { return access_.caller(); }

  Author author() const override {
    Author author{caller().name, context_.peer(),
                  std::string(route_->method->name())};
    if (absl::StartsWith(author.peer, "fd:")) author.peer = "unix:";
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

  uint64_t channel() const override { return channel_; }
  TimePoint arrived() const override {
    return request_time_ ? *request_time_ : Clock().Now();
  }
  Duration waited() const override { return waited_; }
  TimePoint deadline() const override { return deadline_; }
  bool cancelled() const override { return cancelled_; }
  size_t exchange_bytes() const override {
    return request_bytes_ + reply_bytes_;
  }

 private:
  using Position = std::optional<std::list<ServerCall*>::iterator>;

  explicit ServerCall(LoopCalls& calls)
      : calls_(calls), shared_(calls.shared_), loop_(calls.loop_) {
    loop_.Hold();
    context_.AsyncNotifyWhenDone(done_.tag());
    shared_.service.RequestCall(&context_, &stream_, loop_.queue(),
                                loop_.queue(), accepted_.tag());
  }

  ~ServerCall() {
    DropLargeHandler();
    if (is_stream()) route_->open_streams.Add(-1);
    if (connection_ != nullptr) connection_->EndCall();
    if (open_) {
      calls_.open_.erase(*open_);
      --calls_.open_count_;
    }
    loop_.Release();
  }

  template <typename Task>
  void OnLoop(Task task) {
    loop_.IsCurrentThread() ? task() : loop_.Post(std::move(task));
  }

  void InBackground(std::function<void()> task) {
    shared_.background.Post(client_, std::move(task));
  }

  bool is_stream() const {
    return route_ != nullptr && (route_->method->client_streaming() ||
                                 route_->method->server_streaming());
  }
  bool is_public() const { return route_->role == Role::kAnyone; }

  // Counts the answer to the latest request, once.
  void Count(absl::StatusCode outcome) {
    if (!request_time_) return;
    if (outcome == absl::StatusCode::kResourceExhausted && loop_.IsBehind())
      loop_.NoteOverload();
    route_->outcomes[static_cast<int>(outcome)].Add();
    route_->latency.Observe(Clock().Now() - *std::exchange(request_time_, {}));
  }

  absl::Status Authorize() {
    if (calls_.refusing_) return StoppingError();
    return access_.Check(shared_.tokens, *route_,
                         [this] { return Header("authorization"); });
  }

  // Counts a new call and its connection against its client's shares.
  absl::Status Admit() {
    RETURN_IF_ERROR(Authorize());
    if (is_public()) {
      if (route_->open_streams.value() <= kMaxPublicStreams)
        return absl::OkStatus();
      return absl::ResourceExhaustedError(
          "too many such calls are open; close some");
    }
    std::string peer = PeerFromUri(context_.peer());
    // Without tokens, the connection is all that tells clients apart.
    client_ = caller().name.empty() ? peer : caller().name;
    ASSIGN_OR_RETURN(connection_,
                     shared_.connections.Admit(shared_.server, std::move(peer),
                                               caller().name));
    channel_ = is_stream() || connection_ == nullptr ? NewChannelId()
                                                     : connection_->id();
    return memory_.ReserveCall();
  }

  // Returns whether the call may go on. If not, it is finished.
  bool GoesOn(absl::Status status) {
    if (status.ok()) return true;
    request_time_ = Clock().Now();
    Finish(std::move(status), nullptr);
    return false;
  }

  void OnAccepted(bool ok) {
    if (!ok) {  // Shutting down. gRPC reports no "done" for such a call.
      delete this;
      return;
    }
    Await(calls_);
    open_ = calls_.open_.insert(calls_.open_.end(), this);
    ++calls_.open_count_;
    route_ = shared_.router.Find(context_.method());
    if (route_ == nullptr) {
      return Finish(absl::UnimplementedError(absl::StrFormat(
                        "this server has no method %s; list them with grpcurl",
                        Quote(context_.method()))),
                    nullptr);
    }
    if (is_stream()) route_->open_streams.Add();
    if (!GoesOn(Admit())) return;
    const auto left = context_.deadline() - std::chrono::system_clock::now();
    if (left < std::chrono::years(1)) deadline_ = Clock().Now() + left;
    handler_ = route_->make_handler();
    StartRead();
  }

  void StartRead() {
    if (calls_.refusing_) return Finish(StoppingError(), nullptr);
    memory_.ReleaseRequest();
    reading_ = true;
    stream_.Read(&buffer_, read_.tag());
    if (!is_public()) return;
    // The oldest gives way, since refusing the newest would fail probes.
    unheard_ = calls_.unheard_.insert(calls_.unheard_.end(), this);
    if (calls_.unheard_.size() <= kMaxUnheardCalls) return;
    calls_.unheard_.front()->Interrupt(absl::ResourceExhaustedError(
        "too many such calls have sent no request; send it with the call"));
  }

  // Returns whether the call was waiting for a request.
  bool StopReading() {
    if (unheard_) calls_.unheard_.erase(*std::exchange(unheard_, {}));
    return std::exchange(reading_, false);
  }

  void OnRead(bool ok) {
    if (interrupted_) return Unreference(ok);
    StopReading();
    if (!GoesOn(Authorize())) return;
    if (!ok && route_->method->client_streaming()) {
      if (route_->method->server_streaming())
        return handler_->OnRequestsEnd(*this);
      // A read fails alike for a stream that ended and one that was cut off.
      // Only on the first can anything still be sent.
      request_time_ = Clock().Now();
      return stream_.SendInitialMetadata(probed_.tag());
    }
    if (!ok) return Finish(Invalid("the call sent no request"), nullptr);
    request_time_ = Clock().Now();
    request_bytes_ = buffer_.Length();
    reply_bytes_ = 0;
    has_buffers_ = true;
    if (connection_ != nullptr)
      connection_->arrivals().NoteRequest(request_bytes_);
    // This ends a stream, because the requests behind this one may depend on
    // it.
    if (absl::Status refusal = ReserveRequest(); !refusal.ok()) {
      return RunSized(request_bytes_, [this, refusal = std::move(refusal)] {
        buffer_.Clear();
        Finish(refusal, nullptr);
      });
    }
    if (request_bytes_ > kLargeMessageBytes)
      return InBackground([this] { Start(shared_.background.crowded()); });
    loop_.TakeTurn(client_, this, [this] { Start(loop_.IsBehind()); });
  }

  // Gives the handler the request that has been read.
  void Start(bool is_behind) {
    waited_ = is_behind ? Clock().Now() - arrived() : Duration::zero();
    absl::Status parsed = ParseRequest(buffer_, handler_->request());
    parsed.ok() ? handler_->OnRequest(*this)
                : handler_->OnBadRequest(*this, std::move(parsed));
  }

  absl::Status ReserveRequest() {
    if (is_public() && request_bytes_ > kMaxPublicRequestBytes) {
      return absl::ResourceExhaustedError(
          absl::StrFormat("this method takes requests of at most %d bytes",
                          kMaxPublicRequestBytes));
    }
    return memory_.ReserveRequest(request_bytes_, shared_.max_request_bytes);
  }

  void Send(const grpc::ByteBuffer& bytes) {
    Count(outcome_);
    if (route_->method->server_streaming()) {
      stream_.Write(bytes, written_.tag());
    } else {
      stream_.WriteAndFinish(bytes, {}, grpc::Status::OK, ended_.tag());
      if (DropLargeHandler()) memory_.NoteBuffersFreed(reply_bytes_);
    }
    if (reply_bytes_ > CallMemory::kSmallBytes)
      memory_.NoteSending(reply_bytes_, [this] { context_.TryCancel(); });
  }

  // A method with a single request may need it until the call ends.
  bool MustFreeBuffers() {
    return has_buffers_ && !memory_.KeepBuffers(exchange_bytes()) &&
           route_->method->client_streaming();
  }

  void FreeBuffers() {
    has_buffers_ = false;
    handler_->FreeBuffers();
    memory_.NoteBuffersFreed(reply_bytes_);
  }

  // Never at once, because the handler that asked to read may still be running.
  void FreeBuffersAndRead() {
    InBackground([this] {
      FreeBuffers();
      loop_.Post([this] { StartRead(); });
    });
  }

  // Destroys the handler in the background, if freeing its messages would hold
  // up the loop. Returns whether it did.
  bool DropLargeHandler() {
    if (handler_ == nullptr || exchange_bytes() <= kLargeMessageBytes)
      return false;
    InBackground([handler = handler_.release()] { delete handler; });
    return true;
  }

  void OnProbed(bool ok) {
    ok ? handler_->OnRequestsEnd(*this)
       : Finish(absl::CancelledError(), nullptr);
  }

  void OnWritten(bool ok) {
    memory_.ReleaseReply();
    if (!ok) return Unreference(ok);
    if (GoesOn(Authorize())) handler_->OnSent(*this);
  }

  void OnDone(bool ok) {
    cancelled_ = context_.IsCancelled();
    if (cancelled_ && handler_ != nullptr) handler_->OnCancel();
    Unreference(ok);
  }

  void Unreference(bool /*ok*/) {
    if (--references_ == 0) delete this;
  }

  LoopCalls& calls_;
  const CallContext& shared_;
  EventLoop& loop_;
  grpc::GenericServerContext context_;
  grpc::GenericServerAsyncReaderWriter stream_{&context_};
  grpc::ByteBuffer buffer_;

  Route* route_ = nullptr;
  CallAccess access_;
  std::string client_;  // Whose shares the call uses.
  ConnectionPtr connection_;
  uint64_t channel_ = 0;
  CallMemory memory_{shared_.budgets, client_};
  std::unique_ptr<Handler> handler_;
  TimePoint deadline_ = kNever;

  // Of the latest request. They belong to the thread that has the turn.
  std::optional<TimePoint> request_time_;
  Duration waited_{};
  size_t request_bytes_ = 0;
  size_t reply_bytes_ = 0;
  absl::StatusCode outcome_ = absl::StatusCode::kOk;
  bool has_buffers_ = false;

  // Only the loop's thread changes these.
  Position open_;
  Position unheard_;
  bool reading_ = false;
  bool interrupted_ = false;
  std::atomic<bool> cancelled_ = false;
  int references_ = 2;  // The turns, and gRPC's "done".

  MemberEvent<ServerCall, &ServerCall::OnAccepted> accepted_{this};
  MemberEvent<ServerCall, &ServerCall::OnRead> read_{this};
  MemberEvent<ServerCall, &ServerCall::OnProbed> probed_{this};
  MemberEvent<ServerCall, &ServerCall::OnWritten> written_{this};
  MemberEvent<ServerCall, &ServerCall::Unreference> ended_{this};
  MemberEvent<ServerCall, &ServerCall::OnDone> done_{this};
};

LoopCalls::LoopCalls(const CallContext& shared, EventLoop& loop)
    : shared_(shared), loop_(loop) {
  loop_.Post([this] {
    for (int i = 0; i < kCallsAwaited; ++i) ServerCall::Await(*this);
  });
}

void LoopCalls::Refuse() {
  const auto begun = std::make_shared<std::promise<void>>();
  const std::future<void> has_begun = begun->get_future();
  loop_.Post([this, begun] {
    refusing_ = true;
    for (ServerCall* call : open_) call->Interrupt(StoppingError());
    begun->set_value();
  });
  has_begun.wait();
}

}  // namespace reflexd
