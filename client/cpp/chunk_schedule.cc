#include "client/cpp/chunk_schedule.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "absl/strings/str_format.h"

namespace reflexd::client {
namespace {

constexpr size_t kRememberedDelays = 16;
// The next chunk is asked for this many delays before the plan ends. That
// covers a reply that is lost, and a second one that is slower than any before.
constexpr double kDelaysOfLead = 3;
constexpr int64_t kSpareTicks = 2;
// A loop may make up for lost time, or follow a camera whose clock is a little
// fast.
constexpr double kSpareSteps = 3;
constexpr double kMostStepsATick = 1.25;
constexpr double kRateTolerance = 0.01;

bool IsOnlyADelay(const absl::Status& error) {
  return absl::IsDeadlineExceeded(error) || absl::IsResourceExhausted(error) ||
         absl::IsUnavailable(error) || absl::IsCancelled(error) ||
         absl::IsInternal(error) || absl::IsUnknown(error);
}

float WithinReach(float value, float last, double change) {
  const auto moved = static_cast<float>(
      std::clamp<double>(value, last - change, last + change));
  const bool rounded_beyond = std::abs(double{moved} - last) > change;
  return rounded_beyond ? std::nextafter(moved, last) : moved;
}

}  // namespace

ChunkSchedule::ChunkSchedule(std::optional<double> rate, bool blends,
                             int64_t history)
    : rate_(rate), blends_(blends), history_(std::max<int64_t>(history, 1)) {}

double ChunkSchedule::patience() const {
  return rate_ && started() ? static_cast<double>(plan_.ticks()) / *rate_
                            : std::numeric_limits<double>::infinity();
}

double ChunkSchedule::delay() const {
  return started() ? std::ranges::max(delays_) : 0;
}

int64_t ChunkSchedule::actions_left() const {
  return std::max<int64_t>(end_ - tick_ - 1, 0);
}

absl::StatusOr<int64_t> ChunkSchedule::Advance(double now) {
  if (!started()) {
    began_ = now;
    steps_ = 1;
    unbroken_ticks_ = history_;
    return history_;
  }
  int64_t tick = given_tick_ + 1;
  if (rate_) {
    const double ticks = (now - began_) * *rate_;
    if (static_cast<double>(steps_) >= kSpareSteps + kMostStepsATick * ticks) {
      return absl::FailedPreconditionError(absl::StrFormat(
          "the steps come faster than the rate of %g a second; step once a "
          "tick, or give a simulator no rate",
          *rate_));
    }
    tick = origin_.tick + std::llround((now - origin_.time) * *rate_);
  }
  const int64_t passed = std::max<int64_t>(tick - tick_, 0);
  tick_ += passed;
  ++steps_;
  unbroken_ticks_ = passed > 1 ? 1 : unbroken_ticks_ + passed;
  return std::min(passed, history_);
}

bool ChunkSchedule::WantsChunk() const {
  if (!rate_ || !started()) return tick_ >= end_;
  const auto delays =
      static_cast<int64_t>(std::ceil(kDelaysOfLead * delay() * *rate_));
  int64_t lead = std::max(delays + kSpareTicks, plan_.ticks() / 4);
  // A history without a gap is worth some of the margin.
  if (unbroken_ticks_ < history_) lead /= 2;
  return !asked_ && actions_left() <= lead;
}

void ChunkSchedule::Accept(Chunk chunk, double arrived) {
  const double period = chunk.terms.control_period();
  if (rate_ && period > 0 && std::abs(*rate_ * period - 1) > kRateTolerance) {
    return Fail(absl::InvalidArgumentError(absl::StrFormat(
        "version %d plans %g actions a second, not %g; run the loop at that "
        "rate",
        chunk.version, 1 / period, *rate_)));
  }
  const Moment asked = std::exchange(asked_, std::nullopt).value_or(Moment());
  // A version that was rolled back must not linger in the blend.
  if (blends_ && !chunk.terms.whole_numbers() &&
      chunk.version == plan_.version && chunk.action_size == plan_.action_size)
    FadeIn(chunk, asked.tick);
  origin_ = {started() ? asked.time : arrived, asked.tick};
  plan_ = std::move(chunk);
  end_ = origin_.tick + plan_.ticks();
  failure_ = absl::OkStatus();
  if (delays_.size() == kRememberedDelays) delays_.pop_front();
  delays_.push_back(arrived - asked.time);
}

void ChunkSchedule::FadeIn(Chunk& chunk, int64_t first_tick) const {
  const int64_t end = std::min(end_, first_tick + chunk.ticks());
  const int64_t size = chunk.action_size;
  for (int64_t tick = tick_ + 1; tick < end; ++tick) {
    const double weight =
        static_cast<double>(tick - tick_) / static_cast<double>(end - tick_);
    for (int64_t i = 0; i < size; ++i) {
      const double old = plan_.actions[(tick - origin_.tick) * size + i];
      float& value = chunk.actions[(tick - first_tick) * size + i];
      value = static_cast<float>(old + (value - old) * weight);
    }
  }
}

void ChunkSchedule::Fail(absl::Status error) {
  asked_.reset();
  if (!IsOnlyADelay(error)) end_ = 0;
  failure_ = std::move(error);
}

absl::StatusOr<absl::Span<const float>> ChunkSchedule::Action() {
  if (tick_ >= end_) {
    if (!failure_.ok()) return failure_;
    return absl::DeadlineExceededError(absl::StrFormat(
        "no action is left for tick %d: a chunk lasts %.3g s, which must cover "
        "two replies and any pause of the loop, and replies have taken up to "
        "%.3g s",
        tick_, patience(), delay()));
  }
  if (given_tick_ != tick_) {
    const int64_t size = plan_.action_size;
    const absl::Status status =
        Give(absl::MakeConstSpan(plan_.actions)
                 .subspan((tick_ - origin_.tick) * size, size));
    if (!status.ok()) return status;
  }
  return absl::MakeConstSpan(given_);
}

absl::Status ChunkSchedule::Give(absl::Span<const float> planned) {
  const reflex::v1::ChunkTerms& terms = plan_.terms;
  const bool follows = !terms.max_action_change().empty() && !given_.empty();
  if (follows &&
      (given_ports_ != terms.ports_id() || given_.size() != planned.size())) {
    return absl::FailedPreconditionError(
        "max-action-change needs the robot's last action, but that was for "
        "other ports; reset the session");
  }
  std::vector<float> action(planned.begin(), planned.end());
  clamped_ = false;
  for (int i = 0; i < std::ssize(action); ++i) {
    float& value = action[i];
    if (follows)
      value = WithinReach(value, given_[i], terms.max_action_change(i));
    if (!terms.action_min().empty())
      value = std::clamp(value, terms.action_min(i), terms.action_max(i));
    if (value == planned[i]) continue;
    clamped_ = true;
    if (!terms.guards_refuse()) continue;
    end_ = 0;
    failure_ = absl::OutOfRangeError(absl::StrFormat(
        "value %d of the action would be %g, but after the last action the "
        "guards allow only %g; reset the session, or change max-action-change "
        "or on-violation",
        i, planned[i], value));
    return failure_;
  }
  given_ = std::move(action);
  given_tick_ = tick_;
  given_ports_ = terms.ports_id();
  return absl::OkStatus();
}

}  // namespace reflexd::client
