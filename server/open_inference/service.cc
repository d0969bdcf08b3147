#include "server/open_inference/service.h"

#include "server/open_inference/infer_handler.h"
#include "server/open_inference/metadata.h"
#include "server/transport/router.h"

namespace reflexd {

void AddOpenInferenceService(Router& router, Dispatcher& dispatcher,
                             const HealthService& health,
                             std::chrono::nanoseconds session_ttl) {
  namespace oip = open_inference;
  const std::string prefix = "inference.GRPCInferenceService.";
  const auto statistics = std::make_shared<oip::Statistics>();
  const auto server = std::make_shared<const oip::ServerView>(
      oip::ServerView{dispatcher, health, statistics, session_ttl});

  for (const bool streaming : {false, true}) {
    router.Add(prefix + (streaming ? "ModelStreamInfer" : "ModelInfer"),
               [&dispatcher, statistics, streaming] {
                 return oip::NewInferHandler(StepEndpoint(dispatcher),
                                             *statistics, streaming);
               });
  }

  const auto add = [&]<typename Request, typename Response>(
                       const char* method,
                       absl::Status (*function)(const oip::ServerView&,
                                                const Request&, Response&)) {
    router.Add(prefix + method, [function, server] {
      return std::make_unique<
          FunctionHandler<const oip::ServerView, Request, Response>>(function,
                                                                     *server);
    });
  };
  add("ServerLive", oip::ServerLive);
  add("ServerReady", oip::ServerReady);
  add("ServerMetadata", oip::ServerMetadata);
  add("ModelReady", oip::ModelReady);
  add("ModelMetadata", oip::ModelMetadata);
  add("ModelConfig", oip::ModelConfig);
  add("ModelStatistics", oip::ModelStatistics);
  add("RepositoryIndex", oip::RepositoryIndex);
  add("RepositoryModelLoad", oip::RepositoryModelLoad);
}

}  // namespace reflexd
