#include <algorithm>
#include <utility>

#include "server/sessions/admission.h"
#include "server/sessions/step_guards.h"

namespace reflexd {
namespace {

void KeepStep(SessionTable& table, StepJob& job, size_t index) {
  const RowResult& row = job.result.rows[index];
  RowClaim& claim = job.claims.rows[index];
  Session& session = *claim.session;
  if (claim.guards != nullptr || session.earlier != nullptr)
    KeepEarlierAction(job, index);
  if (claim.new_slots) {
    table.Assign(
        session,
        *std::ranges::find(job.result.versions, row.version, &VersionPtr::get),
        *std::exchange(claim.new_slots, std::nullopt));
    claim.quota.reset();
  }
  std::swap(session.slots[0], session.slots[1]);

  LastStep& last = session.last;
  last.number = row.step;
  last.episode_steps = claim.episode_steps;
  last.request = job.scan.rows[index].fingerprint;
  last.revision = row.revision;
  last.statistics = claim.statistics;
  last.mark = row.mark;
  last.started = row.started;
  last.explored =
      job.request.explore || (last.explored && !job.request.reset(index));
  last.clamped = row.clamped;
  const Plan& plan = row.version->plan();
  last.outputs.resize(plan.output_size());
  float* kept = last.outputs.data();
  for (size_t port = 0; port < plan.outputs.size(); ++port) {
    const int64_t size = plan.outputs[port].size;
    kept =
        std::copy_n(job.result.outputs[port].data() + index * size, size, kept);
  }
}

// Its robot may then hear the first reply, and must not go on from the second.
bool MayStartTwice(const SessionTable& table, const StepJob& job,
                   size_t index) {
  const RowResult& row = job.result.rows[index];
  return row.started && job.request.step(index) &&
         job.request.mark(index) == 0 &&
         table.HasRunOtherwise(*job.claims.rows[index].session,
                               job.request.channel,
                               {row.step, job.scan.rows[index].fingerprint,
                                row.version->number()});
}

void NoteArrival(const StepJob& job, size_t index, Arrival& arrival) {
  using enum Arrival::Proof;
  arrival.channel = job.request.channel;
  if (job.request.mark(index) != 0) {
    arrival.proof = kMark;
    arrival.held = false;
    return;
  }
  arrival.proof = job.request.steps.empty() ? kOrder : kNumber;
  if (job.lookup.asked) arrival.held = job.lookup.confirmed;
}

}  // namespace

void Commit(SessionTable& table, TimePoint now, StepJob& job) {
  for (const Outcome& outcome : job.outcomes.fresh()) {
    job.claims.rows[outcome.row].session->reported = {outcome.step,
                                                      outcome.fingerprint};
  }
  for (size_t i = 0; i < job.claims.rows.size(); ++i) {
    RowClaim& claim = job.claims.rows[i];
    if (claim.session == nullptr) continue;
    const RowResult& row = job.result.rows[i];
    Session& session = *claim.session;
    if (!job.refused() && !row.refused()) {
      const bool replaces = session.version == nullptr ||
                            job.request.reset(i) ||
                            job.scan.rows[i].token != nullptr;
      bool needs_mark = false;
      if (session.arrival.channel != job.request.channel) {
        needs_mark = MayStartTwice(table, job, i);
        // This counts against the former channel once the lineage changes.
        table.NoteLoss(session);
        // Step 0 is how a client uses its id again.
        table.ForgetLoss(
            session, job.request.channel,
            replaces && row.step > 0 ? std::optional(row.step) : std::nullopt);
      }
      if (row.runs()) {
        KeepStep(table, job, i);
        session.last.needs_mark = needs_mark;
      }
      if (claim.token_state) {
        // After a retry, the robot may have either reply's token.
        session.last.log_may_follow =
            claim.log_may_follow && (row.runs() || session.last.log_may_follow);
      }
      if (row.runs() && replaces) session.arrival.lineage = table.NewLineage();
      NoteArrival(job, i, session.arrival);
      session.last_used = now;
      if (session.closing) table.NoteLoss(session);
      if (job.request.closes) session.closing = true;
    }
    if (claim.new_slots)
      row.version->executable().slab().Free(*claim.new_slots);
    if (claim.token_slot != kInitialSlot)
      row.version->executable().slab().Free({claim.token_slot});
    if (claim.quota) table.quota().Return(session.owner, *claim.quota);
    session.claim = nullptr;
    if (!session.open()) table.Remove(session);
  }
  for (const VersionPtr& version : job.result.versions) version->MarkUsed(now);
}

}  // namespace reflexd
