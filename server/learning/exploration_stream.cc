#include "server/learning/exploration_stream.h"

#include <utility>

#include "core/base/status.h"
#include "server/experience/step_stream.h"

namespace reflexd {
namespace {

// A block's only key. It keeps 31 bits of the version, which tell jobs apart.
uint32_t ExplorationKey(uint64_t version, bool learner_has_it) {
  return static_cast<uint32_t>(2 * version + (learner_has_it ? 1 : 0));
}

}  // namespace

StreamBounds ExplorationStream::BoundsOf(
    const api::ModelSettings& settings) const {
  return StepStream(Recorder::kStore).BoundsOf(settings);
}

void ExplorationStream::Flush(Stepper& stepper, const Write& write) {
  ExploringFeed& feed = stepper.exploring_feed();
  ExploringFeed::Route route;
  std::unique_ptr<GatheredSteps> steps = feed.TakeForLog(route);
  if (steps == nullptr) return;
  EncodeSteps(*steps, [&](LogBlock block) {
    block.summary.keys = {ExplorationKey(route.version, route.to_learner)};
    write(block);
  });
  feed.for_log().Return(std::move(steps));
}

bool ExplorationStream::IsFilling(Stepper& stepper) {
  return stepper.exploring_feed().for_log().BytesFor(Recorder::kStore) >
         StepStream::kFillingBytes;
}

int64_t ExplorationStream::TakeDropped(Stepper& stepper) {
  return stepper.exploring_feed().for_log().TakeDropped(Recorder::kStore);
}

absl::Status ExplorationReader::ReadPast(const Visitor& visit) {
  return Read({.keys = {ExplorationKey(version_, false),
                        ExplorationKey(version_, true)}},
              visit);
}

absl::Status ExplorationReader::ReadNews(const Visitor& visit) {
  // The cursor decides what is new. The time only keeps the search short, so it
  // allows for a late flush and for a clock that is behind.
  constexpr int64_t kSlack = int64_t{60} * 1'000'000'000;
  return Read(
      {.since = read_at_ - kSlack, .keys = {ExplorationKey(version_, false)}},
      visit);
}

absl::Status ExplorationReader::Read(BlockQuery query, const Visitor& visit) {
  const int64_t now = UnixNanos();
  query.cursor = &cursor_;
  const auto decode = [&](const LogBlock& block) -> absl::Status {
    ASSIGN_OR_RETURN(
        const std::vector<LoggedRun> runs,
        DecodeSteps(block, [](absl::string_view) { return true; }));
    return visit(runs);
  };
  RETURN_IF_ERROR(
      log_.Read(model_, kExplorationStream, std::move(query), decode).status());
  read_at_ = now;
  return absl::OkStatus();
}

}  // namespace reflexd
