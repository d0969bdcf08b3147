#include "server/rollouts/rollouts.h"

#include <utility>

#include "core/base/status.h"
#include "server/rollouts/verdict.h"

namespace reflexd {
namespace {

template <typename Request>
absl::StatusOr<OutcomeQuery> QueryOf(const Request& request) {
  if (!request.has_window()) return OutcomeQuery();
  const double seconds = static_cast<double>(request.window().seconds()) +
                         request.window().nanos() * 1e-9;
  if (seconds <= 0)
    return Invalid("a window of %g s holds nothing; give a longer one, or none",
                   seconds);
  return OutcomeQuery{
      .since = static_cast<int64_t>(
          std::max(0.0, static_cast<double>(UnixNanos()) - seconds * 1e9))};
}

absl::StatusOr<std::pair<uint64_t, uint64_t>> VersionsToCompare(
    const ModelState& state, const api::CompareVersionsRequest& request) {
  const stored::Model& record = state.record;
  if (request.versions().empty()) {
    const uint64_t canary = record.canary_version() != 0
                                ? record.canary_version()
                                : record.ended_canary().version();
    if (canary != 0) return std::pair(record.active_version(), canary);
    return absl::FailedPreconditionError(absl::StrFormat(
        "model '%s' has no canary; name two versions to compare", state.name));
  }
  std::vector<uint64_t> numbers;
  for (const uint64_t version : request.versions()) {
    const uint64_t number = version == 0 ? record.active_version() : version;
    // A version's outcomes outlast its weights.
    if (number <= record.deleted_through() || number > record.last_version())
      return NoSuchVersion(state.name, number, record.active_version());
    numbers.push_back(number);
  }
  if (numbers.size() != 2 || numbers[0] == numbers[1])
    return Invalid("name two different versions to compare");
  return std::pair(numbers[0], numbers[1]);
}

}  // namespace

absl::Status GetOutcomes(Catalog& catalog, Dispatcher& dispatcher,
                         ExperienceLog& log,
                         const api::GetOutcomesRequest& request,
                         api::GetOutcomesResponse& response) {
  ASSIGN_OR_RETURN(const OutcomeQuery query, QueryOf(request));
  ASSIGN_OR_RETURN(const auto state, catalog.Find(request.model()));
  ASSIGN_OR_RETURN(const auto stepper, dispatcher.Find(request.model()));
  stepper->outcome_tally().Hurry();  // For the caller's next look.
  ASSIGN_OR_RETURN(const OutcomeHistory history,
                   ReadOutcomes(log, state->name, query));
  for (const auto& [number, version] : history.versions) {
    if (state->versions.contains(number))
      *response.add_versions() = Summarize(number, version);
  }
  return absl::OkStatus();
}

absl::Status CompareVersions(Catalog& catalog, Dispatcher& dispatcher,
                             ExperienceLog& log,
                             const api::CompareVersionsRequest& request,
                             api::CompareVersionsResponse& response) {
  ASSIGN_OR_RETURN(const OutcomeQuery query, QueryOf(request));
  RETURN_IF_ERROR(catalog.Refresh(request.model()));
  ASSIGN_OR_RETURN(const auto state, catalog.Find(request.model()));
  ASSIGN_OR_RETURN(const auto versions, VersionsToCompare(*state, request));
  ASSIGN_OR_RETURN(const auto stepper, dispatcher.Find(request.model()));
  stepper->outcome_tally().Hurry();
  RETURN_IF_ERROR(log.Barrier());
  ASSIGN_OR_RETURN(const OutcomeHistory history,
                   ReadOutcomes(log, state->name, query));
  response = Judge(history, versions.first, versions.second);
  return absl::OkStatus();
}

absl::Status GetShadow(Catalog& catalog, Shadows& shadows, ExperienceLog& log,
                       const api::GetShadowRequest& request,
                       api::ShadowReport& response) {
  RETURN_IF_ERROR(catalog.Refresh(request.model()));
  return shadows.Report(log, request.model(), response);
}

}  // namespace reflexd
