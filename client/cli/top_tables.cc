#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/cli/top_view.h"
#include "core/base/text.h"

namespace reflexd::cli {
namespace {

std::string RateCell(const Json& rate) {
  return rate.is_null() ? "-" : absl::StrFormat("%.1f", rate.get<double>());
}

std::string TimeCell(const Json& seconds) {
  return seconds.is_null()
             ? "-"
             : TimeText(std::chrono::duration<double>(seconds.get<double>()));
}

std::string Cell(const Json& value) {
  if (value.is_null()) return "-";
  if (value.is_string()) return value.get<std::string>();
  return value.is_number_float() ? absl::StrFormat("%.4g", value.get<double>())
                                 : value.dump();
}

std::string RequestsLine(const Json& figures) {
  std::string line = RateCell(figures["requests_per_second"]) + " requests/s";
  for (const char* share : {"p50", "p99"}) {
    const Json& bound = figures[absl::StrCat("latency_", share, "_seconds")];
    if (!bound.is_null())
      absl::StrAppend(&line, ", ", share, " within ", TimeCell(bound));
  }
  std::vector<std::string> refusals;
  for (const auto& [code, rate] : figures["refusals_per_second"].items())
    refusals.push_back(absl::StrCat(code, " ", RateCell(rate), "/s"));
  return absl::StrCat(
      line,
      ", refused: ", refusals.empty() ? "none" : absl::StrJoin(refusals, ", "));
}

Table ModelsTable(const Json& figures) {
  Table table = {
      {"MODEL", "ROBOTS", "STEPS/S", "RETRIES/S", "CLAMPED/S", "REFUSED/S"}};
  for (const Json& model : figures["models"]) {
    table.push_back({Cell(model["model"]), Cell(model["sessions"]),
                     RateCell(model["steps_per_second"]),
                     RateCell(model["retries_per_second"]),
                     RateCell(model["clamped_per_second"]),
                     RateCell(model["refused_by_guards_per_second"])});
  }
  return table;
}

Table VersionsTable(const Json& figures) {
  Table table = {{"MODEL", "VERSION", "STATE", "ROBOTS", "DRIFT", "EPISODES",
                  "RETURN", "LENGTH", "TERMINATED", "P50", "P99"}};
  for (const Json& model : figures["models"]) {
    for (const Json& version : model["versions"]) {
      // A copy, in which a field that is missing reads as null.
      Json outcomes = version["outcomes"];
      table.push_back({Cell(model["model"]), Cell(version["version"]),
                       Cell(version["state"]), Cell(version["sessions"]),
                       Cell(version["drift"]), Cell(outcomes["episodes"]),
                       Cell(outcomes["mean_return"]),
                       Cell(outcomes["mean_episode_steps"]),
                       Cell(outcomes["terminations"]),
                       TimeCell(outcomes["latency_p50_seconds"]),
                       TimeCell(outcomes["latency_p99_seconds"])});
    }
  }
  return table;
}

Table LearningTable(const Json& figures) {
  Table table = {{"MODEL", "JOB", "LEARNS BY", "VERSION", "STEP", "OF",
                  "EPISODES", "RETURN"}};
  for (const Json& job : figures["learning"]) {
    table.emplace_back();
    for (const char* key : {"model", "job", "algorithm", "version", "step",
                            "total_steps", "episodes", "mean_return"})
      table.back().push_back(Cell(job[key]));
  }
  return table;
}

Table RobotsTable(const Json& figures) {
  const Json& robots = figures["robots"];
  Table table = {{"MODEL", "ROBOT", "VERSION", "STEP", "STEPS/S", "IDLE"}};
  const bool owned = std::any_of(robots.begin(), robots.end(), [](auto& robot) {
    return !Cell(robot["owner"]).empty();
  });
  if (owned) table[0].emplace_back("OWNER");
  for (const Json& robot : robots) {
    table.push_back({Cell(robot["model"]), Cell(robot["session"]),
                     Cell(robot["version"]), Cell(robot["step"]),
                     RateCell(robot["steps_per_second"]),
                     TimeCell(robot["idle_seconds"]), Cell(robot["owner"])});
  }
  uint64_t all = 0;
  for (const Json& model : figures["models"])
    all += model["sessions"].get<uint64_t>();
  if (all > robots.size() && !robots.empty())
    table.push_back({"", absl::StrCat("and ", all - robots.size(), " more")});
  return table;
}

}  // namespace

std::vector<std::string> TopLines(const Json& figures) {
  std::vector<std::string> lines = {Printable(RequestsLine(figures))};
  for (const Json& notice : figures["notices"])
    lines.push_back("notice: " + Printable(Cell(notice)));
  for (const Table& table : {ModelsTable(figures), VersionsTable(figures),
                             LearningTable(figures), RobotsTable(figures)}) {
    if (table.size() == 1) continue;
    lines.emplace_back();
    std::ranges::move(TableLines(table), std::back_inserter(lines));
  }
  return lines;
}

}  // namespace reflexd::cli
