#include "server/learning/learning_progress.h"

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "server/training/job_record.h"

namespace reflexd {
namespace {

constexpr char kNoReports[] = "It is getting no reports";
constexpr std::chrono::seconds kFirstSilence(3);
constexpr std::chrono::seconds kLaterSilence(30);
constexpr std::chrono::milliseconds kRatePeriod(500);
// Before this many steps, a share of masked ones says little.
constexpr uint64_t kEnoughToJudge = 1000;

// Replaces the notice about silence. An empty `notice` only removes it.
void SetSilenceNotice(api::Job& job, const std::string& notice) {
  auto& notices = *job.mutable_notices();
  const auto old = std::ranges::find_if(notices, [](const std::string& text) {
    return absl::StartsWith(text, kNoReports);
  });
  if (old != notices.end()) {
    if (*old == notice) return;
    notices.erase(old);
  }
  if (!notice.empty()) AddNotice(job, notice);
}

}  // namespace

LearningProgress::LearningProgress(stored::Job& record)
    : record_(record),
      steps_(record.job().checkpoint_step()),
      unusable_steps_(record.learning().unusable_steps()),
      episodes_(EpisodeHistory::From(record.learning())) {
  const uint64_t total = record.job().settings().max_steps();
  record.mutable_job()->set_total_steps(total);
  if (record.history_stride() == 0)
    record.set_history_stride(std::max<uint64_t>(total / kHistoryPoints, 1));
}

void LearningProgress::SaveTo(stored::Learning& saved) const {
  saved.set_unusable_steps(unusable_steps_);
  episodes_.SaveTo(saved);
}

void LearningProgress::Add(const ReportedStep& step, uint64_t first_weights) {
  ++steps_;
  if (step.transition == nullptr) ++unusable_steps_;
  if (!step.episode) return;
  // In the history, revision 0 stands for the first weights in any run.
  ExploredEpisode episode = *step.episode;
  if (episode.first_revision == first_weights) episode.first_revision = 0;
  if (episode.last_revision == first_weights) episode.last_revision = 0;
  episodes_.Add(episode);
}

void LearningProgress::Report(uint64_t step, const learn::Figures& figures,
                              int64_t steps_seen) {
  api::Progress& progress = *record_.mutable_job()->mutable_progress();
  progress.set_step(step);
  progress.set_updates(figures.updates);
  progress.set_masked_steps(unusable_steps_ + figures.masked);
  progress.set_loss(figures.policy_loss);
  progress.set_critic_loss(figures.critic_loss);
  progress.set_gradient_norm(figures.gradient_norm);
  progress.set_learning_rate(figures.learning_rate);
  progress.set_entropy(figures.entropy);
  episodes_.Describe(progress);
  const TimePoint now = Clock().Now();
  MeasureRate(now);
  if (step > 0) AddToHistory(record_, progress);
  NoteSilence(now, steps_seen);
  if (step >= kEnoughToJudge && progress.masked_steps() > step / 2) {
    AddNotice(
        *record_.mutable_job(),
        "It could not learn from most of the steps so far. If a simulator "
        "outruns it, open the sessions with `simulated`.");
  }
}

void LearningProgress::MeasureRate(TimePoint now) {
  api::Progress& progress = *record_.mutable_job()->mutable_progress();
  const Duration time = now - measured_at_;
  const bool is_first = progress.rows_per_second() == 0;
  if (time <= Duration::zero() || (time < kRatePeriod && !is_first)) return;
  progress.set_rows_per_second(static_cast<double>(steps_ - measured_steps_) /
                               Seconds(time));
  measured_at_ = now;
  measured_steps_ = steps_;
}

void LearningProgress::NoteSilence(TimePoint now, int64_t steps_seen) {
  api::Job& job = *record_.mutable_job();
  if (std::exchange(heard_steps_, steps_) != steps_) {
    heard_at_ = now;
    seen_when_heard_ = steps_seen;
    return SetSilenceNotice(job, "");
  }
  if (steps_ == job.total_steps() ||
      now - heard_at_ < (steps_ == 0 ? kFirstSilence : kLaterSilence))
    return;
  SetSilenceNotice(
      job, absl::StrFormat(
               "%s: %s.", kNoReports,
               steps_seen > seen_when_heard_
                   ? "sessions explore, but report no rewards; call `report` "
                     "after each step"
                   : "no session explores the model; open one with `explore`, "
                     "and with no version of its own"));
}

}  // namespace reflexd
