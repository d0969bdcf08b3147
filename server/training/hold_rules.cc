#include "server/training/hold_rules.h"

#include <algorithm>

#include "core/layers/standardize.h"
#include "core/layers/statistics.h"

namespace reflexd {
namespace {

bool HaveSameStatistics(const Graph& a, const Graph& b) {
  return std::ranges::equal(
      a.nodes(), b.nodes(), [](const Node& ours, const Node& theirs) {
        if (ours.layer->type() != theirs.layer->type()) return false;
        if (ours.layer->type() != Standardize::kType) return true;
        const Statistics x = Statistics::Of(ours);
        const Statistics y = Statistics::Of(theirs);
        return x.mean == y.mean && x.precision == y.precision;
      });
}

// The first release counted no changes, so for a job that it stored they are
// inferred from the model. What has no date is taken to be newer than the job.
bool MayHaveChangedSince(const ModelState& model, const stored::Job& record,
                         const Graph& policy) {
  const api::Job& job = record.job();
  if (model.record.active_version() != record.expected_version()) return true;
  return std::ranges::any_of(model.versions, [&](const auto& entry) {
    const auto& [number, kept] = entry;
    const stored::Version& version = kept->record;
    const bool own = version.provenance().job() == job.id();
    if (!own && number != job.parent_version() &&
        number != record.expected_version())
      return version.created().seconds() >= job.created().seconds();
    return version.revoked() || version.frozen() ||
           (version.revision() != 0 &&
            (own || !HaveSameStatistics(kept->revision->graph, policy)));
  });
}

}  // namespace

std::string OperatorsObjection(const ModelState& model, const stored::Job& job,
                               const Graph& policy) {
  const uint64_t expected = job.expected_version();
  if (expected != 0 && expected <= model.record.deleted_through())
    return "the model has been deleted and replaced";
  const auto parent = model.versions.find(job.job().parent_version());
  if (parent != model.versions.end() && parent->second->record.revoked())
    return "the version that the job started from is revoked";
  if (model.record.active_version() < expected)
    return "the model has been rolled back";
  if (model.record.operator_changes() != job.operator_changes()) {
    return absl::StrFormat("an operator has %s since the job started",
                           model.record.last_operator_change());
  }
  // An activation would end it.
  if (const uint64_t canary = model.record.canary_version(); canary != 0)
    return absl::StrFormat("version %d is on trial as a canary", canary);
  if (!job.has_operator_changes() && MayHaveChangedSince(model, job, policy)) {
    return "an operator may have changed the model's versions or "
           "statistics since an earlier release started the job";
  }
  return "";
}

std::string ObjectionToOtherPorts(const ModelState& model,
                                  const stored::Job& job, bool has_replicas) {
  const uint64_t number = model.record.active_version();
  const Version& active = *model.versions.at(number)->loaded;
  const auto elsewhere = model.used_elsewhere.find(number);
  const bool has_sessions =
      active.sessions() > 0 ||
      (elsewhere != model.used_elsewhere.end() && elsewhere->second > 0);
  // Evaluate leaves no session. On a replica, any change counts as a use.
  constexpr std::chrono::seconds kRecent(2);
  const api::Job& started = job.job();
  const Duration age = std::chrono::nanoseconds(UnixNanos()) -
                       std::chrono::seconds(started.created().seconds()) -
                       std::chrono::nanoseconds(started.created().nanos());
  const bool was_called =
      !has_replicas &&
      active.last_used() > Clock().Now() - std::min<Duration>(kRecent, age);
  if (!has_sessions && !was_called) return "";
  return absl::StrFormat(
      "its ports differ from those of version %d, which robots are using; once "
      "they are ready, activate it with allow_port_change",
      number);
}

}  // namespace reflexd
