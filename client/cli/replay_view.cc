#include "client/cli/replay_view.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/time.h"
#include "client/cli/rollout_view.h"
#include "client/cli/text_plot.h"
#include "core/base/text.h"

namespace reflexd::cli {
namespace {

namespace api = ::reflex::v1;

// --json has the rest.
constexpr int kMostReplayRows = 16;

// The largest difference in each of the plot's columns.
struct DifferenceCurve {
  struct Peak {
    double at = 0;
    double difference = 0;
    bool is_approximate = false;
  };

  DifferenceCurve(const api::ReplayRecordingResponse& response,
                  const ReplayAxis& axis) {
    const auto& differences = response.differences().values();
    const std::string& approximate = response.approximate().raw();
    std::vector<int> rows;
    for (int row = 0; row < differences.size(); ++row) {
      if (row < std::min(std::ssize(axis.values), std::ssize(approximate)) &&
          std::isfinite(differences[row]) && std::isfinite(axis.values[row]))
        rows.push_back(row);
    }
    if (rows.empty()) return;
    const auto at = [&](int row) { return axis.values[row]; };
    first = at(std::ranges::min(rows, {}, at));
    last = at(std::ranges::max(rows, {}, at));
    for (const int row : rows) {
      const Peak peak{at(row), differences[row], approximate[row] != 0};
      const int64_t column =
          std::lround(PlaceOf(peak.at) * (TextPlot::kWidth - 1));
      Peak& highest = peaks.try_emplace(column, peak).first->second;
      if (peak.difference > highest.difference) highest = peak;
    }
  }

  double PlaceOf(double at) const {
    return last > first ? (at - first) / (last - first) : 0;
  }

