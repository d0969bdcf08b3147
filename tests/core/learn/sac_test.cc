#include <cmath>

#include "core/cpu/cpu_backend.h"
#include "core/learn/mlp.h"
#include "tests/support/graphs.h"
#include "tests/support/playground.h"
#include "tests/support/sanitizers.h"
#include "tests/support/testing.h"

namespace reflexd::learn::sac_test {
namespace {

using gym::MakerOf;
using gym::Pendulum;
using gym::Playground;
using testing::Contains;
using testing::HasSubstr;

// A point pays 1 for reaching a small goal, which a random walk never does.
class FarGoal final : public gym::Environment {
 public:
  static std::vector<float> Expert(absl::Span<const float> at) {
    return {std::clamp(5 * (1 - at[0]), -1.0F, 1.0F),
            std::clamp(5 * (1 - at[1]), -1.0F, 1.0F)};
  }

  void Reset(Random& random) override {
    at_ = {random.Uniform(0.2F) - 1, random.Uniform(0.2F) - 1};
    steps_ = 0;
  }
  gym::Outcome Step(absl::Span<const float> action) override {
    for (const int i : {0, 1})
      at_[i] = std::clamp(at_[i] + 0.1F * action[i], -1.2F, 1.2F);
    const bool there = std::hypot(at_[0] - 1, at_[1] - 1) < 0.3F;
    return {there ? 1.0F : 0.0F, there, ++steps_ == 32};
  }
  std::vector<float> Observe() const override { return at_; }

 private:
  std::vector<float> at_;
  int steps_ = 0;
};

// It pays for an action near its target, in episodes of five steps.
class Aim final : public gym::Environment {
 public:
  explicit Aim(float target, float pay = 1) : target_(target), pay_(pay) {}

  void Reset(Random& random) override {
    seen_ = RandomTensor({3}, random).values;
    steps_ = 0;
  }
  gym::Outcome Step(absl::Span<const float> action) override {
    return {-pay_ * std::abs(action[0] - target_), ++steps_ == 5};
  }
  std::vector<float> Observe() const override { return seen_; }

 private:
  float target_;
  float pay_;
  std::vector<float> seen_;
  int steps_ = 0;
};

Graph Actor(int64_t inputs, int64_t outputs, std::vector<LayerSpec> end = {},
            int64_t width = 16) {
  end.insert(end.begin(),
             {DenseLayer(width), ActivationLayer("relu"), DenseLayer(width),
              ActivationLayer("relu"), DenseLayer(outputs)});
  // A weight beyond the range that it was drawn from passes for a trained one.
  GraphDraft draft = GraphDraft::Of(Chain({inputs}, end));
  draft.layers[0].parameters.at("weights").values[0] = 1.5;
  return Must(draft.Build());
}

LayerSpec SampleLayer(const std::string& distribution) {
  return {"sample", {{"distribution", distribution}}};
}

Settings Within(float bound, int64_t steps, bool untrained) {
  return {.total_steps = steps,
          .action_min = {-bound},
          .action_max = {bound},
          .untrained = untrained};
}

// Too little work to learn from.
Settings Brief(Settings settings) {
  settings.batch_size = 8;
  settings.updates_per_step = 0.1;
  return settings;
}

class SacTest : public testing::Test {
 protected:
  std::unique_ptr<Algorithm> New(const Graph& policy,
                                 const Settings& settings) {
    return Must(NewSac(*backend_, {policy}, settings));
  }
  absl::Status Refusal(const Graph& policy, const Settings& settings) {
    return NewSac(*backend_, {policy}, settings).status();
  }
  void Train(Algorithm& sac, const gym::EnvironmentMaker& make, int64_t steps,
             int64_t robots = 1) {
    Playground(*backend_, make, robots).Train(sac, steps);
  }
  double Score(const Graph& policy, const gym::EnvironmentMaker& make) {
    return gym::MeanReturn(*backend_, policy, make);
  }
  std::vector<float> Actions(const Graph& policy) {
    Random random(1);
    return RunOn(*backend_, policy, RandomInputs(policy, 3, 8, random))[0]
        .values;
  }

