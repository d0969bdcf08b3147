#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "server/observe/metrics.h"
#include "server/transport/call.h"

namespace reflexd {

using HandlerFactory = std::function<std::unique_ptr<Handler>()>;

// A served method and its counts.
struct Route {
  static constexpr int kStatusCodes = 17;

  const google::protobuf::MethodDescriptor* method = nullptr;
  Role role = Role::kOperator;
  HandlerFactory make_handler;

  std::array<Counter, kStatusCodes> outcomes;
  Histogram latency = Histogram::OfDurations();
  Counter open_streams;
};

// Finds the handler for a call. Add every method before serving; after that it
// is thread-safe.
class Router {
 public:
  // `method` is a full name, "reflex.v1.Inference.Evaluate", that the linked
  // protos define.
  void Add(const std::string& method, HandlerFactory make_handler);

  // For a method whose every request is answered at once.
  template <typename Context, typename Request, typename Response>
  void AddFunction(const std::string& method,
                   absl::Status (*function)(Context&, const Request&,
                                            Response&),
                   Context& context) {
    Add(method, [function, &context] {
      return std::make_unique<FunctionHandler<Context, Request, Response>>(
          function, context);
    });
  }

  // By the path of a call, "/reflex.v1.Inference/Evaluate". Null if unknown.
  Route* Find(const std::string& path);

  // Full names, sorted.
  std::vector<std::string> services() const;

  void Collect(MetricSink& sink) const;

 private:
  std::map<std::string, Route> routes_;
};

}  // namespace reflexd
