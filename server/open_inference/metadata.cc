#include "server/open_inference/metadata.h"

#include <limits>

#include "core/base/status.h"
#include "server/open_inference/parameters.h"
#include "server/open_inference/tensors.h"

namespace reflexd::open_inference {
namespace {

constexpr char kServerName[] = "reflexd";

struct Served {
  std::shared_ptr<const ModelSnapshot> snapshot;
  VersionPtr version;
};

absl::StatusOr<Served> FindServed(const ServerView& server,
                                  const std::string& model,
                                  const std::string& version) {
  ASSIGN_OR_RETURN(const auto stepper, server.dispatcher.Find(model));
  ASSIGN_OR_RETURN(const uint64_t number, ParseVersion(version));
  Served served{stepper->model().snapshot()};
  ASSIGN_OR_RETURN(served.version, served.snapshot->Find(number));
  return served;
}

void DescribePort(const Graph& graph, const Port& port,
                  inference::ModelMetadataResponse::TensorMetadata& tensor) {
  tensor.set_name(port.name);
  tensor.set_datatype(DatatypeOf(port.type).name);
  tensor.add_shape(-1);
  for (const int64_t size : graph.shape(port.value)) tensor.add_shape(size);
}

template <typename InputOrOutput>
void ConfigurePort(const Graph& graph, const Port& port,
                   InputOrOutput& tensor) {
  tensor.set_name(port.name);
  tensor.set_data_type(DatatypeOf(port.type).number);
  for (const int64_t size : graph.shape(port.value)) tensor.add_dims(size);
}

}  // namespace

absl::Status ServerLive(const ServerView& server,
                        const inference::ServerLiveRequest& /*request*/,
                        inference::ServerLiveResponse& response) {
  response.set_live(server.health.condition() !=
                    HealthService::Condition::kFailed);
  return absl::OkStatus();
}

absl::Status ServerReady(const ServerView& server,
                         const inference::ServerReadyRequest& /*request*/,
                         inference::ServerReadyResponse& response) {
  response.set_ready(server.health.condition() ==
                     HealthService::Condition::kReady);
  return absl::OkStatus();
}

absl::Status ServerMetadata(const ServerView& /*server*/,
                            const inference::ServerMetadataRequest& /*request*/,
                            inference::ServerMetadataResponse& response) {
  response.set_name(kServerName);
  response.set_version(REFLEXD_VERSION);
  for (const char* extension :
       {"sequence", "sequence(string_id)", "model_configuration", "statistics",
        "model_repository", "parameters"}) {
    response.add_extensions(extension);
  }
  return absl::OkStatus();
}

absl::Status ModelReady(const ServerView& server,
                        const inference::ModelReadyRequest& request,
                        inference::ModelReadyResponse& response) {
  RETURN_IF_ERROR(ParseVersion(request.version()).status());
  response.set_ready(
      FindServed(server, request.name(), request.version()).ok());
  return absl::OkStatus();
}

absl::Status ModelMetadata(const ServerView& server,
                           const inference::ModelMetadataRequest& request,
                           inference::ModelMetadataResponse& response) {
  ASSIGN_OR_RETURN(const Served served,
                   FindServed(server, request.name(), request.version()));
  response.set_name(request.name());
  response.set_platform(kServerName);
  for (const auto& [number, version] : served.snapshot->versions) {
    if (request.version().empty() ? !served.snapshot->revoked.contains(number)
                                  : version == served.version) {
      response.add_versions(std::to_string(number));
    }
  }
  const Graph& graph = served.version->graph();
  for (const Port& port : graph.inputs()) {
    DescribePort(graph, port, *response.add_inputs());
  }
  for (const Port& port : graph.outputs()) {
    DescribePort(graph, port, *response.add_outputs());
  }
  return absl::OkStatus();
}

absl::Status ModelConfig(const ServerView& server,
                         const inference::ModelConfigRequest& request,
                         inference::ModelConfigResponse& response) {
  ASSIGN_OR_RETURN(const Served served,
                   FindServed(server, request.name(), request.version()));
  inference::ModelConfig& config = *response.mutable_config();
  config.set_name(request.name());
  config.set_platform(kServerName);
  config.set_backend(kServerName);
  config.set_max_batch_size(served.version->recurrent() ? 1 : kMaxRowsPerStep);
  const Graph& graph = served.version->graph();
  for (const Port& port : graph.inputs()) {
    ConfigurePort(graph, port, *config.add_input());
  }
  for (const Port& port : graph.outputs()) {
    ConfigurePort(graph, port, *config.add_output());
  }
  if (served.version->recurrent()) {
    // To Triton's clients, 0 would mean one second.
    config.mutable_sequence_batching()->set_max_sequence_idle_microseconds(
        server.session_ttl == Duration::zero()
            ? std::numeric_limits<int64_t>::max()
            : std::chrono::ceil<std::chrono::microseconds>(server.session_ttl)
                  .count());
  }
  return absl::OkStatus();
}

absl::Status ModelStatistics(const ServerView& server,
                             const inference::ModelStatisticsRequest& request,
                             inference::ModelStatisticsResponse& response) {
  VersionPtr only;
  if (!request.name().empty()) {
    ASSIGN_OR_RETURN(const Served served,
                     FindServed(server, request.name(), request.version()));
    if (!request.version().empty()) only = served.version;
  }
  for (const auto& stepper : server.dispatcher.List()) {
    const std::shared_ptr<const ModelSnapshot> snapshot =
        stepper->model().snapshot();
    if (!request.name().empty() && request.name() != snapshot->name) continue;
    for (const auto& [number, version] : snapshot->versions) {
      if (only != nullptr && version != only) continue;
      inference::ModelStatistics& statistics = *response.add_model_stats();
      statistics.set_name(snapshot->name);
      statistics.set_version(std::to_string(number));
      server.statistics->Describe(version, statistics);
    }
  }
  return absl::OkStatus();
}

absl::Status RepositoryIndex(const ServerView& server,
                             const inference::RepositoryIndexRequest& request,
                             inference::RepositoryIndexResponse& response) {
  for (const auto& stepper : server.dispatcher.List()) {
    const std::shared_ptr<const ModelSnapshot> snapshot =
        stepper->model().snapshot();
    for (const auto& [number, version] : snapshot->versions) {
      const bool revoked = snapshot->revoked.contains(number);
      if (revoked && request.ready()) continue;
      auto& entry = *response.add_models();
      entry.set_name(snapshot->name);
      entry.set_version(std::to_string(number));
      entry.set_state(revoked ? "UNAVAILABLE" : "READY");
      entry.set_reason(revoked ? "revoked" : "");
    }
  }
  return absl::OkStatus();
}

absl::Status RepositoryModelLoad(
    const ServerView& server,
    const inference::RepositoryModelLoadRequest& request,
    inference::RepositoryModelLoadResponse& /*response*/) {
  if (request.parameters().empty()) {
    return server.dispatcher.Find(request.model_name()).status();
  }
  return absl::UnimplementedError(
      "this server takes no Triton configuration or files; send the model with "
      "reflexctl upload");
}

}  // namespace reflexd::open_inference
