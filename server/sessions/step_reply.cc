#include "server/sessions/step_reply.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "absl/numeric/int128.h"
#include "core/plan/slab_copies.h"
#include "server/sessions/token_schedule.h"

namespace reflexd {
namespace {

// Room for states that one large job grew beyond this is not kept.
constexpr size_t kMaxKeptStateFloats = size_t{1} << 20;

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

// A retry does not run, so no batch has brought its state along.
void ReadStatesOfRetries(StepJob& job) {
  std::vector<size_t> retries;
  for (size_t i = 0; i < job.size(); ++i) {
    const RowResult& row = job.result.rows[i];
    if (!row.repeated || row.refused() ||
        !WantsToken(job, i, job.claims.rows[i].statistics)) {
      continue;
    }
    job.ReserveTokenState(i);
    if (row.version->recurrent()) retries.push_back(i);
  }
  if (retries.empty()) return;
  SlabReads reads;
  for (const size_t i : retries) {
    reads.Add(job.result.rows[i].version->executable().slab(), job.next_slot(i),
              job.token_state(i));
  }
  if (const absl::Status status = reads.Run(); !status.ok()) {
    for (const size_t i : retries) job.RefuseRow(i, status);
  }
}

void WriteToken(StepJob& job, size_t index) {
  const RowResult& row = job.result.rows[index];
  const RowClaim& claim = job.claims.rows[index];
  if (row.refused() || !claim.token_state) {
    return job.result.states[index].clear();
  }
  const Version& version = *row.version;
  EncodeStateToken(
      job.request.sessions[index], row.step, claim.episode_steps,
      {version.digest(), version.number(), version.uploaded_statistics_id(),
       claim.statistics},
      absl::MakeConstSpan(job.token_state(index), version.plan().state_size()),
      job.result.states[index]);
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

void CompleteRowsThatDidNotRun(StepJob& job) {
  const bool tokens = job.request.return_states;
  if (tokens) ReadStatesOfRetries(job);
  for (size_t i = 0; i < job.size(); ++i) {
    if (job.result.rows[i].runs()) continue;
    if (tokens) WriteToken(job, i);
    WriteOutputsWithoutRun(job, i);
  }
}

}  // namespace

void CompleteReply(StepJob& job) {
  const bool tokens = job.request.return_states;
  job.result.states.resize(tokens ? job.size() : 0);
  bool all_ran = true;
  for (size_t i = 0; i < job.size(); ++i) {
    RowResult& row = job.result.rows[i];
    if (!row.runs()) {
      all_ran = false;
      continue;
    }
    row.mark = MarkAfter(job, i);
    if (tokens) WriteToken(job, i);
  }
  if (!all_ran) CompleteRowsThatDidNotRun(job);
  if (job.claims.token_states.size() > kMaxKeptStateFloats)
    job.claims.token_states = std::vector<float>();
}

}  // namespace reflexd
