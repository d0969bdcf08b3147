#include "server/rollouts/shadow_runner.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/base/entropy.h"
#include "core/base/give_way.h"
#include "core/base/status.h"

namespace reflexd {
namespace {

// On a GPU, a robot's step may have to wait for one batch.
constexpr double kShadowBatchSeconds = 200e-6;
constexpr size_t kMaxShadowBatchRows = 256;
constexpr int64_t kMaxShadowStateBytes = int64_t{256} << 20;
constexpr int64_t kBytesOfAFollower = 160;

}  // namespace

ShadowRunner::ShadowRunner(ShadowTarget target)
    : target_(std::move(target)),
      plan_(target_.version->plan()),
      action_size_(plan_.outputs[target_.action_port].size),
      max_followers_(
          kMaxShadowStateBytes /
          (kBytesOfAFollower +
           2 * sizeof(float) * (plan_.state_size() + action_size_))) {
  tally_.set_runner(FreshBits());
  tally_.set_serial(target_.serial);
  tally_.set_action_port(target_.action_port);
  for (auto* sums : {tally_.mutable_absolute(), tally_.mutable_squared(),
                     tally_.mutable_largest()})
    sums->Resize(static_cast<int>(action_size_), 0);
}

ShadowRunner::~ShadowRunner() { ForgetIdleSince(kNever); }

void ShadowRunner::ForgetIdleSince(TimePoint time) {
  absl::erase_if(followers_, [&](const auto& entry) {
    const Follower& follower = entry.second;
    if (follower.last_used >= time) return false;
    target_.version->executable().slab().Free(
        {follower.before.slot, follower.after.slot});
    return true;
  });
}

ShadowRunner::Follower* ShadowRunner::FollowerOf(
    const ShadowSteps::Step& step) {
  if (const auto found = followers_.find(step.session);
      found != followers_.end())
    return &found->second;
  SlotPair slots;
  if (followers_.size() >= max_followers_ ||
      !target_.version->executable()
           .slab()
           .Allocate(absl::MakeSpan(slots))
           .ok())
    return nullptr;
  Follower& follower = followers_[step.session];
  follower.before.slot = slots[0];
  follower.after.slot = slots[1];
  return &follower;
}

bool ShadowRunner::Rewind(const ShadowSteps::Step& step, Follower& follower) {
  const bool follows_last = step.earlier_mark == 0
                                ? step.number == follower.number + 1
                                : step.earlier_mark == follower.after.mark;
  if (follows_last) {
    std::swap(follower.before, follower.after);
  } else if (step.earlier_mark == 0 ||
             step.earlier_mark != follower.before.mark) {
    follower.lost = true;
    follower.before.action.clear();
  }
  follower.number = step.number;
  follower.after.mark = step.mark;
  if (step.started) {
    follower.before.mark = 0;  // That state is of another episode.
    follower.lost = false;
  }
  return !follower.lost;
}

void ShadowRunner::Run(const ShadowSteps& steps, const Guards* guards,
                       TimePoint now) {
  const Version& version = *target_.version;
  const double seconds_per_row = version.placement().seconds_per_row;
  uint64_t skipped = steps.skipped;
  for (size_t i = 0; i < steps.steps.size(); ++i) {
    const ShadowSteps::Step& step = steps.steps[i];
    Follower* follower = FollowerOf(step);
    if (follower == nullptr) {
      ++skipped;
      continue;
    }
    if (follower->batch == batch_ || rows_.size() == kMaxShadowBatchRows ||
        static_cast<double>(rows_.size()) * seconds_per_row >
            kShadowBatchSeconds)
      RunBatch(steps, guards);
    follower->last_used = now;
    if (!Rewind(step, *follower) && version.recurrent()) {
      ++skipped;
      continue;
    }
    follower->batch = batch_;
    rows_.push_back({&step, &steps.actions[i * action_size_], follower});
  }
  if (!rows_.empty()) RunBatch(steps, guards);
  tally_.set_skipped_steps(tally_.skipped_steps() + skipped);
}

void ShadowRunner::RunBatch(const ShadowSteps& steps, const Guards* guards) {
  const bool ran = Compute(steps).ok();
  for (size_t i = 0; i < rows_.size(); ++i) {
    if (!ran || finite_[i] == 0) {
      rows_[i].follower->lost = true;
      rows_[i].follower->after.action.clear();
      tally_.set_failed_steps(tally_.failed_steps() + 1);
      continue;
    }
    float* action = outputs_.ports()[target_.action_port] + i * action_size_;
    if (guards != nullptr && guards->bounds_action() &&
        guards->action_port() == target_.action_port)
      Guard(i, *guards, action);
    Compare(steps, rows_[i], action);
  }
  rows_.clear();
  ++batch_;
  GiveWay();
}

absl::Status ShadowRunner::Compute(const ShadowSteps& steps) {
  Version& version = *target_.version;
  const int64_t rows = std::ssize(rows_);
  gathered_.Reset(plan_, rows);
  for (size_t i = 0; i < rows_.size(); ++i) {
    if (!rows_[i].step->fits) return Invalid("an input is no uint8");
    const size_t step = rows_[i].step - steps.steps.data();
    for (size_t port = 0; port < plan_.inputs.size(); ++port) {
      const size_t size = plan_.inputs[port].size;
      gathered_.Write(port, i * size,
                      steps.inputs.ports()[port].row(step, size));
    }
  }
  inputs_.ports.assign(gathered_.ports().begin(), gathered_.ports().end());
  outputs_.Reset(plan_.outputs, rows);
  finite_.resize(rows);
  // The shadow may take fewer ids than the version that accepted these.
  inputs_.integers.set();
  RETURN_IF_ERROR(inputs_.CheckValues(version, 0, rows));

  std::vector<Slot> from;
  std::vector<Slot> to;
  std::vector<uint64_t> keys;
  for (const Row& row : rows_) {
    from.push_back(row.step->started ? kInitialSlot
                                     : row.follower->before.slot);
    to.push_back(row.follower->after.slot);
    keys.push_back(row.step->key);
  }
  const RevisionPtr revision = version.revision();
  ASSIGN_OR_RETURN(const LanePool::Lease lane,
                   version.evaluation_lanes().Acquire());
  return lane->Run({.rows = rows,
                    .inputs = inputs_.ports.data(),
                    .outputs = outputs_.ports(),
                    .from = from.data(),
                    .to = to.data(),
                    .normalizers = &revision->normalizers,
                    .finite = finite_.data(),
                    .step_keys = keys.data()});
}

void ShadowRunner::Guard(size_t index, const Guards& guards, float* action) {
  const Row& row = rows_[index];
  absl::Span<const float> last_action;
  if (!row.step->follows_action) {
    guards.ReadPose(inputs_.ports, static_cast<int64_t>(index), pose_);
    last_action = pose_;
  } else if (guards.bounds_change()) {
    last_action = row.follower->before.action;
  }
  if (guards.ClampAction(last_action, action).broken != 0)
    tally_.set_guard_violations(tally_.guard_violations() + 1);
  const float* live = row.action;
  if (guards.bounds_change())
    row.follower->after.action.assign(live, live + action_size_);
}

void ShadowRunner::Compare(const ShadowSteps& steps, const Row& row,
                           const float* action) {
  const float* live = row.action;
  double* absolute = tally_.mutable_absolute()->mutable_data();
  double* squared = tally_.mutable_squared()->mutable_data();
  double* largest = tally_.mutable_largest()->mutable_data();
  for (int64_t i = 0; i < action_size_; ++i) {
    const double difference = std::abs(double{action[i]} - live[i]);
    absolute[i] += difference;
    squared[i] += difference * difference;
    largest[i] = std::max(largest[i], difference);
    if (difference <= largest_) continue;
    largest_ = difference;
    tally_.set_largest_session(
        steps.ids.substr(row.step->id_start, row.step->id_size));
    tally_.set_largest_step(row.step->number);
  }
  tally_.set_steps(tally_.steps() + 1);
}

}  // namespace reflexd
