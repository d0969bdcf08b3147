#include "server/transport/rpc_server.h"

#include <google/protobuf/stubs/logging.h>
#include <grpc/support/log.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <algorithm>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/synchronization/mutex.h"
#include "core/base/machine.h"
#include "server/observe/log.h"
#include "server/transport/server_call.h"
#include "server/transport/tls_credentials.h"

namespace reflexd {
namespace {

// Calls that may arrive on one loop between two of its turns.
constexpr int kCallsAwaited = 8;
// For replies that are on their way when the server stops.
constexpr std::chrono::milliseconds kShutdownGrace(200);

void ConfigureLibraries() {
  // Debian builds Abseil with this debugging aid on, and gRPC takes its mutexes
  // several times for each message.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  gpr_set_log_function([](gpr_log_func_args* entry) {
    Log(LogLevel::kWarning, "grpc", {{"message", entry->message}});
  });
  // It reports clients' malformed messages, which they are told of anyway.
  google::protobuf::SetLogHandler([](google::protobuf::LogLevel level,
                                     const char*, int,
                                     const std::string& message) {
    Log(level == google::protobuf::LOGLEVEL_FATAL ? LogLevel::kError
                                                  : LogLevel::kDebug,
        "protobuf", {{"message", message}});
  });
}

void ConfigureTransport(grpc::ServerBuilder& builder) {
  // Otherwise a second server binds the port and takes some of the robots.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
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
  GrpcServer(const Listener& listener, Router& router)
      : shared_{service_, router, listener.tokens} {}

  absl::Status Start(const Listener& listener) {
    static std::once_flag configured;
    std::call_once(configured, ConfigureLibraries);
    grpc::ServerBuilder builder;
    ConfigureTransport(builder);
    builder.SetMaxReceiveMessageSize(listener.max_request_bytes);
    // Beyond this, gRPC cancels calls that have sent only part of a request.
    builder.SetResourceQuota(grpc::ResourceQuota().Resize(
        std::max(AvailableMemoryBytes() / 8, int64_t{512} << 20)));
    credentials_ = listener.certificates == nullptr
                       ? grpc::InsecureServerCredentials()
                       : TlsCredentials(*listener.certificates);
    builder.AddListeningPort(listener.address, credentials_, &port_);
    if (!listener.unix_socket.empty()) {
      builder.AddListeningPort("unix:" + listener.unix_socket,
                               grpc::InsecureServerCredentials());
    }
    builder.RegisterAsyncGenericService(&service_);
    std::vector<std::unique_ptr<grpc::ServerCompletionQueue>> queues(
        listener.threads);
    for (auto& queue : queues) queue = builder.AddCompletionQueue();
    server_ = builder.BuildAndStart();
    for (auto& queue : queues) {
      loops_.push_back(std::make_unique<EventLoop>(std::move(queue)));
    }
    if (server_ == nullptr) {
      return absl::UnavailableError(
          absl::StrFormat("cannot listen on %s", listener.address));
    }
    for (const auto& loop : loops_) {
      loop->Post([this, loop = loop.get()] {
        for (int i = 0; i < kCallsAwaited; ++i) {
          AcceptCalls(shared_, *loop);
        }
      });
    }
    return absl::OkStatus();
  }

  ~GrpcServer() override {
    if (server_ != nullptr) {
      server_->Shutdown(std::chrono::system_clock::now() + kShutdownGrace);
    }
    for (const auto& loop : loops_) loop->Stop();
  }

  int port() const override { return port_; }

 private:
  // The server goes first: it refers to all the others.
  grpc::AsyncGenericService service_;
  const CallContext shared_;
  std::shared_ptr<grpc::ServerCredentials> credentials_;
  std::vector<std::unique_ptr<EventLoop>> loops_;
  std::unique_ptr<grpc::Server> server_;
  int port_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::Start(
    const Listener& listener, Router& router) {
  auto server = std::make_unique<GrpcServer>(listener, router);
  absl::Status status = server->Start(listener);
  if (!status.ok()) return status;
  return server;
}

}  // namespace reflexd