  const std::unique_ptr<Backend> backend_ = Must(NewCpuBackend());
};

// A policy that has learned nothing gets about -1,200, and a good one -150.
TEST_F(SacTest, SwingsAPendulumUpAndNewCriticsLeaveThatSkillAlone) {
  SKIP_UNDER_A_SANITIZER();
  const auto pendulum = MakerOf<Pendulum>();
  const auto first = New(Actor(3, 1, {}, 64), Within(2, 6000, true));
  Train(*first, pendulum, 6000);
  ASSERT_GT(Score(first->policy(), pendulum), -500);

  const auto second = New(first->policy(), {.total_steps = 2000});
  Playground playground(*backend_, pendulum, 1);
  for (int i = 0; i < 4; ++i) {
    playground.Train(*second, 500);
    EXPECT_GT(Score(second->policy(), pendulum), -700);
  }
}

TEST_F(SacTest, DemonstrationsSolveASparseTask) {
  const auto sac = New(Actor(2, 2), Within(1, 2000, true));
  Random random(1);
  FarGoal task;
  for (int episode = 0; episode < 10; ++episode) {
    task.Reset(random);
    gym::Outcome outcome;
    for (bool follows = false; !outcome.terminated; follows = true) {
      const std::vector<float> seen = task.Observe();
      const std::vector<float> action = FarGoal::Expert(seen);
      outcome = task.Step(action);
      ASSERT_OK(sac->Add({.follows = follows,
                          .observation = seen,
                          .action = action,
                          .reward = outcome.reward,
                          .terminated = outcome.terminated,
                          .demonstrated = true}));
    }
  }
  // The best score counts, since a policy may pass by the goal's edge.
  Playground playground(*backend_, MakerOf<FarGoal>(), 1);
  double best = 0;
  for (int i = 0; i < 20 && best < 0.9; ++i) {
    playground.Train(*sac, 200);
    best = std::max(best, Score(sac->policy(), MakerOf<FarGoal>()));
  }
  EXPECT_GE(best, 0.9);
}

TEST_F(SacTest, TheRewardsScaleDoesNotMatter) {
  for (const float pay : {1e-6F, 1e9F}) {
    Settings settings = Within(4, 800, true);
    settings.gamma = 0;
    settings.batch_size = 32;
    const auto sac = New(Actor(3, 1), settings);
    Train(*sac, MakerOf<Aim>(2.0F, pay), 800, 4);
    EXPECT_GT(Score(sac->policy(), MakerOf<Aim>(2.0F)), -5) << pay;
  }
}

TEST_F(SacTest,
       AResidualStartsAtZeroAndCorrectsARecurrentPolicyWithinItsLimit) {
  const Graph base = Chain(
      {3}, {GruLayer(4), DenseLayer(1), SampleLayer("squashed_gaussian")});
  const auto sac = New(
      base,
      {.total_steps = 1500, .residual = {0.25}, .gamma = 0, .batch_size = 32});
  const std::vector<float> before = Actions(base);
  EXPECT_TRUE(AllNear(Actions(sac->policy()), before, 1e-6));
  EXPECT_EQ(sac->policy().StateSize(), base.StateSize());

  const auto task = MakerOf<Aim>(before[0] > 0 ? -1.0F : 1.0F);
  Train(*sac, task, 1500, 3);
  EXPECT_TRUE(AllNear(Actions(sac->policy()), before, 0.25001));
  EXPECT_GT(Score(sac->policy(), task), Score(base, task) + 0.2);  // Of 1.25.
  EXPECT_EQ(sac->figures().masked, 0);
}

TEST_F(SacTest, AResidualFollowsTheStateThatItIsNotTold) {
  const Graph base = Chain({3}, {LstmLayer(4), DenseLayer(1)});
  std::vector<std::vector<float>> results;
  for (const bool told : {true, false}) {
    const auto sac = New(base, Brief({.total_steps = 100, .residual = {1}}));
    Playground playground(*backend_, MakerOf<Aim>(1.0F), 3);
    playground.Follow(sac->policy(), Acting::kExploring);
    while (sac->wanted() > 0) {
      playground.Step([&](Transition step) {
        if (!told) step.state = {};
        Must(sac->Add(step));
      });
    }
    Must(sac->Learn([] { return false; }));
    results.push_back(Actions(sac->policy()));
    const std::vector<float> x = {1, 2, 3};
    ASSERT_OK(
        sac->Add({.robot = 9, .observation = x, .action = {x.data(), 1}}));
    Must(sac->Numbers());
    EXPECT_EQ(sac->figures().masked, 1);
  }
  EXPECT_TRUE(AllNear(results[0], results[1], 1e-3));
}

TEST_F(SacTest, AnyTrainedHeadKeepsItsActionsAndLearns) {
  const Graph stacked =
      New(Actor(3, 1), {.total_steps = 1, .residual = {1}})->policy();
  for (const Graph& policy :
       {Actor(3, 1), Actor(3, 1, {ActivationLayer("tanh")}),
        Actor(3, 2, {{"sample_and_squash"}}),
        Actor(3, 1, {SampleLayer("gaussian")}),
        Actor(3, 1, {SampleLayer("squashed_gaussian")}),
        Actor(3, 1, {{"reshape", {{"shape", std::vector<double>{1, 1}}}}}),
        Chain({1, 3}, {{"flat"}, {"standardize"}, DenseLayer(1)}), stacked}) {
    SCOPED_TRACE(policy.nodes().back().layer->type());
    const auto sac = New(policy, Brief(Within(50, 400, false)));
    const std::vector<float> before = Actions(policy);
    EXPECT_TRUE(AllNear(Actions(sac->policy()), before, 1e-5));
    Train(*sac, MakerOf<Aim>(0.5F), 400);
    EXPECT_FALSE(AllNear(Actions(sac->policy()), before, 1e-6));
  }
}

TEST_F(SacTest, ExploringActionsKeepToTheBoundsAndToTheGivenNoise) {
  for (const bool untrained : {true, false}) {
    Settings settings{.total_steps = 1,
                      .action_min = {-0.5},
                      .action_max = {3},
                      .untrained = untrained};
    for (const double noise : {0.001, 5.0}) {
      settings.noise = noise;
      Playground playground(*backend_, MakerOf<Aim>(0.0F), 1);
      playground.Follow(New(Actor(3, 1), settings)->policy(),
                        Acting::kExploring);
      std::vector<float> actions;  // For one observation.
      for (int i = 0; i < 5; ++i) {
        playground.Step(
            [&](const Transition& step) { actions.push_back(step.action[0]); });
      }
      const auto [least, most] = std::ranges::minmax(actions);
      EXPECT_GE(least, -0.5);
      EXPECT_LE(most, 3);
      EXPECT_EQ(most - least < 0.02, noise < 1);
    }
  }
}

Graph CriticOf(const std::vector<GraphDraft::Input>& inputs) {
  GraphDraft draft{.inputs = inputs};
  MlpSpec spec{.hidden = {8}, .outputs = 2};
  std::vector<std::string> names;
  for (const GraphDraft::Input& input : inputs) {
    names.push_back(input.name);
    spec.inputs += input.shape[0];
  }
  draft.outputs = {
      {"q",
       AddMlp(draft, "q", AddLayer(draft, "all", "concat", {}, names), spec)}};
  return Must(draft.Build());
}

TEST_F(SacTest, OnlyACriticOfActionsIsKept) {
  const Graph policy = Actor(3, 1, {ActivationLayer("tanh")});
  Settings settings{.total_steps = 1};
  settings.critic = CriticOf({{"input", {3}}, {"action", {1}}});
  EXPECT_THAT(New(policy, settings)->notices(), Contains(HasSubstr("kept")));
  settings.critic = CriticOf({{"input", {3}}});
  EXPECT_THAT(New(policy, settings)->notices(), Contains(HasSubstr("unused")));
}

TEST_F(SacTest, AResumedJobGoesOnWithTheSameBits) {
  Settings kept{.total_steps = 1000};
  kept.critic = CriticOf({{"input", {3}}, {"action", {1}}});
  for (Settings settings : {Within(2, 1000, true), kept,
                            Settings{.total_steps = 1000, .residual = {1}}}) {
    settings = Brief(settings);
    settings.updates_per_step = 0.25;
    settings.steps_per_round = 300;
    const auto first = New(Actor(3, 1, {ActivationLayer("tanh")}), settings);
    const Graph acting = first->policy();
    const auto play = [&](uint64_t seed, auto take) {
      Playground playground(*backend_, MakerOf<Aim>(0.5F), 1, seed);
      playground.Follow(acting, Acting::kExploring);
      for (int i = 0; i < 300; ++i) playground.Step(take);
    };
    const auto round = [&](Algorithm& sac, uint64_t seed) {
      play(seed, [&](const Transition& step) { Must(sac.Add(step)); });
      ASSERT_EQ(sac.wanted(), 0);
      // It stops after each update.
      while (!Must(sac.Learn([] { return true; }))) ASSERT_EQ(sac.wanted(), 0);
    };
    round(*first, 1);
    Start start{first->policy(), Must(first->Numbers()), first->revision()};
    settings.untrained = false;
    const auto second = Must(NewSac(*backend_, start, settings));
    play(1, [&](const Transition& step) { Must(second->Restore(step)); });
    EXPECT_EQ(second->wanted(), 300);
    round(*first, 2);
    round(*second, 2);
    EXPECT_EQ(second->revision(), 2);
    EXPECT_TRUE(SameBits(Must(second->Numbers()), Must(first->Numbers())));
    EXPECT_TRUE(SameBits(Actions(second->policy()), Actions(first->policy())));

    Start later = start;
    ++later.numbers[3];
    EXPECT_TRUE(IsError(NewSac(*backend_, later, settings).status(),
                        absl::StatusCode::kFailedPrecondition,
                        {"version 2", "upgrade"}));
    start.numbers.pop_back();
    EXPECT_TRUE(IsError(NewSac(*backend_, start, settings).status(),
                        absl::StatusCode::kDataLoss));
  }
}

TEST_F(SacTest, WhatCannotBeLearnedIsRefusedWithARemedy) {
  const Settings bounded = Within(1, 100, false);
  EXPECT_TRUE(IsInvalid(Refusal(Actor(3, 1), {.total_steps = 1}),
                        {"bounds", "--action-min"}));
  EXPECT_TRUE(IsInvalid(Refusal(Chain({3}, {GruLayer(2)}), bounded),
                        {"memory", "--residual"}));
  for (const LayerSpec& end :
       {ActivationLayer("softmax"), SampleLayer("categorical")}) {
    EXPECT_TRUE(IsInvalid(Refusal(Actor(3, 2, {end}), {.total_steps = 1}),
                          {"discrete", "ppo"}));
  }
  EXPECT_TRUE(
      IsInvalid(Refusal(Actor(3, 1), {.total_steps = 1, .discrete = true}),
                {"discrete", "ppo"}));
  EXPECT_TRUE(
      IsInvalid(Refusal(Actor(3, 3), {.total_steps = 1, .residual = {1, 1}}),
                {"--residual has 2"}));
  EXPECT_TRUE(
      IsInvalid(Refusal(Actor(3, 1), {.total_steps = 1, .residual = {0}}),
                {"--residual"}));
  EXPECT_TRUE(IsInvalid(Refusal(Chain({3}, {ActivationLayer("tanh")}), bounded),
                        {"nothing is left"}));
  const std::vector<float> x = {1, 2};
  EXPECT_TRUE(
      IsInvalid(New(Actor(3, 2), bounded)->Add({.observation = x, .action = x}),
                {"takes 3 values"}));
}

TEST_F(SacTest, BuffersCountAgainstTheLimit) {
  Settings settings = Within(1, 1'000'000, true);
  settings.max_bytes = 8 << 20;
  const auto sac = New(Actor(3, 1), settings);
  EXPECT_LE(sac->bytes(), settings.max_bytes);
  EXPECT_GT(sac->bytes(), sac->remembers() * 9 * 4);
  EXPECT_THAT(sac->notices(), Contains(HasSubstr("keeps only")));
  settings.buffer_steps = 1'000'000;
  EXPECT_TRUE(IsError(Refusal(Actor(3, 1), settings),
                      absl::StatusCode::kResourceExhausted,
                      {"--buffer-steps"}));
}

TEST_F(SacTest, DivergenceLeavesTheLastGoodPolicy) {
  for (const double rate : {1e4, 1e30}) {
    Settings settings = Brief(Within(1, 1000, true));
    settings.learning_rate = rate;
    const auto sac = New(Actor(3, 1), settings);
    const std::vector<float> before = Actions(sac->policy());
    const std::vector<float> x = {1, 2, 3};
    EXPECT_TRUE(IsError(
        sac->Add({.observation = x, .action = {x.data(), 1}, .reward = 1e30F}),
        absl::StatusCode::kOutOfRange, {"reward"}));
    Playground playground(*backend_, MakerOf<Aim>(0.5F), 1);
    playground.Follow(sac->policy(), Acting::kExploring);
    while (sac->wanted() > 0)
      playground.Step([&](const Transition& step) { Must(sac->Add(step)); });
    EXPECT_TRUE(IsError(sac->Learn([] { return false; }).status(),
                        absl::StatusCode::kOutOfRange, {"diverged"}));
    EXPECT_TRUE(SameBits(Actions(sac->policy()), before));
  }
}

TEST_F(SacTest, BrokenReadingsAreMaskedAndAFloodIsNotOwedForEver) {
  const auto sac = New(Actor(3, 1), Brief(Within(1, 1000, true)));
  EXPECT_TRUE(Must(sac->Learn([] { return false; })));  // With nothing.
  for (const float broken : {NAN, INFINITY, 1e30F}) {
    const std::vector<float> x = {1, broken, 3};
    ASSERT_OK(sac->Add({.observation = x, .action = {x.data(), 1}}));
  }
  EXPECT_EQ(sac->figures().masked, 3);
  const std::vector<float> x = {1, 2, 3};
  for (int i = 0; i < 40'000; ++i) {
    ASSERT_OK(sac->Add(
        {.observation = x, .action = {x.data(), 1}, .terminated = true}));
  }
  while (sac->wanted() == 0) Must(sac->Learn([] { return false; }));
  EXPECT_LT(sac->figures().updates, 2000);
  EXPECT_FALSE(FindNonFinite(Actions(sac->policy())));
}

}  // namespace
}  // namespace reflexd::learn::sac_test
