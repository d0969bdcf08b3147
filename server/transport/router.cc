#include "server/transport/router.h"

#include <cstdlib>
#include <set>

#include "absl/strings/str_cat.h"
#include "server/observe/log.h"
#include "server/transport/route_metrics.h"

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
    CollectRoute(
        route, std::string(route.method->service()->full_name()),
        std::string(route.method->name()),
        route.method->client_streaming() || route.method->server_streaming(),
        sink);
  }
}

}  // namespace reflexd
