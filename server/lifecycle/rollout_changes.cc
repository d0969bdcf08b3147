#include "server/lifecycle/rollout_changes.h"

#include <algorithm>
#include <ctime>
#include <set>

#include "core/base/status.h"
#include "server/lifecycle/guard_fit.h"
#include "server/lifecycle/versions.h"
#include "server/observe/audit.h"
#include "server/observe/log.h"
#include "server/sessions/step_scan.h"

namespace reflexd {
namespace {

constexpr int kMaxCanarySessions = 10'000;

bool EndsCanary(const api::SetCanaryRequest& request) {
  return request.share() == 0 && request.sessions().empty();
}

absl::Status CheckCanaryRequest(const api::SetCanaryRequest& request) {
  if (!(request.share() >= 0 && request.share() <= 1))
    return Invalid("a canary's share is from 0 to 1, not %g", request.share());
  if (request.sessions_size() > kMaxCanarySessions) {
    return Invalid("a canary names up to %d sessions, not %d; give it a share",
                   kMaxCanarySessions, request.sessions_size());
  }
  for (const std::string& id : request.sessions())
    RETURN_IF_ERROR(Within("the canary's sessions", CheckSessionId(id)));
  const api::CanaryRules& rules = request.rules();
  if (EndsCanary(request)) {
    return rules.end_if_worse() || rules.has_max_violations()
               ? Invalid("a canary with rules needs a share or sessions")
               : absl::OkStatus();
  }
  if (request.now()) {
    return Invalid(
        "'now' is for ending a canary; sessions join one at their next reset");
  }
  if (rules.end_if_worse() && request.share() == 0 &&
      std::ranges::count(request.sessions(), request.sessions(0)) ==
          request.sessions_size()) {
    return Invalid(
        "one robot cannot show that a version is worse, so this canary would "
        "never end itself; name at least two sessions");
  }
  return absl::OkStatus();
}

// `role` is "canary" or "shadow".
absl::Status CheckCandidate(const ModelState& state, uint64_t number,
                            absl::string_view role) {
  ASSIGN_OR_RETURN(const Version* version, FindServable(state, number));
  if (number == state.record.active_version()) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "version %d is the active one; upload a %s with 'hold'", number, role));
  }
  RETURN_IF_ERROR(CheckSamePorts(state, *version));
  return CheckGuardsFit(state, *version);
}

void EndCanaryOnRequest(bool now, Edit& edit) {
  stored::Model& record = edit.state.record;
  edit.CountOperatorChange("ended the canary");
  // Its sessions may outlast an earlier request that ended it gently.
  const uint64_t version = record.canary_version() != 0
                               ? record.canary_version()
                               : record.last_canary_version();
  if (now && version != record.active_version())
    SetVacated(version, true, edit.state);
  EndCanary(record);
}

absl::Status StartCanary(const api::SetCanaryRequest& request, Edit& edit) {
  RETURN_IF_ERROR(CheckCandidate(edit.state, request.version(), "canary"));
  edit.CountOperatorChange(
      absl::StrCat("made version ", request.version(), " the canary"));
  stored::Model& record = edit.state.record;
  EndCanary(record);
  record.set_canary_version(request.version());
  record.set_last_canary_version(request.version());
  record.set_canary_serial(record.canary_serial() + 1);
  record.set_canary_share(request.share());
  const std::set<std::string> ids(request.sessions().begin(),
                                  request.sessions().end());
  record.mutable_canary_sessions()->Assign(ids.begin(), ids.end());
  if (request.has_rules()) *record.mutable_canary_rules() = request.rules();
  SetVacated(request.version(), false, edit.state);
  return absl::OkStatus();
}

}  // namespace

absl::Status SetCanary(Catalog& catalog, const api::SetCanaryRequest& request,
                       api::SetCanaryResponse& response) {
  RETURN_IF_ERROR(CheckCanaryRequest(request));
  return catalog.Change(request.model(), RequestKey::Of(request), response,
                        [&](Edit& edit) {
                          if (!EndsCanary(request))
                            return StartCanary(request, edit);
                          EndCanaryOnRequest(request.now(), edit);
                          return absl::OkStatus();
                        });
}

absl::Status SetShadow(Catalog& catalog, const api::SetShadowRequest& request,
                       api::SetShadowResponse& response) {
  return catalog.Change(
      request.model(), RequestKey::Of(request), response, [&](Edit& edit) {
        stored::Model& record = edit.state.record;
        if (request.version() == record.shadow_version())
          return absl::OkStatus();
        if (request.version() != 0)
          RETURN_IF_ERROR(
              CheckCandidate(edit.state, request.version(), "shadow"));
        record.set_shadow_version(request.version());
        record.set_shadow_serial(record.shadow_serial() + 1);
        return absl::OkStatus();
      });
}

absl::Status EndFailedCanary(Catalog& catalog, const ModelState& judged,
                             const std::string& reason) {
  const uint64_t version = judged.record.canary_version();
  const ActingAs author({.action = "canary rules"});
  bool ended = false;
  api::SetCanaryResponse unused;
  RETURN_IF_ERROR(catalog.Change(judged.name, {}, unused, [&](Edit& edit) {
    stored::Model& record = edit.state.record;
    ended = record.canary_version() == version &&
            record.canary_serial() == judged.record.canary_serial();
    if (!ended) return absl::OkStatus();
    EndCanary(record);
    SetVacated(version, true, edit.state);
    api::EndedCanary& ending = *record.mutable_ended_canary();
    ending.set_version(version);
    ending.mutable_time()->set_seconds(std::time(nullptr));
    ending.set_reason(reason);
    return absl::OkStatus();
  }));
  if (ended) {
    Log(LogLevel::kAudit, "canary_ended",
        {{"model", judged.name}, {"version", version}, {"reason", reason}});
  }
  return absl::OkStatus();
}

}  // namespace reflexd
