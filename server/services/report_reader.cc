#include "server/services/report_reader.h"

#include "core/base/status.h"

namespace reflexd {

absl::Span<const Report> ReportReader::Read(
    const Repeated<api::Report>& messages) {
  const size_t count = messages.size();
  error_ = count <= Report::kMaxInAMessage
               ? absl::OkStatus()
               : Invalid("there are %d, and the limit is %d", count,
                         Report::kMaxInAMessage);
  if (error_.ok() && reports_.size() < count) {
    reports_.resize(count);
    decoded_.resize(count);
  }
  for (int i = 0; i < messages.size() && error_.ok(); ++i)
    error_ = View(messages[i], decoded_[i], reports_[i]);
  if (error_.ok()) return {reports_.data(), count};
  error_ = Within("no report was counted", error_);
  return {};
}

absl::Status ReportReader::View(const api::Report& message, Decoded& decoded,
                                Report& report) {
  report.steps = message.steps();
  report.versions = message.versions();
  report.rewards = message.rewards();
  report.terminated = message.terminated();
  report.truncated = message.truncated();
  report.episodes.clear();
  for (const api::Report::Episode& episode : message.episodes()) {
    report.episodes.emplace_back(
        episode.row(),
        Episode{episode.total_reward(), episode.steps(), episode.mixed()});
  }
  report.executed.reset();
  if (message.has_executed()) {
    ASSIGN_OR_RETURN(report.executed,
                     ViewTensor(message.executed(), decoded.executed));
  }
  return decoded.final_observations.Read(message.final_observations(),
                                         report.final_observations);
}

}  // namespace reflexd