  double first = 0;
  double last = 0;
  std::map<int64_t, Peak> peaks;
};

std::string TimeOfDayText(double unix_seconds) {
  return absl::FormatTime("%H:%M:%E3S",
                          absl::UnixEpoch() + absl::Seconds(unix_seconds),
                          absl::LocalTimeZone());
}

std::string DifferenceText(double value) {
  return absl::StrFormat("%.4g", value);
}

std::string StepsText(uint64_t steps) {
  return absl::StrCat(steps, steps == 1 ? " step" : " steps");
}

std::string ElementLabel(const api::ReplayDifference& place) {
  return absl::StrCat(place.output(), "[",
                      place.element_name().empty()
                          ? absl::StrCat(place.element())
                          : place.element_name(),
                      "]");
}

std::string WhenText(const api::ReplayDifference& place) {
  return absl::StrCat("step ", place.step(), place.time() == 0 ? "" : " at ",
                      place.time() == 0 ? "" : TimeOfDayText(place.time()));
}

void PrintFirstRows(Table table, int rows) {
  if (rows > kMostReplayRows)
    table.push_back({absl::StrCat("and ", rows - kMostReplayRows, " more")});
  PrintTable(table);
  absl::PrintF("\n");
}

void PrintReplayedSessions(const api::ReplayRecordingResponse& response) {
  Table table = {{"SESSION", "STEPS", "DIFFERENT", "APPROXIMATE", "RMS",
                  "LARGEST", "FIRST DIFFERENCE"}};
  for (const api::ReplaySummary& session : response.sessions()) {
    if (table.size() > kMostReplayRows) break;
    table.push_back({session.session(), absl::StrCat(session.steps()),
                     absl::StrCat(session.different_steps()),
                     absl::StrCat(session.approximate_steps()),
                     DifferenceText(session.root_mean_square()),
                     session.has_largest()
                         ? DifferenceText(session.largest().difference())
                         : "-",
                     session.has_first() ? WhenText(session.first()) : "-"});
  }
  PrintFirstRows(std::move(table), response.sessions_size());
}

void PrintReplayedElements(const api::ReplayRecordingResponse& response) {
  Table table = {
      {"ELEMENT", "RMS", "LARGEST", "RECORDED", "REPLAYED", "SESSION", "WHEN"}};
  for (const api::ReplayedElement& element : response.elements()) {
    if (table.size() > kMostReplayRows) break;
    const api::ReplayDifference& largest = element.largest();
    table.push_back(
        {ElementLabel(largest), DifferenceText(element.root_mean_square()),
         DifferenceText(largest.difference()),
         DifferenceText(largest.recorded()), DifferenceText(largest.replayed()),
         largest.session(), WhenText(largest)});
  }
  PrintFirstRows(std::move(table), response.elements_size());
}

void PrintDifferenceCurve(const api::ReplayRecordingResponse& response,
                          const ReplayAxis& axis) {
  const DifferenceCurve curve(response, axis);
  if (curve.peaks.empty()) return;
  // The blank point makes the scale start at 0.
  TextPlot plot{.points = {{0, 0, ' '}},
                .legend = response.summary().approximate_steps() > 0
                              ? "~: approx."
                              : "difference"};
  for (const auto& [column, peak] : curve.peaks) {
    plot.points.push_back({curve.PlaceOf(peak.at), peak.difference,
                           peak.is_approximate ? '~' : '*'});
  }
  for (const std::string& line : plot.Lines()) absl::PrintF("%s\n", line);
  const auto label = [&](double at) {
    return axis.is_time ? TimeOfDayText(at) : absl::StrFormat("step %.0f", at);
  };
  absl::PrintF("%12s%-*s%*s\n\n", "", TextPlot::kWidth / 2, label(curve.first),
               TextPlot::kWidth / 2, label(curve.last));
}

std::string ReplayConclusion(const api::ReplayRecordingRequest& request,
                             const api::ReplayRecordingResponse& response) {
  const api::ReplaySummary& all = response.summary();
  std::string text =
      absl::StrCat(response.versions_size() == 1 ? "version " : "versions ",
                   absl::StrJoin(response.versions(), ", "), ": ");
  if (all.steps() == 0) {
    text += "no step could be compared";
  } else if (all.different_steps() > 0) {
    absl::StrAppendFormat(&text,
                          "the outputs differ in %d of %s, by up to %s in %s",
                          all.different_steps(), StepsText(all.steps()),
                          DifferenceText(all.largest().difference()),
                          ElementLabel(all.largest()));
  } else {
    absl::StrAppend(&text, "the outputs are the same in ",
                    StepsText(all.steps()), ", ",
                    request.tolerance() > 0
                        ? "within " + DifferenceText(request.tolerance())
                        : "bit for bit");
  }
  for (const auto& [steps, what] :
       {std::pair{all.approximate_steps(), " approximate"},
        {all.refused_steps(), " refused"},
        {all.skipped_steps(), " skipped"}}) {
    if (steps > 0) absl::StrAppend(&text, "; ", steps, what);
  }
  return text;
}

}  // namespace

void PrintReplay(const api::ReplayRecordingRequest& request,
                 const api::ReplayRecordingResponse& response,
                 const ReplayAxis& axis) {
  PrintReplayedSessions(response);
  if (response.summary().different_steps() > 0) {
    PrintReplayedElements(response);
    PrintDifferenceCurve(response, axis);
  }
  absl::PrintF("%s\n", Printable(ReplayConclusion(request, response)));
  PrintNotices(response.notices());
}

Json ReplayJson(api::ReplayRecordingResponse response, const ReplayAxis& axis) {
  const DifferenceCurve curve(response, axis);
  response.clear_differences();
  response.clear_approximate();
  Json json = ToPlainJson(response);
  for (const char* array : {"differences", "approximate", "outputs"})
    json.erase(array);
  json["versions"] = std::vector<uint64_t>(response.versions().begin(),
                                           response.versions().end());
  json["plot"] = Json::array();
  for (const auto& [column, peak] : curve.peaks) {
    json["plot"].push_back({{axis.is_time ? "time" : "step", peak.at},
                            {"difference", peak.difference},
                            {"approximate", peak.is_approximate}});
  }
  return json;
}

}  // namespace reflexd::cli
