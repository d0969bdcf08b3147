#include "server/sessions/step_guards.h"

namespace reflexd {
namespace {

void ApplyVerdict(StepJob& job, size_t index, const GuardVerdict& verdict) {
  if (verdict.broken == 0) return;
  job.result.broke_guards = true;
  RowResult& row = job.result.rows[index];
  if (verdict.refusal.ok()) {
    row.clamped |= verdict.broken;
  } else {
    row.refused_by = verdict.broken;
    job.RefuseRow(index, verdict.refusal);
  }
}

// The last action that the row's robot was given, or nothing if that is unknown
// or was for other ports. After a missed step it is not the session's last.
absl::Span<const float> LastAction(const StepJob& job, size_t index) {
  const RowClaim& claim = job.claims.rows[index];
  const Guards& guards = *claim.guards;
  const Session& session = *claim.session;
  const uint64_t ports_id = job.result.rows[index].version->ports_id();
  const StateToken* token = job.scan.rows[index].token;
  if (token != nullptr && token->action.size() == guards.action_size() &&
      token->ports_id == ports_id &&
      token->action_offset == guards.action_offset())
    return token->action;
  if (session.version == nullptr) return {};

  const uint32_t mark = job.request.mark(index);
  const bool has_last =
      token == nullptr || (mark != 0 ? mark == session.last.mark
                                     : token->step == session.last.number);
  if (has_last && session.version->ports_id() == ports_id &&
      !session.last.outputs.empty()) {
    return absl::MakeConstSpan(session.last.outputs)
        .subspan(guards.action_offset(), guards.action_size());
  }
  const EarlierAction* earlier = session.earlier.get();
  if (earlier != nullptr && mark != 0 && earlier->mark == mark &&
      earlier->ports_id == ports_id &&
      earlier->values.size() == guards.action_size())
    return earlier->values;
  return {};
}

void GuardAction(StepJob& job, size_t index) {
  const RowClaim& claim = job.claims.rows[index];
  const Guards& guards = *claim.guards;
  absl::Span<const float> before;
  if (guards.bounds_change() && claim.follows_action) {
    before = LastAction(job, index);
    if (before.empty()) {
      return job.RefuseRow(
          index,
          absl::FailedPreconditionError(
              "max-action-change needs the robot's last action, but that was "
              "for other ports, or its state is from before the guard was set; "
              "reset the session"));
    }
  } else if (!claim.follows_action) {
    guards.ReadPose(job.claims.inputs.ports, static_cast<int64_t>(index),
                    job.claims.pose);
    before = job.claims.pose;
  }
  float* const actions = job.result.outputs[guards.action_port()].data();
  ApplyVerdict(
      job, index,
      guards.ClampAction(before, actions + index * guards.action_size()));
}

}  // namespace

void GuardInputs(StepJob& job, size_t row, const Revision& revision) {
  JobClaims& claims = job.claims;
  const Guards& guards = *claims.rows[row].guards;
  const auto at = static_cast<int64_t>(row);
  const GuardVerdict verdict =
      guards.CheckInputs(revision, claims.inputs.ports, at);
  ApplyVerdict(job, row, verdict);
  if (verdict.broken == 0 || !verdict.refusal.ok()) return;
  guards.ClampInputs(
      revision,
      claims.clamped_inputs.Edit(job.result.rows[row].version->plan(),
                                 claims.inputs.ports),
      at);
}

void GuardActions(StepJob& job) {
  if (job.claims.guards.empty() || job.refused()) return;
  for (size_t i = 0; i < job.size(); ++i) {
    if (job.result.rows[i].runs() && job.claims.rows[i].guards->bounds_action())
      GuardAction(job, i);
  }
}

GivenAction ActionForToken(const StepJob& job, size_t row) {
  const Guards* guards = job.claims.rows[row].guards;
  if (guards == nullptr || !guards->bounds_change()) return {};
  const size_t size = guards->action_size();
  return {job.result.rows[row].version->ports_id(),
          static_cast<uint32_t>(guards->action_offset()),
          absl::MakeConstSpan(job.result.outputs[guards->action_port()])
              .subspan(row * size, size)};
}

void KeepEarlierAction(const StepJob& job, size_t row) {
  const RowClaim& claim = job.claims.rows[row];
  std::unique_ptr<EarlierAction>& earlier = claim.session->earlier;
  if (claim.guards == nullptr || !claim.guards->bounds_change())
    return earlier.reset();
  if (earlier == nullptr) {
    earlier = std::make_unique<EarlierAction>();
    earlier->values.reserve(claim.guards->action_size());
  }
  if (!claim.follows_action) return;
  const absl::Span<const float> action = LastAction(job, row);
  if (action.data() == earlier->values.data()) return;
  earlier->mark = job.request.mark(row);
  earlier->ports_id = job.result.rows[row].version->ports_id();
  earlier->values.assign(action.begin(), action.end());
}

}  // namespace reflexd
