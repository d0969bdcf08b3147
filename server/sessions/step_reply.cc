#include "server/sessions/step_reply.h"

#include <algorithm>
#include <limits>

#include "core/base/status.h"
#include "server/sessions/mark.h"
#include "server/sessions/token_schedule.h"

namespace reflexd {
namespace {

uint32_t MarkAfter(const StepJob& job, size_t index) {
  const RowResult& row = job.result.rows[index];
  const RowClaim& claim = job.claims.rows[index];
  return MarkOf({*row.version, job.scan.rows[index].fingerprint,
                 claim.episode_steps, row.started, claim.earlier_mark,
                 claim.statistics});
}

// The revision that a token must carry, so that any server can replay the steps
// that follow it. Null if none is needed.
RevisionPtr RevisionToCarry(const StepJob& job, size_t index) {
  const Version& version = *job.result.rows[index].version;
  const uint32_t statistics = job.claims.rows[index].statistics;
  if (!job.request.logs_steps || !version.recurrent() ||
      statistics == version.uploaded_statistics_id())
    return nullptr;
  RevisionPtr revision = version.revision();
  // If it has changed since, the next step gets a token anyway.
  return revision->statistics_id == statistics ? revision : nullptr;
}

absl::Status WriteToken(StepJob& job, size_t index, std::vector<float>& state) {
  const RowResult& row = job.result.rows[index];
  const RowClaim& claim = job.claims.rows[index];
  const Version& version = *row.version;
  const Slab& slab = version.executable().slab();
  state.resize(slab.row_size());
  if (!state.empty())
    RETURN_IF_ERROR(slab.Read(job.next_slot(index), absl::MakeSpan(state)));
  const RevisionPtr carried = RevisionToCarry(job, index);
  EncodeStateToken(job.request.sessions[index], row.step, claim.episode_steps,
                   {version.digest(), version.number(),
                    version.uploaded_statistics_id(), claim.statistics},
                   state,
                   carried ? absl::MakeConstSpan(carried->normalizers.values)
                           : absl::Span<const float>(),
                   job.result.states[index]);
  return absl::OkStatus();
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

void CompleteReply(StepJob& job, std::vector<float>& scratch) {
  const bool tokens = job.request.return_states;
  job.result.states.resize(tokens ? job.size() : 0);
  for (size_t i = 0; i < job.size(); ++i) {
    RowResult& row = job.result.rows[i];
    if (row.runs()) row.mark = MarkAfter(job, i);
    if (tokens) job.result.states[i].clear();
    if (!row.refused() && WantsToken(job, i, job.claims.rows[i].statistics)) {
      if (absl::Status status = WriteToken(job, i, scratch); !status.ok())
        job.RefuseRow(i, status);
    }
    if (!row.runs()) WriteOutputsWithoutRun(job, i);
  }
}

}  // namespace reflexd
