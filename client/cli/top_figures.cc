#include <google/protobuf/util/time_util.h>

#include <algorithm>
#include <functional>
#include <nlohmann/json.hpp>
#include <numeric>
#include <tuple>

#include "client/cli/rollout_view.h"
#include "client/cli/top_view.h"

namespace reflexd::cli {
namespace {

namespace api = ::reflex::v1;
using Seconds = std::chrono::duration<double>;

std::string LabelOf(const api::Metric& metric, const char* name) {
  const auto found = metric.labels().find(name);
  return found == metric.labels().end() ? "" : found->second;
}

// What each series has counted between two readings.
std::vector<api::Metric> Increases(const TopReading& before,
                                   const TopReading& now) {
  const auto key_of = [](const api::Metric& metric) {
    return std::pair(metric.name(),
                     std::map<std::string, std::string>(metric.labels().begin(),
                                                        metric.labels().end()));
  };
  std::map<decltype(key_of({})), const api::Metric*> earlier;
  for (const api::Metric& metric : before.metrics.metrics())
    earlier[key_of(metric)] = &metric;
  std::vector<api::Metric> increases;
  for (const api::Metric& metric : now.metrics.metrics()) {
    api::Metric& increase = increases.emplace_back(metric);
    const api::Metric* old = earlier[key_of(metric)];
    // A count that has fallen began again, as after a restart.
    if (old == nullptr || old->value() > metric.value() ||
        !std::ranges::equal(old->counts(), metric.counts(), std::less_equal()))
      continue;
    increase.set_value(metric.value() - old->value());
    for (int i = 0; i < metric.counts_size(); ++i)
      increase.set_counts(i, metric.counts(i) - old->counts(i));
  }
  return increases;
}

bool CountsSteps(const api::Metric& metric) {
  const std::string method = LabelOf(metric, "method");
  return method == "StreamSteps" || method == "EvaluateStep" ||
         method == "ModelInfer" || method == "ModelStreamInfer" ||
         method == "infer";  // openpi's.
}

// The bound of the bucket that holds that share of a histogram's values.
Json QuantileBound(const api::Metric& histogram, double share) {
  const auto& counts = histogram.counts();
  const double total = std::accumulate(counts.begin(), counts.end(), 0.0);
  double below = 0;
  for (int i = 0; i < histogram.bounds_size() && total > 0; ++i) {
    below += static_cast<double>(counts[i]);
    if (below >= share * total) return histogram.bounds(i);
  }
  return nullptr;
}

Json RequestFigures(const std::vector<api::Metric>& increases, double seconds) {
  double requests = 0;
  Json refusals = Json::object();
  api::Metric latency;
  for (const api::Metric& metric : increases) {
    if (!CountsSteps(metric)) continue;
    if (metric.name() == "reflexd_requests_total") {
      const std::string code = LabelOf(metric, "code");
      const double rate = metric.value() / seconds;
      requests += rate;
      if (code != "OK" && rate > 0)
        refusals[code] = refusals.value(code, 0.0) + rate;
    } else if (latency.counts_size() != metric.counts_size()) {
      latency = metric;
    } else {
      for (int i = 0; i < metric.counts_size(); ++i)
        latency.set_counts(i, latency.counts(i) + metric.counts(i));
    }
  }
  return {{"requests_per_second", requests},
          {"latency_p50_seconds", QuantileBound(latency, 0.5)},
          {"latency_p99_seconds", QuantileBound(latency, 0.99)},
          {"refusals_per_second", refusals}};
}

Json VersionFigures(const TopReading::Model& model) {
  Json versions = Json::array();
  for (const api::VersionInfo& info : model.info.versions()) {
    const uint64_t number = info.version();
    const auto outcomes = model.outcomes.find(number);
    const bool has_run = outcomes != model.outcomes.end();
    if (!has_run && info.sessions() == 0 &&
        number != model.info.active_version() &&
        number != model.info.canary_version())
      continue;
    const auto drift = model.drift.find(number);
    versions.push_back(
        {{"version", number},
         {"state", VersionStateText(model.info, info)},
         {"sessions", info.sessions()},
         {"drift", drift == model.drift.end() ? Json() : Json(drift->second)},
         {"outcomes", has_run ? ToPlainJson(outcomes->second) : Json()}});
  }
  return versions;
}

Json ModelFigures(const TopReading::Model& model,
                  const std::vector<api::Metric>& increases, double seconds) {
  const auto rate = [&](const char* name, const char* verdict = "") {
    double sum = 0;
    for (const api::Metric& metric : increases) {
      if (metric.name() == name && LabelOf(metric, "verdict") == verdict &&
          LabelOf(metric, "model") == model.info.name())
        sum += metric.value();
    }
    return sum / seconds;
  };
  const char* const violations = "reflexd_guard_violations_total";
  return {{"model", model.info.name()},
          {"sessions", model.info.sessions()},
          {"steps_per_second", rate("reflexd_steps_total")},
          {"retries_per_second", rate("reflexd_step_retries_total")},
          {"clamped_per_second", rate(violations, "clamped")},
          {"refused_by_guards_per_second", rate(violations, "refused")},
          {"versions", VersionFigures(model)}};
}

Json JobFigures(const api::Job& job) {
  const api::Progress& progress = job.progress();
  const bool is_ppo =
      job.settings().learning().algorithm() == api::ALGORITHM_PPO;
  return {{"model", job.model()},
          {"job", job.id()},
          {"algorithm", is_ppo ? "ppo" : "sac"},
          {"version", job.exploring_version()},
          {"step", progress.step()},
          {"total_steps", job.total_steps()},
          {"episodes", progress.episodes()},
          {"mean_return",
           progress.has_mean_return() ? Json(progress.mean_return()) : Json()}};
}

struct Robot {
  const std::string* model;
  const api::SessionInfo* session;
  std::optional<double> rate;  // Unset for one that is new.

