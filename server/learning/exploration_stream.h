#pragma once

// The stream of the experience log that has the steps of exploring sessions. It
// brings other replicas' steps to a learner, and refills a replay buffer after
// a restart.

#include <cstdint>
#include <string>
#include <vector>

#include "server/experience/experience_log.h"
#include "server/experience/step_blocks.h"

namespace reflexd {

inline constexpr char kExplorationStream[] = "exploration";

class ExplorationStream final : public LogProducer {
 public:
  std::string stream() const override { return kExplorationStream; }
  StreamBounds BoundsOf(const api::ModelSettings& settings) const override;
  void Flush(Stepper& stepper, const Write& write) override;
  bool IsFilling(Stepper& stepper) override;
  int64_t TakeDropped(Stepper& stepper) override;
};

// Reads one job's blocks of that stream. Not thread-safe, and slow.
class ExplorationReader {
 public:
  using Visitor = std::function<absl::Status(absl::Span<const LoggedRun>)>;

  // `log` must outlive it.
  ExplorationReader(const ExperienceLog& log, const api::Job& job)
      : log_(log), model_(job.model()), version_(job.exploring_version()) {}

  // All that the log has. Call it at most once, and first.
  absl::Status ReadPast(const Visitor& visit);
  // What replicas without the learner have written since the last call.
  absl::Status ReadNews(const Visitor& visit);
  // Has the last serial of each replica that has been read.
  const BlockCursor& cursor() const { return cursor_; }

 private:
  absl::Status Read(BlockQuery query, const Visitor& visit);

  const ExperienceLog& log_;
  const std::string model_;
  const uint64_t version_;
  BlockCursor cursor_;
  int64_t read_at_ = UnixNanos();
};

}  // namespace reflexd
