#pragma once

#include <cstdint>
#include <string>

#include "server/learning/episode_history.h"

namespace reflexd {

// Counts a job's reported steps and episodes, and tells people how it is doing.
// Not thread-safe.
class LearningProgress {
 public:
  // Goes on from the checkpoint of `record`, which must outlive it.
  explicit LearningProgress(stored::Job& record);
  void SaveTo(stored::Learning& saved) const;

  // `first_weights` is the revision that the job's first weights have now.
  void Add(const ReportedStep& step, uint64_t first_weights);
  uint64_t steps() const { return steps_; }
  const EpisodeHistory& episodes() const { return episodes_; }

  // Updates the job's progress, history and notices. `steps_seen` are all that
  // sessions have taken in this run, with or without a report.
  void Report(uint64_t step, const learn::Figures& figures, int64_t steps_seen);

 private:
  void MeasureRate(TimePoint now);
  void NoteSilence(TimePoint now, int64_t steps_seen);

  stored::Job& record_;
  uint64_t steps_;
  uint64_t unusable_steps_;
  EpisodeHistory episodes_;

  TimePoint measured_at_ = Clock().Now();
  uint64_t measured_steps_ = steps_;
  // When it last found new reports, and the two counts at that time.
  TimePoint heard_at_ = measured_at_;
  uint64_t heard_steps_ = steps_;
  int64_t seen_when_heard_ = 0;
};

}  // namespace reflexd
