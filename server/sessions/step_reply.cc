#include "server/sessions/step_reply.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "absl/numeric/int128.h"
#include "core/base/status.h"

namespace reflexd {
namespace {

// It follows from all that the new state follows from. So the same steps give
// the same marks on any server, and any other steps give others.
uint32_t MarkAfter(const StepJob& job, size_t index) {
  const RowResult& row = job.result.rows[index];
  const RowClaim& claim = job.claims.rows[index];
  const Fingerprint& request = job.scan.rows[index].fingerprint;
  // The request and the weights are hashed already, so a multiply mixes enough.
  uint64_t mixed = 0;
  std::memcpy(&mixed, row.version->digest().data(), sizeof(mixed));
  const auto mix = [&mixed](uint64_t cause) {
    const absl::uint128 product =
        absl::uint128(mixed ^ cause) * 0x9e3779b97f4a7c15;
    mixed = absl::Uint128High64(product) ^ absl::Uint128Low64(product);
  };
  mix(claim.episode_steps * 2 + (row.started ? 1 : 0));
  mix(uint64_t{claim.earlier_mark} << 32 | claim.statistics);
  mix(request.high);
  return Fingerprint{mixed + request.low}.mark();
}

absl::Status WriteToken(StepJob& job, size_t index, std::vector<float>& state) {
  const RowResult& row = job.result.rows[index];
  const RowClaim& claim = job.claims.rows[index];
  const Version& version = *row.version;
  const Slab& slab = version.executable().slab();
  state.resize(slab.row_size());
  if (!state.empty())
    RETURN_IF_ERROR(slab.Read(job.next_slot(index), absl::MakeSpan(state)));
  EncodeStateToken(job.request.sessions[index], row.step, claim.episode_steps,
                   {version.digest(), version.number(),
                    version.uploaded_statistics_id(), claim.statistics},
                   state, job.result.states[index]);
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
    if (tokens && !row.refused()) {
      if (absl::Status status = WriteToken(job, i, scratch); !status.ok())
        job.RefuseRow(i, status);
    }
    if (tokens && row.refused()) job.result.states[i].clear();
    if (!row.runs()) WriteOutputsWithoutRun(job, i);
  }
}

}  // namespace reflexd
