#include "client/cli/top_reading.h"

#include <google/protobuf/util/time_util.h>

#include <algorithm>
#include <cmath>

#include "core/base/text.h"

namespace reflexd::cli {
namespace {

namespace api = ::reflex::v1;

// The furthest that any feature's recent mean lies from its normalizer's, in
// standard deviations. It is unset without statistics or without recent steps.
absl::StatusOr<std::optional<double>> ReadDrift(const Connection& server,
                                                const api::ModelInfo& active,
                                                uint64_t version) {
  api::ModelInfo other;
  if (version != active.version()) {
    ASSIGN_OR_RETURN(other, server.GetModel(active.name(), version));
  }
  std::optional<double> largest;
  for (const api::LayerInfo& layer :
       (version == active.version() ? active : other).layers()) {
    if (layer.type() != "standardize") continue;
    api::GetNormalizationRequest request;
    request.set_model(active.name());
    request.set_version(version);
    request.set_layer(layer.name());
    // It refuses a layer that only scales a range, which cannot drift.
    const auto statistics = server.Call<api::Normalization>(request);
    if (absl::IsFailedPrecondition(statistics.status()) ||
        absl::IsInvalidArgument(statistics.status()))
      continue;
    RETURN_IF_ERROR(statistics.status());
    for (const float drift : statistics->drift())
      largest = std::max<double>(largest.value_or(0), std::abs(drift));
  }
  return largest;
}

absl::Status ReadOutcomesAndDrift(const Connection& server,
                                  std::chrono::nanoseconds window,
                                  TopReading::Model& model) {
  api::GetOutcomesRequest request;
  request.set_model(model.info.name());
  *request.mutable_window() =
      google::protobuf::util::TimeUtil::NanosecondsToDuration(window.count());
  ASSIGN_OR_RETURN(const auto outcomes,
                   server.Call<api::GetOutcomesResponse>(request));
  for (const api::VersionOutcomes& version : outcomes.versions())
    model.outcomes[version.version()] = version;
  for (const api::VersionInfo& version : model.info.versions()) {
    if (version.sessions() == 0 && !model.outcomes.contains(version.version()))
      continue;
    ASSIGN_OR_RETURN(const std::optional<double> drift,
                     ReadDrift(server, model.info, version.version()));
    if (drift) model.drift[version.version()] = *drift;
  }
  return absl::OkStatus();
}

absl::StatusOr<TopReading::Model> ReadRobots(const Connection& server,
                                             const std::string& name) {
  TopReading::Model model;
  ASSIGN_OR_RETURN(model.info, server.GetModel(name));
  api::ListSessionsRequest request;
  request.set_model(name);
  request.set_page_size(10'000);
  ASSIGN_OR_RETURN(model.sessions,
                   server.Call<api::ListSessionsResponse>(request));
  model.sessions_time = std::chrono::steady_clock::now();
  return model;
}

void ReadLearning(const Connection& server, const std::string& model,
                  TopReading& reading) {
  api::ListJobsRequest request;
  request.set_model(model);
  const auto listed = server.Call<api::ListJobsResponse>(request);
  if (!listed.ok()) {
    reading.notices.push_back(
        absl::StrFormat("jobs are missing: %s", listed.status().message()));
    return;
  }
  for (const api::Job& job : listed->jobs()) {
    if (job.settings().has_learning() && job.state() == api::JOB_STATE_RUNNING)
      reading.learning.push_back(job);
  }
}

}  // namespace

absl::StatusOr<TopReading> TopReading::Take(const Connection& server,
                                            const std::string& model,
                                            std::chrono::nanoseconds window) {
  TopReading reading;
  api::GetMetricsRequest request;
  for (const char* name :
       {"reflexd_requests_total", "reflexd_request_duration_seconds",
        "reflexd_steps_total", "reflexd_step_retries_total",
        "reflexd_guard_violations_total"})
    request.add_names(name);
  ASSIGN_OR_RETURN(reading.metrics,
                   server.Call<api::GetMetricsResponse>(request));
  reading.time = std::chrono::steady_clock::now();

  std::vector<std::string> names = {model};
  if (model.empty()) {
    ASSIGN_OR_RETURN(const auto all, server.Call<api::ListModelsResponse>(
                                         api::ListModelsRequest()));
    names.clear();
    for (const api::ModelInfo& info : all.models())
      names.push_back(info.name());
  }
  for (const std::string& name : names) {
    absl::StatusOr<Model> robots = ReadRobots(server, name);
    // It was deleted after it was listed.
    if (model.empty() && absl::IsNotFound(robots.status())) continue;
    ASSIGN_OR_RETURN(reading.models[name], std::move(robots));
    // Outcomes come from the store, and robots step without that.
    const absl::Status status =
        ReadOutcomesAndDrift(server, window, reading.models[name]);
    if (status.ok()) continue;
    reading.notices.push_back(
        absl::StrFormat("returns or drift of %s are missing: %s", Quote(name),
                        status.message()));
  }
  ReadLearning(server, model, reading);
  return reading;
}

}  // namespace reflexd::cli