  double idle() const {
    return static_cast<double>(
               google::protobuf::util::TimeUtil::DurationToMicroseconds(
                   session->idle())) /
           1e6;
  }
};

void ListRobots(const TopReading::Model* before, const TopReading::Model& now,
                std::vector<Robot>& stepping, std::vector<Robot>& silent) {
  std::map<std::pair<absl::string_view, absl::string_view>, uint64_t> steps;
  for (int i = 0; before != nullptr && i < before->sessions.sessions_size();
       ++i) {
    const api::SessionInfo& session = before->sessions.sessions(i);
    steps[{session.owner(), session.session()}] = session.step();
  }
  for (const api::SessionInfo& session : now.sessions.sessions()) {
    Robot robot{&now.info.name(), &session};
    const auto last = steps.find({session.owner(), session.session()});
    if (last != steps.end() && last->second <= session.step()) {
      robot.rate = static_cast<double>(session.step() - last->second) /
                   Seconds(now.sessions_time - before->sessions_time).count();
    }
    (robot.rate == 0 ? silent : stepping).push_back(robot);
  }
}

// Robots that have just fallen silent come first. They get only half of the
// places while others step, since old sessions linger until they expire.
Json RobotFigures(const TopReading& before, const TopReading& now,
                  size_t most) {
  std::vector<Robot> stepping;
  std::vector<Robot> silent;
  for (const auto& [name, model] : now.models) {
    const auto old = before.models.find(name);
    ListRobots(old == before.models.end() ? nullptr : &old->second, model,
               stepping, silent);
  }
  std::ranges::sort(stepping, {}, [](const Robot& robot) {
    return std::tie(*robot.model, robot.session->session(),
                    robot.session->owner());
  });
  std::ranges::sort(silent, {}, &Robot::idle);
  stepping.resize(
      std::min(stepping.size(), most - std::min(silent.size(), most / 2)));
  silent.resize(std::min(silent.size(), most - stepping.size()));

  Json robots = Json::array();
  for (const std::vector<Robot>* group : {&silent, &stepping}) {
    for (const Robot& robot : *group) {
      robots.push_back(
          {{"model", *robot.model},
           {"session", robot.session->session()},
           {"owner", robot.session->owner()},
           {"version", robot.session->version()},
           {"step", robot.session->step()},
           {"steps_per_second", robot.rate ? Json(*robot.rate) : Json()},
           {"idle_seconds", robot.idle()}});
    }
  }
  return robots;
}

}  // namespace

Json TopFigures(const TopReading& before, const TopReading& now,
                size_t most_robots) {
  const double seconds = Seconds(now.time - before.time).count();
  const std::vector<api::Metric> increases = Increases(before, now);
  Json figures = {{"seconds", seconds}};
  figures.update(RequestFigures(increases, seconds));
  figures["models"] = Json::array();
  for (const auto& [name, model] : now.models)
    figures["models"].push_back(ModelFigures(model, increases, seconds));
  figures["learning"] = Json::array();
  for (const api::Job& job : now.learning)
    figures["learning"].push_back(JobFigures(job));
  figures["robots"] = RobotFigures(before, now, most_robots);
  figures["notices"] = now.notices;
  return figures;
}

}  // namespace reflexd::cli
