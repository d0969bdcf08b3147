#include "server/transport/router.h"

#include <cstdlib>
#include <set>

#include "absl/strings/str_cat.h"
#include "server/observe/log.h"

namespace reflexd {

void Router::Add(const std::string& method, HandlerFactory make_handler) {
  const auto* descriptor =
      google::protobuf::DescriptorPool::generated_pool()->FindMethodByName(
          method);
  if (descriptor == nullptr) {
    Log(LogLevel::kError, "method_not_in_protos", {{"method", method}});
    std::abort();
  }
  Route& route = routes_[absl::StrCat("/", descriptor->service()->full_name(),
                                      "/", descriptor->name())];
  route.method = descriptor;
  route.role =
      RoleToCall(descriptor->service()->full_name(), descriptor->name());
  route.make_handler = std::move(make_handler);
}

Route* Router::Find(const std::string& path) {
  const auto found = routes_.find(path);
  return found == routes_.end() ? nullptr : &found->second;
}

std::vector<std::string> Router::services() const {
  std::set<std::string> names;
  for (const auto& [path, route] : routes_) {
    names.emplace(route.method->service()->full_name());
  }
  return {names.begin(), names.end()};
}

void Router::Collect(MetricSink& sink) const {
  for (const auto& [path, route] : routes_) {
    const MetricSink::Labels labels = {
        {"service", std::string(route.method->service()->full_name())},
        {"method", std::string(route.method->name())}};
    for (int code = 0; code < Route::kStatusCodes; ++code) {
      const int64_t count = route.outcomes[code].value();
      if (code != 0 && count == 0) continue;
      MetricSink::Labels with_code = labels;
      with_code.emplace_back("code", absl::StatusCodeToString(
                                         static_cast<absl::StatusCode>(code)));
      sink.AddCounter("reflexd_requests_total",
                      "Calls, and messages of two-way streams, by status.",
                      with_code, count);
    }
    sink.AddHistogram("reflexd_request_duration_seconds",
                      "From reading a request to having its reply.", labels,
                      route.latency);
    if (route.method->client_streaming() || route.method->server_streaming()) {
      sink.AddGauge("reflexd_streams_open", "Open streams.", labels,
                    static_cast<double>(route.open_streams.value()));
    }
  }
}

}  // namespace reflexd
