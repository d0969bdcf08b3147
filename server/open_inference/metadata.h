#pragma once

// The methods that describe the server and its models.

#include <memory>

#include "server/open_inference/statistics.h"
#include "server/services/health_service.h"
#include "server/sessions/dispatcher.h"

namespace reflexd::open_inference {

struct ServerView {
  const Dispatcher& dispatcher;
  const HealthService& health;
  std::shared_ptr<const Statistics> statistics;
  Duration session_ttl;
};

absl::Status ServerLive(const ServerView& server,
                        const inference::ServerLiveRequest& request,
                        inference::ServerLiveResponse& response);
absl::Status ServerReady(const ServerView& server,
                         const inference::ServerReadyRequest& request,
                         inference::ServerReadyResponse& response);
absl::Status ServerMetadata(const ServerView& server,
                            const inference::ServerMetadataRequest& request,
                            inference::ServerMetadataResponse& response);
absl::Status ModelReady(const ServerView& server,
                        const inference::ModelReadyRequest& request,
                        inference::ModelReadyResponse& response);
absl::Status ModelMetadata(const ServerView& server,
                           const inference::ModelMetadataRequest& request,
                           inference::ModelMetadataResponse& response);
absl::Status ModelConfig(const ServerView& server,
                         const inference::ModelConfigRequest& request,
                         inference::ModelConfigResponse& response);
absl::Status ModelStatistics(const ServerView& server,
                             const inference::ModelStatisticsRequest& request,
                             inference::ModelStatisticsResponse& response);
absl::Status RepositoryIndex(const ServerView& server,
                             const inference::RepositoryIndexRequest& request,
                             inference::RepositoryIndexResponse& response);
absl::Status RepositoryModelLoad(
    const ServerView& server,
    const inference::RepositoryModelLoadRequest& request,
    inference::RepositoryModelLoadResponse& response);

}  // namespace reflexd::open_inference
