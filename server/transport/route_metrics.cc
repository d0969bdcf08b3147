#include "server/transport/route_metrics.h"

namespace reflexd {

void CollectRoute(const Route& route, const std::string& service,
                  const std::string& method, bool is_stream, MetricSink& sink) {
  const MetricSink::Labels labels = {{"service", service}, {"method", method}};
  for (int code = 0; code < Route::kStatusCodes; ++code) {
    const int64_t count = route.outcomes[code].value();
    if (code != 0 && count == 0) continue;
    MetricSink::Labels with_code = labels;
    with_code.emplace_back(
        "code", absl::StatusCodeToString(static_cast<absl::StatusCode>(code)));
    sink.AddCounter("reflexd_requests_total",
                    "Calls, and messages of two-way streams, by status.",
                    with_code, count);
  }
  sink.AddHistogram("reflexd_request_duration_seconds",
                    "From reading a request to having its reply.", labels,
                    route.latency);
  if (is_stream) {
    sink.AddGauge("reflexd_streams_open", "Open streams.", labels,
                  static_cast<double>(route.open_streams.value()));
  }
}

}  // namespace reflexd
