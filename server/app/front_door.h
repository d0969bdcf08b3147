#pragma once

#include <memory>
#include <string>
#include <thread>

#include "server/app/flags.h"
#include "server/observe/metrics_server.h"
#include "server/services/health_service.h"
#include "server/transport/acceptor.h"
#include "server/transport/call_memory.h"
#include "server/transport/router.h"
#include "server/transport/rpc_server.h"
#include "server/websocket/door.h"

namespace reflexd {

// The server's listeners and credentials. It opens before the models, which may
// take long to load: so a mistake shows at once, and probes are answered
// meanwhile. It must outlive the servers that it starts.
class FrontDoor {
 public:
  // Serves /metrics until it is destroyed.
  struct Metrics {
    std::unique_ptr<MetricsServer> server;
    std::unique_ptr<Acceptor::Listening> listening;
  };

  explicit FrontDoor(const ServerOptions& options)
      : options_(options), budgets_(options.max_request_bytes) {}

  // Binds the ports, loads the credentials and starts answering probes.
  absl::Status Open();
  // Each of these may be called once, after Open.
  absl::StatusOr<Metrics> ServeMetrics(
      std::function<void(MetricSink&)> collect);
  absl::StatusOr<std::unique_ptr<RpcServer>> Serve(Router& router);
  // Null without --websocket-listen.
  absl::StatusOr<std::unique_ptr<WebSocketDoor>> ServeWebSockets(
      Dispatcher& dispatcher);

  // The metrics of connections, of calls' memory and of openpi's protocol. Any
  // thread may call it, after Open.
  void Collect(MetricSink& sink);

  HealthService& health() { return health_; }
  int64_t max_connections() const { return acceptor_->connections().limit(); }
  // Each is HOST:PORT with the port that was bound, or "off".
  const std::string& address() const { return address_; }
  const std::string& websocket_address() const { return websocket_address_; }
  const std::string& metrics_address() const { return metrics_address_; }
  const std::string& health_address() const { return health_address_; }

 private:
  absl::Status BindWebSocket();
  absl::Status ServeProbes();

  const ServerOptions& options_;
  std::unique_ptr<ServerSocket> socket_;
  std::unique_ptr<ServerSocket> websocket_socket_;
  std::unique_ptr<ServerSocket> metrics_socket_;
  std::string address_ = "off";
  std::string websocket_address_ = "off";
  std::string metrics_address_ = "off";
  std::string health_address_ = "off";

  Security security_;
  CallBudgets budgets_;
  std::jthread reloading_;
  std::jthread trimming_;
  std::unique_ptr<Acceptor> acceptor_;
  HealthService health_;
  Router probes_;
  std::unique_ptr<RpcServer> probe_server_;
  const WebSocketModule* websocket_module_ = nullptr;
  // It has no gRPC method, which only the refusal of a robot's token would
  // name.
  Route websocket_route_{.role = Role::kRobot};
};

}  // namespace reflexd
