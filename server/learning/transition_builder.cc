#include "server/learning/transition_builder.h"

#include <algorithm>

#include "core/base/give_way.h"
#include "core/base/status.h"

namespace reflexd {

TransitionBuilder::Options TransitionBuilder::Options::For(const Plan& plan,
                                                           size_t action_port) {
  Options options{.observation_size = plan.input_size(),
                  .state_size = plan.state_size(),
                  .action_port = action_port,
                  .action_size = plan.outputs[action_port].size};
  for (size_t port = 0; port < action_port; ++port)
    options.action_offset += plan.outputs[port].size;
  return options;
}

int64_t TransitionBuilder::Options::BytesPerRobot() const {
  constexpr int64_t kNameBytes = 256;
  return kNameBytes + int64_t{sizeof(Robot)} +
         (observation_size + action_size + state_size) * int64_t{sizeof(float)};
}

TransitionBuilder::Robot& TransitionBuilder::RobotOf(const RunHead& head) {
  const auto [found, is_new] = robots_.try_emplace({head.owner, head.session});
  // Unlike a hash, this is the same whatever the sessions are called.
  if (is_new) found->second.id = robots_seen_++;
  return found->second;
}

absl::Status TransitionBuilder::Add(const GatheredSteps& gathered) {
  // Steps and events are each in the order of their times already.
  const size_t steps = gathered.steps.size();
  entries_.assign(steps + gathered.events.size(), {});
  for (const GatheredSteps::Run& run : gathered.runs) {
    Robot* const robot = &RobotOf(run.head);
    uint32_t index = 0;
    for (uint32_t i = run.steps.first; i != GatheredSteps::kNone;
         i = gathered.steps[i].next) {
      const RunStep& step = gathered.steps[i].entry;
      entries_[i] = {step.time, robot, &run.head, index++, &step};
    }
    for (uint32_t i = run.events.first; i != GatheredSteps::kNone;
         i = gathered.events[i].next) {
      const RunEvent& event = gathered.events[i].entry;
      entries_[steps + i] = {event.time, robot, &run.head, 0, nullptr, &event};
    }
  }
  // A run whose state the device did not give has left its steps behind.
  std::erase_if(entries_, [](const Entry& e) { return e.robot == nullptr; });
  const auto events = std::ranges::partition_point(
      entries_, [](const Entry& e) { return e.step != nullptr; });
  std::ranges::inplace_merge(entries_, events, {}, &Entry::time);
  return TakeEntries();
}

absl::Status TransitionBuilder::Add(absl::Span<const LoggedRun> runs) {
  entries_.clear();
  for (const LoggedRun& run : runs) {
    const RecordedPorts& ports = *run.ports;
    if (!run.steps.empty() &&
        (RecordedPorts::SizeOf(ports.inputs) != options_.observation_size ||
         RecordedPorts::SizeOf(ports.outputs) <
             options_.action_offset + options_.action_size ||
         ports.state_size != options_.state_size))
      return absl::DataLossError("a block has the steps of another policy");
    Robot* const robot = &RobotOf(run.head);
    uint32_t index = 0;
    for (const RunStep& step : run.steps)
      entries_.push_back({step.time, robot, &run.head, index++, &step});
    for (const RunEvent& event : run.events)
      entries_.push_back({event.time, robot, &run.head, 0, nullptr, &event});
  }
  std::ranges::stable_sort(entries_, {}, &Entry::time);
  return TakeEntries();
}

absl::Status TransitionBuilder::TakeEntries() {
  size_t taken = 0;
  for (const Entry& entry : entries_) {
    RETURN_IF_ERROR(entry.step != nullptr
                        ? TakeStep(entry)
                        : TakeEvent(*entry.robot, *entry.event));
    if (++taken % 64 == 0) GiveWay();
  }
  ForgetSilentRobots();
  return absl::OkStatus();
}

absl::Status TransitionBuilder::TakeStep(const Entry& entry) {
  Robot& robot = *entry.robot;
  const RunHead& head = *entry.head;
  const RunStep& step = *entry.step;
  const absl::Span<const float> observation(step.values,
                                            options_.observation_size);
  const OpenStep before = robot.open.value_or(OpenStep());
  OpenStep next{
      .number = head.first_step + entry.index,
      .mark = step.mark,
      .earlier_mark = entry.index == 0 ? head.earlier_mark : before.mark,
      .facts = {.robot = robot.id,
                .starts_episode = step.started,
                .revision = head.revision,
                .step_key = step.step_key}};

  bool leads_to_state = false;  // Whether the last transition does.
  if (before.is_reported) {
    const bool goes_on =
        !step.started && next.number > before.number &&
        (next.earlier_mark == 0 || next.earlier_mark == before.mark);
    RETURN_IF_ERROR(goes_on ? Give(robot, observation) : GiveAsCutOff(robot));
    next.facts.follows = goes_on && before.is_usable && !before.lacks_state;
    leads_to_state =
        next.facts.follows && before.facts.revision == head.revision;
  } else if (robot.open) {
    // A simulator that has missed a step tries the same observation again.
    next.facts.follows = before.facts.follows && !step.started &&
                         next.earlier_mark == before.earlier_mark &&
                         std::ranges::equal(observation, robot.observation);
  }

  // Where a run begins depends on timing, so its state is passed on only where
  // the algorithm needs it.
  robot.state.clear();
  if (options_.state_size > 0 && !step.started && !leads_to_state) {
    if (entry.index == 0)
      robot.state.assign(head.state.begin(), head.state.end());
    next.lacks_state = robot.state.empty();
  }
  robot.observation.assign(observation.begin(), observation.end());
  const float* const action = observation.end() + options_.action_offset;
  robot.action.assign(action, action + options_.action_size);
  robot.open = next;
  robot.last_seen = ++steps_seen_;
  if (step.started)
    robot.episode = {.began_at = step_, .first_revision = head.revision};
  return absl::OkStatus();
}

absl::Status TransitionBuilder::TakeEvent(Robot& robot, const RunEvent& event) {
  if (event.closes) {
    if (robot.open && robot.open->is_reported)
      RETURN_IF_ERROR(GiveAsCutOff(robot));
    robot.open.reset();
    robot.episode.reset();
    return absl::OkStatus();
  }
  if (!robot.open || robot.open->is_reported ||
      robot.open->number != event.step ||
      (event.mark != 0 && event.mark != robot.open->mark)) {
    // The robot has been elsewhere, so its return here is incomplete.
    robot.episode.reset();
    ++step_;
    return sink_({});
  }
  OpenStep& open = *robot.open;
  open.is_reported = true;
  open.facts.reward = event.reward;
  open.facts.terminated = event.terminated;
  open.facts.truncated = event.truncated;
  if (!event.executed.empty()) {
    open.is_usable = event.executed_port == options_.action_port &&
                     event.executed.size() == robot.action.size();
    open.facts.overridden = !std::ranges::equal(event.executed, robot.action);
    robot.action.assign(event.executed.begin(), event.executed.end());
  }
  if (!event.terminated && !event.truncated) return absl::OkStatus();
  const bool has_final =
      std::ssize(event.final_observation) == options_.observation_size;
  return Give(robot,
              has_final ? event.final_observation : absl::Span<const float>());
}

absl::Status TransitionBuilder::GiveAsCutOff(Robot& robot) {
  robot.open->facts.truncated = true;
  robot.episode.reset();
  return Give(robot, {});
}

absl::Status TransitionBuilder::Give(Robot& robot,
                                     absl::Span<const float> next_observation) {
  const OpenStep open = *std::exchange(robot.open, std::nullopt);
  learn::Transition transition = open.facts;
  transition.state = robot.state;
  transition.observation = robot.observation;
  transition.next_observation = next_observation;
  transition.action = robot.action;
  ReportedStep reported;
  if (open.is_usable && !open.lacks_state) reported.transition = &transition;
  if (robot.episode) {
    robot.episode->total_reward += transition.reward;
    robot.episode->last_revision = transition.revision;
    ++robot.episode->steps;
    if (transition.overridden) ++robot.episode->overridden_steps;
    if (transition.terminated || transition.truncated)
      reported.episode = std::exchange(robot.episode, std::nullopt);
  }
  ++step_;
  return sink_(reported);
}

void TransitionBuilder::ForgetSilentRobots() {
  if (std::ssize(robots_) <= options_.max_robots) return;
  std::vector<int64_t> times;
  times.reserve(robots_.size());
  for (const auto& [key, robot] : robots_)
    times.push_back(robot.open ? robot.last_seen : 0);
  const auto cut = times.end() - 1 - options_.max_robots / 2;
  std::ranges::nth_element(times, cut);
  absl::erase_if(robots_, [&](const auto& entry) {
    return !entry.second.open || entry.second.last_seen <= *cut;
  });
}

}  // namespace reflexd
