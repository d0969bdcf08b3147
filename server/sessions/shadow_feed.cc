#include "server/sessions/shadow_feed.h"

#include <algorithm>
#include <utility>

#include "core/ops/keyed_noise.h"

namespace reflexd {
namespace {

constexpr size_t kMaxShadowSteps = size_t{1} << 16;
constexpr size_t kMaxShadowBytes = size_t{16} << 20;
// So that asking for the report, or stopping the server, does not wait long.
constexpr double kMaxShadowSeconds = 1;

// All the memory is taken at once, so that no step waits for a vector to grow.
void MakeReady(ShadowSteps& steps) {
  steps.steps.clear();
  steps.actions.clear();
  steps.ids.clear();
  steps.seconds = 0;
  steps.skipped = 0;
  if (steps.target.version == nullptr) return;
  const Plan& plan = steps.target.version->plan();
  const size_t action_size = plan.outputs[steps.target.action_port].size;
  size_t step_bytes = action_size * sizeof(float);
  for (const PlannedPort& port : plan.inputs)
    step_bytes += port.size * (port.uint8 ? 1 : sizeof(float));
  steps.capacity = std::min(kMaxShadowSteps, kMaxShadowBytes / step_bytes + 1);
  steps.steps.reserve(steps.capacity);
  steps.inputs.Reset(plan, static_cast<int64_t>(steps.capacity));
  steps.actions.reserve(steps.capacity * action_size);
  steps.ids.reserve(steps.capacity * 32);
}

ShadowTarget ShadowTargetOf(const ModelSnapshot& snapshot) {
  if (snapshot.shadow == nullptr) return {};
  const std::vector<Port>& ports = snapshot.shadow->graph().outputs();
  const auto named = std::ranges::find(
      ports, snapshot.guard_settings.action_output, &Port::name);
  return {
      snapshot.shadow, snapshot.shadow_serial,
      named == ports.end() ? 0 : static_cast<size_t>(named - ports.begin())};
}

}  // namespace

void ShadowFeed::Configure(const ModelSnapshot& snapshot) {
  ShadowSteps fresh{ShadowTargetOf(snapshot)};
  MakeReady(fresh);
  const MutexLock lock(mutex_);
  if (fresh.target == waiting_.target) return;
  on_ = fresh.target.version != nullptr;
  std::swap(fresh, waiting_);
}

bool ShadowFeed::HasRoom() const {
  return waiting_.steps.size() < waiting_.capacity &&
         waiting_.seconds < kMaxShadowSeconds;
}

void ShadowFeed::Observe(const StepJob& job) {
  // The noise of an exploring step would pass for a difference.
  if (!on_.load(std::memory_order_relaxed) || job.request.explore) return;
  const MutexLock lock(mutex_);
  const Version* shadow = waiting_.target.version.get();
  if (shadow == nullptr || !shadow->HasSamePorts(*job.result.versions.front()))
    return;
  const Plan& plan = shadow->plan();
  const size_t action_port = waiting_.target.action_port;
  const absl::Span<const InputValues> inputs =
      job.claims.clamped_inputs.Or(job.claims.inputs.ports);
  double seconds = shadow->EstimateSeconds(1);
  for (size_t i = 0; i < job.size(); ++i) {
    const RowResult& row = job.result.rows[i];
    if (!row.runs() || row.version == shadow) continue;
    if (!HasRoom()) {
      ++waiting_.skipped;
      continue;
    }
    const RowClaim& claim = job.claims.rows[i];
    const absl::string_view id = job.request.sessions[i];
    bool fits = true;
    for (size_t port = 0; port < inputs.size(); ++port) {
      const size_t size = plan.inputs[port].size;
      fits &= waiting_.inputs.Write(port, waiting_.steps.size() * size,
                                    inputs[port].row(i, size));
    }
    waiting_.steps.push_back(
        {.session = claim.session->key_hash,
         .number = row.step,
         .key =
             plan.draws ? ops::StepKey(job.request.noise_key, id, row.step) : 0,
         .earlier_mark = job.request.mark(i),
         .mark = row.mark,
         .id_start = static_cast<uint32_t>(waiting_.ids.size()),
         .id_size = static_cast<uint16_t>(id.size()),
         .started = row.started,
         .follows_action = claim.follows_action,
         .fits = fits});
    waiting_.ids.append(id.data(), id.size());
    const int64_t action_size = plan.outputs[action_port].size;
    const float* action = &job.result.outputs[action_port][i * action_size];
    waiting_.actions.insert(waiting_.actions.end(), action,
                            action + action_size);
    waiting_.seconds +=
        std::exchange(seconds, shadow->placement().seconds_per_row);
  }
}

void ShadowFeed::Take(ShadowSteps& steps) {
  steps.target = target();
  MakeReady(steps);
  const MutexLock lock(mutex_);
  if (steps.target == waiting_.target) std::swap(steps, waiting_);
}

ShadowTarget ShadowFeed::target() const {
  const MutexLock lock(mutex_);
  return waiting_.target;
}

}  // namespace reflexd
