#include "server/transport/rpc_server.h"

#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_posix.h>

#include <algorithm>
#include <climits>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "core/base/status.h"
#include "server/transport/acceptor.h"
#include "server/transport/library_logs.h"
#include "server/transport/server_call.h"
#include "server/transport/shared_door.h"
#include "server/transport/tls_credentials.h"

namespace reflexd {
namespace {

// For replies that are on their way when the server stops.
constexpr std::chrono::milliseconds kShutdownGrace(200);

void ConfigureLibraries() {
  // Debian builds Abseil with this debugging aid on, and gRPC takes its mutexes
  // several times for each message.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  CaptureLibraryLogs();
}

void ConfigureTransport(grpc::ServerBuilder& builder) {
  // Notice a robot that lost power, and let idle ones ping.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 30'000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 20'000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  builder.AddChannelArgument(
      GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 500);
  builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
  // gRPC 1.51 applies the size limit before it inflates a message, not after.
  builder.AddChannelArgument(GRPC_ARG_ENABLE_PER_MESSAGE_DECOMPRESSION, 0);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
}

class GrpcServer final : public RpcServer {
 public:
  GrpcServer(const RpcOptions& options, Router& router, Acceptor& acceptor,
             CallBudgets& budgets)
      : acceptor_(acceptor),
        background_("reflexd-message", options.background_threads),
        shared_{service_,
                router,
                options.tokens,
                static_cast<size_t>(options.max_request_bytes),
                acceptor.connections(),
                this,
                budgets,
                background_} {}

  absl::Status Start(RpcOptions options) {
    RETURN_IF_ERROR(Build(options));
    RETURN_IF_ERROR(
        Listen(std::move(options.tcp), [this](int listener, int connection) {
          TcpHandover::NewConnectionParameters parameters;
          parameters.listener_fd = listener;
          parameters.fd = connection;
          tcp_handover_->HandleNewConnection(&parameters);
        }));
    if (options.unix_socket == nullptr) return absl::OkStatus();
    if (Route* steps =
            shared_.router.Find("/reflex.v1.Inference/StreamSteps")) {
      ASSIGN_OR_RETURN(
          door_, SharedDoor::Start(
                     {*steps, shared_.tokens, shared_.max_request_bytes,
                      shared_.connections, this, shared_.budgets, background_},
                     options.spin));
    }
    return Listen(std::move(options.unix_socket),
                  [this](int /*listener*/, int connection) {
                    if (door_ != nullptr && SharedDoor::IsAskedFor(connection))
                      return door_->Serve(connection);
                    // Handed over as above, all its clients would have one
                    // name.
                    grpc::AddInsecureChannelFromFd(server_.get(), connection);
                  });
  }

  // gRPC's own shutdown answers calls that are just arriving with CANCELLED,
  // which clients do not retry. So it comes last, when no client can hear it.
  ~GrpcServer() override {
    listening_.clear();
    for (LoopCalls& calls : calls_) calls.Refuse();
    if (door_ != nullptr) door_->Refuse();
    const TimePoint limit = Clock().Now() + kShutdownGrace;
    while (!(std::ranges::all_of(calls_, &LoopCalls::empty) &&
             (door_ == nullptr || door_->has_stopped())) &&
           Clock().Now() < limit) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    acceptor_.connections().ShutDownAll(this);
    if (server_ != nullptr) server_->Shutdown(std::chrono::system_clock::now());
    for (EventLoop& loop : loops_) loop.Stop();
    door_.reset();
  }

 private:
  using TcpHandover = grpc::experimental::ExternalConnectionAcceptor;

  absl::Status Build(const RpcOptions& options) {
    static std::once_flag configured;
    std::call_once(configured, ConfigureLibraries);
    grpc::ServerBuilder builder;
    ConfigureTransport(builder);
    // Up to here the refusal is our own, which names the flag.
    builder.SetMaxReceiveMessageSize(static_cast<int>(std::clamp<int64_t>(
        int64_t{2} * options.max_request_bytes, 4 << 20, INT_MAX)));
    // Beyond this, gRPC cancels calls at random. So the connection table, whose
    // limit is lower, comes first, and closes the connections that are to
    // blame.
    builder.SetResourceQuota(
        grpc::ResourceQuota().Resize(2 * shared_.budgets.request_bytes()));
    credentials_ = options.certificates == nullptr
                       ? grpc::InsecureServerCredentials()
                       : TlsCredentials(*options.certificates);
    tcp_handover_ = builder.experimental().AddExternalConnectionAcceptor(
        grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
        credentials_);
    builder.RegisterAsyncGenericService(&service_);
    std::vector<std::unique_ptr<grpc::ServerCompletionQueue>> queues(
        options.loops);
    for (auto& queue : queues) queue = builder.AddCompletionQueue();
    server_ = builder.BuildAndStart();
    for (auto& queue : queues)
      loops_.emplace_back(std::move(queue), options.spin);
    if (server_ == nullptr)
      return absl::InternalError("gRPC did not start; see the log above");
    for (EventLoop& loop : loops_) calls_.emplace_back(shared_, loop);
    return absl::OkStatus();
  }

  absl::Status Listen(std::unique_ptr<ServerSocket> socket,
                      Acceptor::Serve serve) {
    if (socket == nullptr) return absl::OkStatus();
    ASSIGN_OR_RETURN(auto listening, acceptor_.Listen(std::move(socket), this,
                                                      std::move(serve)));
    listening_.push_back(std::move(listening));
    return absl::OkStatus();
  }

  // Each member may refer to those before it.
  Acceptor& acceptor_;
  grpc::AsyncGenericService service_;
  FairPool background_;
  const CallContext shared_;
  std::shared_ptr<grpc::ServerCredentials> credentials_;
  std::deque<EventLoop> loops_;
  std::deque<LoopCalls> calls_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<TcpHandover> tcp_handover_;
  std::unique_ptr<SharedDoor> door_;
  std::vector<std::unique_ptr<Acceptor::Listening>> listening_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::Start(
    RpcOptions options, Router& router, Acceptor& acceptor,
    CallBudgets& budgets) {
  auto server =
      std::make_unique<GrpcServer>(options, router, acceptor, budgets);
  RETURN_IF_ERROR(server->Start(std::move(options)));
  return server;
}

}  // namespace reflexd
