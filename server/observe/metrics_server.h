#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/observe/metrics.h"

namespace reflexd {

// Serves /metrics over HTTP until it is destroyed.
class MetricsServer {
 public:
  // `address` is a numeric HOST:PORT. `collect` runs on the server's threads.
  static absl::StatusOr<std::unique_ptr<MetricsServer>> Start(
      const std::string& address, std::function<void(MetricSink&)> collect);

  virtual ~MetricsServer() = default;
  virtual int port() const = 0;
};

}  // namespace reflexd
