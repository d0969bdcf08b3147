#include "client/cli/rollout_view.h"

#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "core/base/text.h"

namespace reflexd::cli {
namespace {

namespace api = ::reflex::v1;

std::string FigureText(bool known, double value) {
  return known ? absl::StrFormat("%.5g", value) : "-";
}

std::string LatencyText(bool known, double seconds) {
  return known ? TimeText(std::chrono::duration<double>(seconds)) : "-";
}

std::vector<std::string> DifferenceRow(
    const std::string& name, const api::ShadowReport::Difference& difference) {
  return {name, FigureText(true, difference.mean_absolute()),
          FigureText(true, difference.root_mean_square()),
          FigureText(true, difference.largest())};
}

}  // namespace

std::string CanaryTermsText(
    double share,
    const google::protobuf::RepeatedPtrField<std::string>& sessions,
    const api::CanaryRules& rules) {
  constexpr int kMostNamed = 8;
  std::vector<std::string> parts;
  if (share > 0)
    parts.push_back(absl::StrFormat("%g%% of new sessions", share * 100));
  if (sessions.size() > kMostNamed) {
    parts.push_back(absl::StrCat(sessions.size(), " named sessions"));
  } else {
    for (const std::string& id : sessions) parts.push_back(Quote(id));
  }
  std::vector<std::string> endings;
  if (rules.end_if_worse()) endings.emplace_back("if it is worse");
  if (rules.has_max_violations()) {
    endings.push_back(absl::StrCat("after more than ", rules.max_violations(),
                                   " guard violations"));
  }
  return absl::StrCat(absl::StrJoin(parts, ", "),
                      endings.empty() ? "" : ", and ends itself ",
                      absl::StrJoin(endings, " or "));
}

std::string CanaryText(const api::ModelInfo& model) {
  if (model.canary_version() != 0) {
    return absl::StrCat(
        "version ", model.canary_version(), ", for ",
        CanaryTermsText(model.canary_share(), model.canary_sessions(),
                        model.canary_rules()));
  }
  if (!model.has_ended_canary()) return "none";
  return absl::StrFormat("none; version %d ended itself: %s",
                         model.ended_canary().version(),
                         model.ended_canary().reason());
}

std::string VersionStateText(const api::ModelInfo& model,
                             const api::VersionInfo& version) {
  const uint64_t number = version.version();
  if (version.revoked()) return "revoked";
  if (number == model.active_version()) return "active";
  std::vector<std::string> states;
  if (number == model.canary_version()) {
    std::vector<std::string> parts;
    if (model.canary_share() > 0)
      parts.push_back(absl::StrFormat("%g%%", model.canary_share() * 100));
    if (model.canary_sessions_size() > 0)
      parts.push_back(absl::StrCat(model.canary_sessions_size(), " named"));
    states.push_back("canary " + absl::StrJoin(parts, " + "));
  }
  if (number == model.ended_canary().version())
    states.emplace_back("ended canary");
  if (number == model.shadow_version()) states.emplace_back("shadow");
  return states.empty() ? "-" : absl::StrJoin(states, ", ");
}

void PrintComparison(const api::CompareVersionsResponse& comparison) {
  Table table = {{"VERSION", "ROBOTS", "EPISODES", "RETURN", "INTERVAL",
                  "LENGTH", "TERMINATED", "VIOLATIONS", "P50", "P99"}};
  for (const api::VersionOutcomes& version : comparison.versions()) {
    const api::Interval& interval = version.return_interval();
    table.push_back(
        {absl::StrCat(version.version()), absl::StrCat(version.robots()),
         absl::StrCat(version.episodes()),
         FigureText(version.has_mean_return(), version.mean_return()),
         version.has_return_interval()
             ? absl::StrFormat("%.5g to %.5g", interval.low(), interval.high())
             : "-",
         FigureText(version.has_mean_length(), version.mean_length()),
         absl::StrCat(version.terminations()),
         absl::StrCat(version.guard_violations()),
         LatencyText(version.has_latency_p50_seconds(),
                     version.latency_p50_seconds()),
         LatencyText(version.has_latency_p99_seconds(),
                     version.latency_p99_seconds())});
  }
  PrintTable(table);
  absl::PrintF("%s\n", Printable(comparison.explanation()));
}

void PrintShadow(const api::ShadowReport& report) {
  // An action chunk can have thousands, which --json gives.
  constexpr int kMostElements = 64;
  absl::PrintF(
      "version %d: %d steps compared, %d skipped, %d failed, %d guard "
      "violations\n",
      report.version(), report.steps(), report.skipped_steps(),
      report.failed_steps(), report.guard_violations());
  if (report.steps() == 0 && report.skipped_steps() > 0) {
    absl::PrintF(
        "a recurrent shadow joins a session at its next reset; wait for one\n");
  }
  if (report.steps() == 0) return;
  Table table = {{"ELEMENT", "MEAN", "RMS", "LARGEST"}};
  if (report.elements_size() > 1 && report.elements_size() <= kMostElements) {
    for (int i = 0; i < report.elements_size(); ++i)
      table.push_back(DifferenceRow(absl::StrCat(i), report.elements(i)));
  }
  table.push_back(DifferenceRow("all", report.difference()));
  PrintTable(table);
  if (report.difference().largest() == 0) return;
  absl::PrintF("the largest difference was at step %d of session %s\n",
               report.largest_step(), Quote(report.largest_session()));
}

}  // namespace reflexd::cli
