#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "core/learn/algorithm.h"
#include "server/experience/step_blocks.h"

namespace reflexd {

// An episode that a job saw from its start to its reported end.
struct ExploredEpisode {
  double total_reward = 0;
  uint64_t steps = 0;
  uint64_t began_at = 0;  // The job's step.
  // Of the weights that took its first step, and its last.
  uint64_t first_revision = 0;
  uint64_t last_revision = 0;
  uint64_t overridden_steps = 0;
};

// What one report comes to.
struct ReportedStep {
  // Null if it cannot be learned from, as when another replica ran the step.
  const learn::Transition* transition = nullptr;
  std::optional<ExploredEpisode> episode;  // That it ends.
};

// Joins each robot's steps with their reports and with the observations that
// followed. It gives each report once, in the robot's order, and a step that
// has no report never. Not thread-safe.
class TransitionBuilder {
 public:
  using Sink = std::function<absl::Status(const ReportedStep&)>;

  struct Options {
    int64_t observation_size = 0;  // Of all inputs.
    int64_t state_size = 0;
    size_t action_port = 0;
    int64_t action_offset = 0;  // Among the outputs.
    int64_t action_size = 0;
    // Beyond this, it forgets the half that has been silent for longest.
    int64_t max_robots = 0;
    uint64_t first_step = 0;  // The job's, at the first report.

    static Options For(const Plan& plan, size_t action_port);
    int64_t BytesPerRobot() const;
  };

  TransitionBuilder(const Options& options, Sink sink)
      : options_(options), sink_(std::move(sink)), step_(options.first_step) {}

  // All steps must have the ports of the options. An error is the sink's.
  absl::Status Add(const GatheredSteps& gathered);
  absl::Status Add(absl::Span<const LoggedRun> runs);

  // That it has seen, with or without a report.
  int64_t steps_seen() const { return steps_seen_; }

 private:
  // A session's latest step, until that has been given or replaced.
  struct OpenStep {
    uint64_t number = 0;
    uint32_t mark = 0;
    uint32_t earlier_mark = 0;
    bool lacks_state = false;
    bool is_usable = true;
    bool is_reported = false;
    learn::Transition facts;  // Without its values.
  };

  struct Robot {
    uint64_t id = 0;
    int64_t last_seen = 0;  // A value of `steps_seen_`.
    std::optional<OpenStep> open;
    std::vector<float> observation;  // These three are the open step's.
    std::vector<float> action;
    std::vector<float> state;
    std::optional<ExploredEpisode> episode;  // So far.
  };

  // A step or an event, with its run.
  struct Entry {
    int64_t time = 0;
    Robot* robot = nullptr;
    const RunHead* head = nullptr;
    uint32_t index = 0;  // Of a step, in its run.
    const RunStep* step = nullptr;
    const RunEvent* event = nullptr;
  };

  Robot& RobotOf(const RunHead& head);
  // Goes through `entries_`, which are in the order of their times.
  absl::Status TakeEntries();
  absl::Status TakeStep(const Entry& entry);
  absl::Status TakeEvent(Robot& robot, const RunEvent& event);
  // Gives the robot's open step, which has been reported.
  absl::Status Give(Robot& robot, absl::Span<const float> next_observation);
  // The same, for a robot that has left its episode without ending it.
  absl::Status GiveAsCutOff(Robot& robot);
  void ForgetSilentRobots();

  const Options options_;
  const Sink sink_;
  uint64_t step_;
  int64_t steps_seen_ = 0;
  uint64_t robots_seen_ = 0;
  // By owner and id.
  absl::node_hash_map<std::pair<std::string, std::string>, Robot> robots_;
  std::vector<Entry> entries_;
};

}  // namespace reflexd
