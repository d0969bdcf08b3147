#include "server/app/front_door.h"

#include <sys/resource.h>

#include <algorithm>
#include <utility>

#include "core/base/machine.h"
#include "core/base/status.h"
#include "server/app/repeat.h"
#include "server/app/websocket_module.h"
#include "server/observe/log.h"
#include "server/transport/route_metrics.h"

namespace reflexd {
namespace {

using Wildcard = ServerSocket::Wildcard;

// Each robot's connection is a file, and the usual soft limit is 1,024.
void RaiseFileLimit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

// An idle connection takes gRPC well under a quarter of this.
int64_t ConnectionsThatMemoryAllows() {
  return std::max<int64_t>(AvailableMemoryBytes() / (int64_t{256} << 10), 1024);
}

absl::string_view ExposedFlag(const ServerOptions& options) {
  if (options.listen && !IsLoopback(*options.listen)) return "--listen";
  if (options.websocket_listen && !IsLoopback(*options.websocket_listen))
    return "--websocket-listen";
  return "";
}

// gRPC lets one thread poll at a time, so more loops mean more hand-overs.
int LoopCount(const ServerOptions& options) {
  return std::max(options.threads / 2, 1);
}

int MessageThreadCount(const ServerOptions& options) {
  return std::max(options.threads, 2);
}

}  // namespace

absl::Status FrontDoor::Open() {
  if (options_.listen) {
    ASSIGN_OR_RETURN(socket_, Within("--listen", ServerSocket::BindTcp(
                                                     *options_.listen,
                                                     Wildcard::kIpv4AndIpv6)));
    address_ = socket_->name();
  }
  RETURN_IF_ERROR(security_.Load(options_.security, ExposedFlag(options_)));
  RETURN_IF_ERROR(Within("--websocket-listen", BindWebSocket()));
  reloading_ =
      Repeat(std::chrono::milliseconds(500), [this] { security_.Reload(); });
  trimming_ = Repeat(std::chrono::seconds(1), [this] { budgets_.TrimHeap(); });
  if (!options_.unix_socket.empty()) {
    // Only a trial, because the file tells clients that the server is ready.
    RETURN_IF_ERROR(
        Within("--unix-socket",
               ServerSocket::BindUnix(options_.unix_socket).status()));
  }
  if (options_.metrics_listen) {
    ASSIGN_OR_RETURN(metrics_socket_,
                     Within("--metrics-listen",
                            ServerSocket::BindTcp(*options_.metrics_listen,
                                                  Wildcard::kIpv4)));
    metrics_address_ = metrics_socket_->name();
  }
  RaiseFileLimit();
  const ConnectionLimits limits{.admitted = options_.max_connections == 0
                                                ? ConnectionsThatMemoryAllows()
                                                : options_.max_connections,
                                .arriving_bytes = budgets_.request_bytes()};
  ASSIGN_OR_RETURN(acceptor_, Acceptor::Start(limits));
  if (max_connections() < options_.max_connections) {
    Log(LogLevel::kWarning, "max_connections_lowered",
        {{"max_connections", max_connections()},
         {"remedy", "raise the file limit (ulimit -Hn, or LimitNOFILE)"}});
  }
  return Within("--health-listen", ServeProbes());
}

absl::Status FrontDoor::BindWebSocket() {
  if (!options_.websocket_listen) return absl::OkStatus();
  ASSIGN_OR_RETURN(websocket_module_, LoadWebSocketModule());
  ASSIGN_OR_RETURN(websocket_socket_,
                   ServerSocket::BindTcp(*options_.websocket_listen,
                                         Wildcard::kIpv4AndIpv6));
  websocket_address_ = websocket_socket_->name();
  return absl::OkStatus();
}

absl::Status FrontDoor::ServeProbes() {
  if (!options_.health_listen) return absl::OkStatus();
  RpcOptions rpc{.max_request_bytes = 4096};
  ASSIGN_OR_RETURN(rpc.tcp, ServerSocket::BindTcp(*options_.health_listen,
                                                  Wildcard::kIpv4AndIpv6));
  health_address_ = rpc.tcp->name();
  health_.AddTo(probes_);
  ASSIGN_OR_RETURN(probe_server_, RpcServer::Start(std::move(rpc), probes_,
                                                   *acceptor_, budgets_));
  return absl::OkStatus();
}

void FrontDoor::Collect(MetricSink& sink) {
  acceptor_->connections().Collect(sink);
  budgets_.Collect(sink);
  if (websocket_module_ == nullptr) return;
  CollectRoute(websocket_route_, "openpi", "infer", /*is_stream=*/true, sink);
}

absl::StatusOr<FrontDoor::Metrics> FrontDoor::ServeMetrics(
    std::function<void(MetricSink&)> collect) {
  Metrics metrics;
  if (metrics_socket_ == nullptr) return metrics;
  ASSIGN_OR_RETURN(metrics.server, MetricsServer::Start(std::move(collect)));
  MetricsServer* const server = metrics.server.get();
  ASSIGN_OR_RETURN(
      metrics.listening,
      Within("--metrics-listen",
             acceptor_->Listen(std::move(metrics_socket_), server,
                               [server](int /*listener*/, int connection) {
                                 server->Serve(connection);
                               })));
  return metrics;
}

absl::StatusOr<std::unique_ptr<RpcServer>> FrontDoor::Serve(Router& router) {
  RpcOptions rpc{
      .tcp = std::move(socket_),
      .loops = LoopCount(options_),
      .background_threads = MessageThreadCount(options_),
      .max_request_bytes = static_cast<int>(options_.max_request_bytes),
      .spin = options_.spin,
      .certificates = security_.certificates(),
      .tokens = security_.tokens()};
  if (!options_.unix_socket.empty()) {
    ASSIGN_OR_RETURN(
        rpc.unix_socket,
        Within("--unix-socket", ServerSocket::BindUnix(options_.unix_socket)));
  }
  return RpcServer::Start(std::move(rpc), router, *acceptor_, budgets_);
}

absl::StatusOr<std::unique_ptr<WebSocketDoor>> FrontDoor::ServeWebSockets(
    Dispatcher& dispatcher) {
  if (websocket_module_ == nullptr) return nullptr;
  const auto is_ready = [this] {
    return health_.condition() == HealthService::Condition::kReady;
  };
  return Within(
      "--websocket-listen",
      websocket_module_->start(
          std::move(websocket_socket_),
          {.dispatcher = dispatcher,
           .route = websocket_route_,
           .acceptor = *acceptor_,
           .budgets = budgets_,
           .certificates = security_.certificates(),
           .tokens = security_.tokens(),
           .is_ready = is_ready,
           .max_request_bytes = static_cast<size_t>(options_.max_request_bytes),
           .loops = LoopCount(options_),
           .background_threads = MessageThreadCount(options_)}));
}

}  // namespace reflexd
