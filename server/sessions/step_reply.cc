#include "server/sessions/step_reply.h"

#include <algorithm>
#include <limits>

#include "core/plan/slab_copies.h"
#include "server/sessions/mark.h"
#include "server/sessions/step_guards.h"
#include "server/sessions/token_schedule.h"

namespace reflexd {
namespace {

// Room for states that one large job grew beyond this is not kept.
constexpr size_t kMaxKeptStateFloats = size_t{1} << 20;

uint32_t MarkAfter(const StepJob& job, size_t index) {
  const RowResult& row = job.result.rows[index];
  const RowClaim& claim = job.claims.rows[index];
  Fingerprint request = job.scan.rows[index].fingerprint;
  if (row.clamped !=
      0) {  // The same request has other results under other guards.
    for (const std::vector<float>& output : job.result.outputs) {
      const size_t size = output.size() / job.size();
      request += Fingerprint::Of(&output[index * size], size * sizeof(float));
    }
  }
  return MarkOf({*row.version, request, claim.episode_steps, row.started,
                 claim.earlier_mark, claim.statistics});
}

// The revision that a token must carry, so that any server can replay the steps
// that follow it. Null if none is needed, or if no log may follow.
RevisionPtr RevisionToCarry(StepJob& job, size_t index) {
  const Version& version = *job.result.rows[index].version;
  RowClaim& claim = job.claims.rows[index];
  claim.log_may_follow = !version.recurrent() ||
                         claim.statistics == version.uploaded_statistics_id();
  if (claim.log_may_follow || job.claims.token_interval == 1) return nullptr;
  RevisionPtr revision = version.revision();
  claim.log_may_follow = revision->statistics_id == claim.statistics;
  return claim.log_may_follow ? revision : nullptr;
}

// The batch has brought along only the states that were wanted before it ran.
// A retry did not run, and a clamped action was not known of.
void ReadFurtherStates(StepJob& job) {
  absl::InlinedVector<size_t, 16> further;
  for (size_t i = 0; i < job.size(); ++i) {
    const RowResult& row = job.result.rows[i];
    const RowClaim& claim = job.claims.rows[i];
    if (row.refused() || claim.token_state ||
        (!row.repeated && row.clamped == 0))
      continue;
    job.ReserveTokenState(i);
    if (row.version->recurrent()) further.push_back(i);
  }
  if (further.empty()) return;
  SlabReads reads;
  for (const size_t i : further) {
    reads.Add(job.result.rows[i].version->executable().slab(), job.next_slot(i),
              job.token_state(i));
  }
  if (const absl::Status status = reads.Run(); !status.ok()) {
    for (const size_t i : further) job.RefuseRow(i, status);
  }
}

void WriteToken(StepJob& job, size_t index) {
  const RowResult& row = job.result.rows[index];
  const RowClaim& claim = job.claims.rows[index];
  const bool has_token = !row.refused() && claim.token_state;
  if (!has_token && job.request.logs_steps) return;
  StepResult& result = job.result;
  if (result.states.size() == result.state_rows.size())
    result.states.emplace_back();
  std::string& token = result.states[result.state_rows.size()];
  result.state_rows.push_back(index);
  if (!has_token) return token.clear();
  const Version& version = *row.version;
  const RevisionPtr carried = RevisionToCarry(job, index);
  EncodeStateToken(
      job.request.sessions[index], row.step, claim.episode_steps,
      {version.digest(), version.number(), version.uploaded_statistics_id(),
       claim.statistics},
      absl::MakeConstSpan(job.token_state(index), version.plan().state_size()),
      ActionForToken(job, index),
      carried ? absl::MakeConstSpan(carried->normalizers.values)
              : absl::Span<const float>(),
      token);
}

// A retry gets its stored reply, and a refused row nothing like an action.
void WriteOutputsWithoutRun(StepJob& job, size_t index) {
  const Plan& plan = job.result.versions.front()->plan();
  int64_t offset = 0;
  for (size_t port = 0; port < plan.outputs.size(); ++port) {
    const int64_t size = plan.outputs[port].size;
    float* output = job.result.outputs[port].data() + index * size;
    if (job.result.rows[index].refused()) {
      std::fill_n(output, size, std::numeric_limits<float>::quiet_NaN());
    } else {
      const LastStep& last = job.claims.rows[index].session->last;
      std::copy_n(last.outputs.data() + offset, size, output);
    }
    offset += size;
  }
}

}  // namespace

void CompleteReply(StepJob& job) {
  bool all_ran = true;
  bool any_token = false;
  for (size_t i = 0; i < job.size(); ++i) {
    RowResult& row = job.result.rows[i];
    if (row.runs()) row.mark = MarkAfter(job, i);
    all_ran &= row.runs();
    any_token |= job.claims.rows[i].token_state.has_value();
  }
  const bool is_usual = all_ran && !job.result.broke_guards;
  if (job.request.return_states && !is_usual) ReadFurtherStates(job);
  for (size_t i = 0; !is_usual && i < job.size(); ++i) {
    if (!job.result.rows[i].runs()) WriteOutputsWithoutRun(job, i);
  }
  job.result.state_rows.clear();
  if (job.request.return_states && (any_token || !is_usual)) {
    for (size_t i = 0; i < job.size(); ++i) WriteToken(job, i);
  }
  if (job.claims.token_states.size() > kMaxKeptStateFloats)
    job.claims.token_states = std::vector<float>();
}

}  // namespace reflexd
