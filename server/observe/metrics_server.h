#pragma once

#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "server/observe/metrics.h"

namespace reflexd {

// Answers GET /metrics, once on each connection that it is given. One thread
// serves them all and waits for none, whereas prometheus-cpp's server lends
// each a thread, so that a few slow clients stop every scrape. Thread-safe.
class MetricsServer {
 public:
  // `collect` runs on the server's thread, until the server is destroyed.
  static absl::StatusOr<std::unique_ptr<MetricsServer>> Start(
      std::function<void(MetricSink&)> collect);

  virtual ~MetricsServer() = default;

  // Takes ownership of a non-blocking socket.
  virtual void Serve(int connection) = 0;
};

}  // namespace reflexd
