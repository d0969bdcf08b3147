#include "tests/support/playground.h"

#include <algorithm>

#include "tests/support/testing.h"

namespace reflexd::gym {

Playground::Playground(Backend& backend, const EnvironmentMaker& make,
                       int64_t robots, uint64_t seed)
    : backend_(backend), random_(seed, "playground"), robots_(robots) {
  for (Robot& robot : robots_) {
    robot.environment = make();
    robot.environment->Reset(random_);
  }
}

void Playground::Train(learn::Algorithm& algorithm, int64_t steps) {
  Follow(algorithm.policy(), Acting::kExploring, algorithm.revision());
  for (int64_t done = 0; done < steps; done += std::ssize(robots_)) {
    Step([&](const learn::Transition& step) { Must(algorithm.Add(step)); });
    if (algorithm.wanted() > 0) continue;
    while (algorithm.wanted() == 0) Must(algorithm.Learn([] { return false; }));
    Follow(algorithm.policy(), Acting::kExploring, algorithm.revision());
  }
}

void Playground::Follow(const Graph& policy, Acting acting, uint64_t revision) {
  lane_.reset();
  executable_ = Must(backend_.Compile(Must(MakePlan(policy, acting)), {}));
  lane_ = Must(executable_->NewLane());
  slots_.resize(2 * robots_.size());
  Must(executable_->slab().Allocate(absl::MakeSpan(slots_)));
  revision_ = revision;
}

void Playground::Step(absl::FunctionRef<void(const learn::Transition&)> take) {
  const Plan& plan = executable_->plan();
  Slab& slab = executable_->slab();
  const int64_t rows = std::ssize(robots_);
  std::vector<float> observations;
  std::vector<uint64_t> keys;
  for (int64_t row = 0; row < rows; ++row) {
    Robot& robot = robots_[row];
    if (robot.steps == 0) robot.state = plan.initial_state;
    if (!robot.state.empty()) Must(slab.Write(slots_[row], robot.state));
    for (const float x : robot.environment->Observe())
      observations.push_back(x);
    keys.push_back(random_.Next());
  }
  std::vector<std::vector<float>> results(plan.outputs.size());
  std::vector<float*> outputs;
  for (size_t port = 0; port < results.size(); ++port) {
    results[port].resize(rows * plan.outputs[port].size);
    outputs.push_back(results[port].data());
  }
  const InputValues inputs[] = {observations};
  std::vector<uint8_t> finite(rows);
  Must(lane_->Run({.rows = rows,
                   .inputs = inputs,
                   .outputs = outputs.data(),
                   .from = slots_.data(),
                   .to = slots_.data() + rows,
                   .normalizers = &plan.normalizers,
                   .finite = finite.data(),
                   .step_keys = keys.data()}));
  if (std::ranges::count(finite, 0) > 0)
    Must(absl::OutOfRangeError("the policy's action is not finite"));

  const auto row_of = [&](absl::Span<const float> all, int64_t row) {
    const size_t size = all.size() / rows;
    return all.subspan(row * size, size);
  };
  for (int64_t row = 0; row < rows; ++row) {
    Robot& robot = robots_[row];
    const Outcome outcome = robot.environment->Step(row_of(results[0], row));
    const std::vector<float> next = robot.environment->Observe();
    take({.robot = static_cast<uint64_t>(row),
          .follows = robot.steps > 0,
          .starts_episode = robot.steps == 0,
          .revision = revision_,
          .step_key = keys[row],
          .state = robot.state,
          .observation = row_of(observations, row),
          .next_observation = next,
          .action = row_of(results[0], row),
          .reward = outcome.reward,
          .terminated = outcome.terminated,
          .truncated = outcome.truncated});
    if (!robot.state.empty())
      Must(slab.Read(slots_[rows + row], absl::MakeSpan(robot.state)));
    ++robot.steps;
    if (!outcome.terminated && !outcome.truncated) continue;
    robot.steps = 0;
    robot.environment->Reset(random_);
  }
}

double MeanReturn(Backend& backend, const Graph& policy,
                  const EnvironmentMaker& make, int64_t episodes,
                  uint64_t seed) {
  Playground playground(backend, make, episodes, seed);
  playground.Follow(policy, Acting::kPlain);
  // Only each robot's first episode counts, or short ones would count more.
  std::vector<bool> ended(episodes);
  double total = 0;
  while (std::ranges::count(ended, false) > 0) {
    playground.Step([&](const learn::Transition& step) {
      if (ended[step.robot]) return;
      total += step.reward;
      ended[step.robot] = step.terminated || step.truncated;
    });
  }
  return total / static_cast<double>(episodes);
}

}  // namespace reflexd::gym
