#include "server/rollouts/outcome_stream.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "core/base/give_way.h"
#include "core/base/status.h"

namespace reflexd {
namespace {

constexpr char kOutcomeStream[] = "outcomes";
constexpr uint32_t kOutcomeFormat = 1;
constexpr size_t kEpisodesInABlock = 4096;

void WriteTally(uint64_t version, const StepTally& tally,
                stored::OutcomeBlock::Tally& record) {
  record.set_version(version);
  record.set_steps(tally.steps);
  record.set_violations(tally.violations);
  record.set_reports(tally.reports);
  record.set_ended_steps(tally.ended_steps);
  for (uint32_t bucket = 0; bucket < LatencyCounts::kBuckets; ++bucket) {
    if (const uint64_t steps = tally.latency.steps[bucket]; steps > 0)
      (*record.mutable_latency())[bucket] = steps;
  }
}

void AddTally(const stored::OutcomeBlock::Tally& record, StepTally& tally) {
  tally.steps += record.steps();
  tally.violations += record.violations();
  tally.reports += record.reports();
  tally.ended_steps += record.ended_steps();
  for (const auto& [bucket, steps] : record.latency()) {
    if (bucket < LatencyCounts::kBuckets) tally.latency.steps[bucket] += steps;
  }
}

void WriteEpisode(const EndedEpisode& episode,
                  stored::OutcomeBlock::Episode& record) {
  record.set_version(episode.version);
  record.set_robot(episode.robot);
  record.set_report(episode.report);
  record.set_total_reward(episode.total_reward);
  record.set_steps(episode.steps);
  record.set_terminated(episode.terminated);
  record.set_may_be_copy(episode.may_be_copy);
}

// A block with violations has its canary's serial as a key, so that watching a
// canary for them reads little else.
LogBlock BlockOf(const stored::OutcomeBlock& record) {
  const int64_t now = UnixNanos();
  LogBlock block{
      {kOutcomeFormat, now, now,
       static_cast<uint32_t>(record.episodes_size() + record.tallies_size())},
      record.SerializeAsString()};
  if (std::ranges::any_of(record.tallies(), [](const auto& tally) {
        return tally.violations() > 0;
      }))
    block.summary.keys = {static_cast<uint32_t>(record.canary_serial())};
  return block;
}

// Sums up blocks in any order.
class HistoryBuilder {
 public:
  explicit HistoryBuilder(const OutcomeQuery& query) : query_(query) {}

  void Add(const stored::OutcomeBlock& block) {
    const auto counts = [&](uint64_t version) {
      return version != query_.canary_version ||
             block.canary_serial() == query_.canary_serial;
    };
    for (const auto& tally : block.tallies()) {
      if (counts(tally.version()))
        AddTally(tally, history_.versions[tally.version()].tally);
    }
    for (const auto& episode : block.episodes()) {
      if (query_.only_violations || !counts(episode.version())) continue;
      if (episode.may_be_copy()) {
        doubtful_.try_emplace(episode.report(), episode, block.canary_serial());
      } else {
        certain_.push_back(episode.report());
        Count(episode, block.canary_serial());
      }
    }
  }

  // A robot in a deterministic simulator can repeat an episode exactly, so
  // equal reports are only merged where one of them may be a copy.
  OutcomeHistory Finish() && {
    for (const uint64_t report : certain_) doubtful_.erase(report);
    for (const auto& [report, found] : doubtful_)
      Count(found.first, found.second);
    return std::move(history_);
  }

 private:
  void Count(const stored::OutcomeBlock::Episode& episode, uint64_t serial) {
    VersionHistory& version = history_.versions[episode.version()];
    version.returns[episode.robot()].Add(episode.total_reward());
    version.returns_by_serial[serial][episode.robot()].Add(
        episode.total_reward());
    version.lengths.Add(static_cast<double>(episode.steps()));
    if (episode.terminated()) ++version.terminations;
  }

  const OutcomeQuery& query_;
  OutcomeHistory history_;
  std::vector<uint64_t> certain_;
  // By their report, each with its canary's serial.
  std::map<uint64_t, std::pair<stored::OutcomeBlock::Episode, uint64_t>>
      doubtful_;
};

}  // namespace

std::string OutcomeStream::stream() const { return kOutcomeStream; }

StreamBounds OutcomeStream::BoundsOf(
    const api::ModelSettings& /*settings*/) const {
  return {.max_bytes = int64_t{32} << 20, .max_age = std::chrono::days(30)};
}

bool OutcomeStream::IsFilling(Stepper& stepper) {
  return stepper.outcome_tally().IsFilling();
}

int64_t OutcomeStream::TakeDropped(Stepper& stepper) {
  return stepper.outcome_tally().TakeDropped();
}

void OutcomeStream::Flush(Stepper& stepper, const Write& write) {
  for (const OutcomePeriod& period : stepper.outcome_tally().Take()) {
    stored::OutcomeBlock record;
    record.set_canary_serial(period.canary_serial);
    for (const EndedEpisode& episode : period.episodes) {
      if (record.episodes_size() == kEpisodesInABlock) {
        write(BlockOf(record));
        record.clear_episodes();
      }
      WriteEpisode(episode, *record.add_episodes());
    }
    for (const auto& [version, tally] : period.versions)
      WriteTally(version, tally, *record.add_tallies());
    write(BlockOf(record));
  }
}

absl::StatusOr<OutcomeHistory> ReadOutcomes(const ExperienceLog& log,
                                            const std::string& model,
                                            const OutcomeQuery& query) {
  BlockQuery blocks{.since = query.since};
  if (query.only_violations)
    blocks.keys = {static_cast<uint32_t>(query.canary_serial)};
  HistoryBuilder builder(query);
  stored::OutcomeBlock record;
  const auto visit = [&](const LogBlock& block) {
    RETURN_IF_ERROR(
        CheckRecordFormat(block.summary, kOutcomeFormat, "outcomes"));
    RETURN_IF_ERROR(ParseRecord(block.bytes, record));
    builder.Add(record);
    GiveWay();
    return absl::OkStatus();
  };
  ASSIGN_OR_RETURN(const int64_t damaged,
                   log.Read(model, kOutcomeStream, std::move(blocks), visit));
  OutcomeHistory history = std::move(builder).Finish();
  history.has_gaps = damaged > 0 || log.Dropped(model, kOutcomeStream) > 0;
  return history;
}

}  // namespace reflexd
