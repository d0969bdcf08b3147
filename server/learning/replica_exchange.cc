#include "server/learning/replica_exchange.h"

#include <algorithm>

#include "core/formats/native.h"
#include "reflex/stored/experience.pb.h"
#include "server/learning/explorations.h"

namespace reflexd {
namespace {

// A learner is eager while another replica's simulator waits for it.
constexpr std::chrono::milliseconds kEagerReadPeriod(2);
constexpr std::chrono::milliseconds kCalmReadPeriod(100);
constexpr std::chrono::milliseconds kCalmWritePeriod(250);
// A leader that has lost its lease may have replaced or removed the weights.
constexpr std::chrono::seconds kRewritePeriod(10);

constexpr std::chrono::seconds kBusyMemory(2);
// How long a round keeps room for the others' steps.
constexpr std::chrono::milliseconds kRoundPatience(500);
// An algorithm that keeps its steps has no need of a trip to the store for each
// of its short rounds.
constexpr int64_t kLeastAllowanceWithReplay = 256;

}  // namespace

absl::Status ReplicaExchange::Read(const ExplorationReader::Visitor& visit) {
  if (Clock().Now() < read_due_) return absl::OkStatus();
  const BlockCursor before = reader_.cursor();
  int64_t reports = 0;
  absl::Status of_learner;
  // The database's own errors pass with time, or cost the job its lease.
  reader_
      .ReadNews([&](absl::Span<const LoggedRun> runs) {
        for (const LoggedRun& run : runs) reports += std::ssize(run.events);
        const absl::Status status = visit(runs);
        if (!absl::IsDataLoss(status)) of_learner.Update(status);
        return status;
      })
      .IgnoreError();

  const TimePoint now = Clock().Now();
  has_news_ |= reports > 0;
  for (const auto& [replica, serial] : reader_.cursor()) {
    const auto known = before.find(replica);
    if (reports > 0 && 2 * reports >= others_allowance_ &&
        (known == before.end() || known->second != serial))
      busy_until_[replica] = now + kBusyMemory;
  }
  read_due_ = now + (BusyOthers(now) > 0 ? kEagerReadPeriod : kCalmReadPeriod);
  return of_learner;
}

void ReplicaExchange::NoteOwnSteps(int64_t steps, bool spent) {
  own_steps_ += steps;
  if (spent && steps > 0) own_busy_until_ = Clock().Now() + kBusyMemory;
}

int64_t ReplicaExchange::BusyOthers(TimePoint now) const {
  return std::ranges::count_if(
      busy_until_, [now](const auto& entry) { return entry.second > now; });
}

int64_t ReplicaExchange::Share(const learn::Algorithm& algorithm,
                               int64_t wanted) {
  const TimePoint now = Clock().Now();
  if (std::exchange(revision_, algorithm.revision()) != algorithm.revision()) {
    round_steps_ = wanted;
    own_steps_ = 0;
    round_began_ = now;
    has_news_ = true;
  }
  const int64_t others = BusyOthers(now);
  const auto part = [this](int64_t replicas) {
    return (round_steps_ + replicas - 1) / replicas;
  };
  int64_t allowance = std::min(
      wanted, part(std::max<int64_t>(others, 1) + (own_busy_until_ > now)));
  if (allowance > 0 && algorithm.remembers() > 0)
    allowance = std::max(allowance, kLeastAllowanceWithReplay);
  has_news_ |= (allowance > 0 && others_allowance_ == 0) ||
               now - written_at_ >= kRewritePeriod;

  // Unless a simulator waits, writing takes at most a tenth of the time.
  const bool is_awaited = others > 0 && allowance > 0;
  if (has_news_ && (is_awaited || now - written_at_ >=
                                      std::max<Duration>(kCalmWritePeriod,
                                                         10 * writing_took_)))
    Write(algorithm, allowance);

  if (others == 0 || now > round_began_ + kRoundPatience) return wanted;
  return std::clamp<int64_t>(part(others + 1) - own_steps_, 0, wanted);
}

void ReplicaExchange::Write(const learn::Algorithm& algorithm,
                            int64_t allowance) {
  const TimePoint start = Clock().Now();
  stored::SharedWeights shared;
  shared.set_job(job_);
  shared.set_revision(algorithm.revision());
  shared.set_allowance(allowance);
  shared.set_native(WriteNative(algorithm.policy()));
  has_news_ = !store_
                   .PutObject({kSharedWeightsKind, model_},
                              shared.SerializeAsString(), {}, std::nullopt)
                   .ok();
  others_allowance_ = allowance;
  written_at_ = Clock().Now();
  writing_took_ = written_at_ - start;
}

}  // namespace reflexd
