#include <algorithm>
#include <cmath>

#include "core/base/status.h"
#include "core/cpu/cpu_backend.h"
#include "core/formats/json.h"
#include "core/learn/rollout.h"
#include "core/learn/untrained.h"
#include "tests/core/backends/layer_cases.h"
#include "tests/support/graphs.h"
#include "tests/support/playground.h"
#include "tests/support/sanitizers.h"
#include "tests/support/testing.h"

namespace reflexd::learn::ppo_test {
namespace {

using absl::StatusCode;
using gym::MakerOf;

Graph Stack(int inputs, const std::string& layers) {
  return Described(absl::StrFormat(
      R"("inputs": [{"shape": [%d]}], "layers": [%s])", inputs, layers));
}

// Too small to be taken for untrained, unless the settings say so.
Graph Mlp(int inputs, int outputs, const std::string& more = "") {
  return Stack(inputs, absl::StrFormat(
                           R"({"type": "dense", "name": "first", "out": 16,
                               "activation": "tanh"},
                              {"type": "dense", "out": %d}%s)",
                           outputs, more));
}

Settings Bounded(int64_t steps = 100'000) {
  return {.total_steps = steps, .action_min = {-2}, .action_max = {2}};
}

Settings Discrete(int64_t steps = 100'000) {
  return {.total_steps = steps, .discrete = true, .untrained = true};
}

// It shows a target in its first step only, and pays in its last for an action
// near that. The best return is 0, and without a memory it is -1/3.
class Recall final : public gym::Environment {
 public:
  Recall(int steps, float unit) : steps_(steps), unit_(unit) {}

  void Reset(Random& random) override {
    target_ = random.Uniform(1);
    step_ = 0;
  }
  gym::Outcome Step(absl::Span<const float> action) override {
    if (++step_ < steps_) return {};
    const float error = action[0] - target_;
    return {.reward = -unit_ * error * error, .terminated = true};
  }
  std::vector<float> Observe() const override {
    return {step_ == 0 ? unit_ * target_ : 0};
  }

 private:
  int steps_;
  float unit_;  // Of observations and of rewards.
  float target_ = 0;
  int step_ = 0;
};

class PpoTest : public testing::Test {
 protected:
  std::unique_ptr<Algorithm> New(const Graph& policy,
                                 const Settings& settings) {
    return Must(NewPpo(*backend_, {policy}, settings));
  }

  absl::Status Refusal(const Graph& policy, const Settings& settings) {
    return NewPpo(*backend_, {policy}, settings).status();
  }

  // Returns the mean return after all of the settings' steps.
  double Learned(const Graph& policy, const Settings& settings,
                 const gym::EnvironmentMaker& make, int64_t robots) {
    const auto ppo = New(policy, settings);
    gym::Playground(*backend_, make, robots).Train(*ppo, settings.total_steps);
    EXPECT_EQ(ppo->figures().masked, 0);
    return gym::MeanReturn(*backend_, ppo->policy(), make, 50);
  }

  // One round of random steps by two robots.
  absl::Status RandomRound(Algorithm& ppo, float reward = 1) {
    int64_t size = 0;
    for (const Port& port : ppo.policy().inputs())
      size += ppo.policy().size(port.value);
    for (uint64_t i = 0; ppo.wanted() > 0; ++i) {
      const Tensor observation = RandomTensor({size}, random_);
      RETURN_IF_ERROR(ppo.Add({.robot = i % 2,
                               .follows = i >= 2,
                               .starts_episode = i < 2,
                               .revision = ppo.revision(),
                               .step_key = random_.Next(),
                               .observation = observation.values,
                               .reward = reward * random_.Uniform(1)}));
    }
    return ppo.Learn([] { return false; }).status();
  }

  std::unique_ptr<Backend> backend_ = Must(NewCpuBackend());
  Random random_{1};
};

TEST_F(PpoTest, BalancesTheCartPoleWithOneRobotOrMany) {
  SKIP_UNDER_A_SANITIZER();
  for (const int64_t robots : {1, 64}) {
    EXPECT_GT(
        Learned(Mlp(4, 2), Discrete(30'000), MakerOf<gym::CartPole>(), robots),
        150)  // Random actions get 22.
        << robots;
  }
}

TEST_F(PpoTest, LearnsInAnyUnits) {
  Settings settings = Bounded(12'000);
  settings.untrained = true;
  for (const float unit : {1e-3F, 1e6F}) {
    EXPECT_GT(Learned(Mlp(1, 1), settings, MakerOf<Recall>(1, unit), 8) / unit,
              -0.05);
  }
}

TEST_F(PpoTest, ARecurrentPolicyLearnsToRemember) {
  Settings settings = Bounded(30'000);
  settings.untrained = true;
  const Graph policy =
      Stack(1, R"({"type": "gru", "hidden": 8}, {"type": "dense", "out": 1})");
  EXPECT_GT(Learned(policy, settings, MakerOf<Recall>(3, 1.0F), 7), -0.12);
}

TEST_F(PpoTest, ATrainedPolicyWaitsForItsNewCritic) {
  const auto ppo = New(Mlp(3, 1), Bounded());
  const std::string before = WriteJson(ppo->policy());
  for (int round = 0; round < 4; ++round) ASSERT_OK(RandomRound(*ppo));
  EXPECT_EQ(WriteJson(ppo->policy()), before);
  EXPECT_GT(ppo->figures().critic_loss, 0);
  ASSERT_OK(RandomRound(*ppo));
  EXPECT_NE(WriteJson(ppo->policy()), before);
}

TEST_F(PpoTest, ThePolicyComesToRestWhileNothingHappens) {
  Settings settings = Discrete();
  settings.steps_per_round = 64;
  const auto ppo = New(Mlp(3, 2), settings);
  for (int round = 0; round < 20; ++round) ASSERT_OK(RandomRound(*ppo, 0));
  const std::string before = WriteJson(ppo->policy());
  ASSERT_OK(RandomRound(*ppo, 0));
  EXPECT_EQ(WriteJson(ppo->policy()), before);
  ASSERT_OK(RandomRound(*ppo));
  EXPECT_NE(WriteJson(ppo->policy()), before);
}

TEST_F(PpoTest, ResumingAndPausingChangeNoBit) {
  Settings settings = Bounded();
  settings.untrained = true;
  settings.steps_per_round = 100;
  const Graph policy =
      Stack(1, R"({"type": "lstm", "hidden": 4}, {"type": "dense", "out": 1})");
  const auto first = New(policy, settings);
  gym::Playground playground(*backend_, MakerOf<Recall>(2, 1.0F), 5);
  playground.Train(*first, 300);
  const Start start{first->policy(), Must(first->Numbers()), first->revision()};
  const auto second = Must(NewPpo(*backend_, start, settings));

  playground.Follow(first->policy(), Acting::kExploring, first->revision());
  while (first->wanted() > 0) {
    playground.Step([&](const Transition& step) {
      Must(first->Add(step));
      Must(second->Add(step));
    });
  }
  ASSERT_TRUE(Must(first->Learn([] { return false; })));
  int pauses = 0;
  while (!Must(second->Learn([] { return true; }))) ++pauses;
  EXPECT_GT(pauses, 4);
  EXPECT_EQ(second->revision(), 4);
  EXPECT_EQ(WriteJson(second->policy()), WriteJson(first->policy()));
  EXPECT_TRUE(SameBits(Must(second->Numbers()), Must(first->Numbers())));

  Start later = start;
  ++later.numbers[3];
  EXPECT_TRUE(IsError(NewPpo(*backend_, later, settings).status(),
                      StatusCode::kFailedPrecondition,
                      {"version 2", "upgrade"}));
  for (const size_t kept : {size_t{3}, size_t{14}, start.numbers.size() - 1}) {
    Start cut = start;
    cut.numbers.resize(kept);
    EXPECT_TRUE(IsError(NewPpo(*backend_, cut, settings).status(),
                        StatusCode::kDataLoss));
  }
}

// The learner repeats each step from its key, so it needs no states but the
// first of each revision. Those that the robots really had must agree.
TEST_F(PpoTest, RecomputesStatesThatHoldTheSampledAction) {
  const Graph policy = Described(R"(
      "inputs": [{"shape": [3]}],
      "states": [{"name": "last", "shape": [1], "next": "action"}],
      "layers": [{"type": "concat", "inputs": ["input", "last"]},
                 {"type": "gru", "hidden": 4},
                 {"type": "dense", "name": "action", "out": 1,
                  "activation": "tanh"}])");
  Settings settings = Bounded();
  settings.untrained = true;
  settings.steps_per_round = 150;
  const auto told = New(policy, settings);
  const auto untold = New(policy, settings);
  gym::Playground playground(*backend_, MakerOf<gym::Pendulum>(), 3);
  playground.Follow(told->policy(), Acting::kExploring);
  while (told->wanted() > 0) {
    playground.Step([&](Transition step) {
      Must(told->Add(step));
      step.state = {};
      Must(untold->Add(step));
    });
  }
  for (Algorithm* ppo : {told.get(), untold.get()})
    ASSERT_TRUE(Must(ppo->Learn([] { return false; })));
  EXPECT_EQ(untold->figures().masked, 0);
  EXPECT_NEAR(untold->figures().critic_loss, told->figures().critic_loss, 1e-3);
  EXPECT_NEAR(untold->figures().policy_loss, told->figures().policy_loss, 1e-3);
}

TEST_F(PpoTest, MasksRowsThatAreOldOrOverridden) {
  Settings settings = Bounded();
  settings.steps_per_round = 16;
  const auto ppo = New(Mlp(1, 1), settings);
  for (int round = 0; round < 6; ++round) ASSERT_OK(RandomRound(*ppo));
  const std::vector<float> observation = {1};
  const auto masks = [&](uint64_t revision, bool overridden) {
    const int64_t before = ppo->figures().masked;
    Must(ppo->Add({.robot = 9,
                   .revision = revision,
                   .observation = observation,
                   .overridden = overridden}));
    return ppo->figures().masked > before;
  };
  EXPECT_FALSE(masks(6, false));
  EXPECT_FALSE(masks(2, false));
  EXPECT_TRUE(masks(1, false));
  EXPECT_TRUE(masks(7, false));
  EXPECT_TRUE(masks(6, true));
  EXPECT_EQ(ppo->wanted(), 14);
  EXPECT_TRUE(IsInvalid(ppo->Add({}), {"does not fit"}));
}

// Robots come and go, skip steps, lag and are overridden, also during rounds.
TEST_F(PpoTest, TakesAnyTraffic) {
  Settings settings = Discrete();
  settings.steps_per_round = 40;
  settings.epochs = 1;
  const auto ppo = New(
      Stack(2, R"({"type": "gru", "hidden": 3}, {"type": "dense", "out": 3})"),
      settings);
  const auto one_in = [&](int n) { return random_.Below(n) == 0; };
  for (int i = 0; i < 6000; ++i) {
    const Tensor values = RandomTensor({3}, random_);
    const absl::Span<const float> all = values.values;
    ASSERT_OK(ppo->Add(
        {.robot = static_cast<uint64_t>(random_.Below(one_in(9) ? 500 : 3)),
         .follows = !one_in(20),
         .starts_episode = one_in(15),
         .revision = ppo->revision() - (one_in(9) ? random_.Below(7) : 0),
         .step_key = random_.Next(),
         .state = all.first(one_in(3) ? 3 : 0),
         .observation = all.first(2),
         .next_observation = all.last(one_in(2) ? 2 : 0),
         .reward = all[0],
         .terminated = one_in(30),
         .truncated = one_in(30),
         .overridden = one_in(20)}));
    if (one_in(500) || (ppo->wanted() == 0 && one_in(8)))
      Must(ppo->Learn([&] { return one_in(2); }));
  }
  EXPECT_GT(ppo->revision(), 30);
  EXPECT_GT(ppo->figures().masked, 500);
  EXPECT_LT(ppo->figures().masked, 5000);
  EXPECT_FALSE(FindNonFinite(Must(ppo->Numbers())));
}

TEST_F(PpoTest, RoundsGrowWithTheRobots) {
  const auto ppo = New(Mlp(1, 1), Bounded(100'000'000));
  const std::vector<float> observation = {1};
  int64_t steps = 0;
  for (; ppo->wanted() > 0; ++steps) {
    Must(ppo->Add({.robot = static_cast<uint64_t>(steps % 4096),
                   .follows = true,
                   .observation = observation}));
  }
  EXPECT_EQ(steps, 32 * 4096);
}

TEST_F(PpoTest, HugeRewardsAndDivergenceLeaveTheLastGoodPolicy) {
  EXPECT_TRUE(IsError(RandomRound(*New(Mlp(3, 1), Bounded()), 1e30F),
                      StatusCode::kOutOfRange, {"reward"}));
  for (const double rate : {1e3, 1e30}) {
    Settings settings = Bounded();
    settings.untrained = true;
    settings.learning_rate = rate;
    const auto ppo = New(Mlp(3, 1), settings);
    absl::Status status;
    while (status.ok() && ppo->revision() < 10) status = RandomRound(*ppo);
    EXPECT_TRUE(IsError(status, StatusCode::kOutOfRange, {"--learning-rate"}));
    EXPECT_LT(
        gym::MeanReturn(*backend_, ppo->policy(), MakerOf<gym::Pendulum>(), 2),
        0);
  }
}

TEST_F(PpoTest, StaysWithinItsMemory) {
  Settings settings = Bounded(100'000'000);
  for (const int64_t limit : {400'000, 3'000'000}) {
    settings.max_bytes = limit;
    const auto ppo = New(Mlp(30, 2), settings);
    EXPECT_LE(ppo->bytes(), limit);
    EXPECT_GT(ppo->bytes(), limit / 2);
    EXPECT_OK(RandomRound(*ppo));
  }
  settings.steps_per_round = 1'000'000;
  EXPECT_TRUE(IsError(Refusal(Mlp(30, 2), settings),
                      StatusCode::kResourceExhausted, {"--steps-per-round"}));
  settings.max_bytes = 1000;
  EXPECT_TRUE(
      IsError(Refusal(Mlp(30, 2), settings), StatusCode::kResourceExhausted));
}

TEST_F(PpoTest, RefusesWhatItCannotLearn) {
  const Settings none{.total_steps = 1000};
  const std::string argmax = R"(, {"type": "reduce", "method": "argmax"})";
  const auto then = [](const std::string& function) {
    return R"(, {"type": "activation", "function": ")" + function + R"("})";
  };
  EXPECT_TRUE(IsInvalid(Refusal(Mlp(3, 2), none), {"--action-min"}));
  EXPECT_TRUE(
      IsInvalid(Refusal(Mlp(3, 2, then("softmax")), none), {"--discrete"}));
  EXPECT_TRUE(IsInvalid(Refusal(Mlp(3, 1), Discrete()), {"two choices"}));
  EXPECT_TRUE(IsInvalid(Refusal(Mlp(3, 2, argmax), Bounded()), {"a choice"}));
  EXPECT_TRUE(
      IsInvalid(Refusal(Mlp(3, 2, then("round")), Bounded()), {"no gradient"}));
  EXPECT_TRUE(IsInvalid(Refusal(Stack(3, R"({"type": "flat"})"), Bounded()),
                        {"no gradient"}));
  Settings settings = Bounded();
  settings.action_min = {3, 3, 3};
  settings.action_max = {4};
  EXPECT_TRUE(IsInvalid(Refusal(Mlp(3, 2), settings), {"has 3 values"}));
  EXPECT_TRUE(
      IsInvalid(Refusal(Mlp(3, 3, then("tanh")), settings), {"no room"}));
  settings = Bounded();
  settings.frozen = {"absent"};
  EXPECT_TRUE(IsInvalid(Refusal(Mlp(3, 2), settings), {"absent"}));
}

TEST_F(PpoTest, EachKindOfHeadKeepsItsPlainActionsAndLearns) {
  for (const std::string head : {
           R"({"type": "bound", "parameters": {"lower": -0.1, "upper": 0.2}})",
           R"({"type": "activation", "function": "tanh"},
              {"type": "unscale", "parameters": {"min": 1, "max": 5}})",
           R"({"type": "reshape", "shape": [2, 2], "activation": "tanh"})",
           R"({"type": "sample_and_squash"})",
           R"({"type": "activation", "name": "x"},
              {"type": "reduce", "name": "a", "method": "argmax", "keep_axes": true},
              {"type": "slice", "inputs": ["x"], "start": 1, "count": 2},
              {"type": "reduce", "name": "b", "method": "argmax", "keep_axes": true},
              {"type": "concat", "inputs": ["a", "b"]})",
           R"({"type": "activation", "name": "x"},
              {"type": "noise", "name": "n", "inputs": [], "shape": [4],
               "distribution": "normal"},
              {"type": "add", "inputs": ["x", "n"], "activation": "tanh"})",
           R"({"type": "sample", "distribution": "gaussian"})",
           R"({"type": "activation", "function": "softmax"},
              {"type": "reduce", "method": "argmax", "keep_axes": true})",
           R"({"type": "reshape", "shape": [2, 2]},
              {"type": "reduce", "method": "argmax"})",
       }) {
    SCOPED_TRACE(head);
    const Graph policy = Mlp(3, 4, ", " + head);
    const auto ppo =
        New(policy,
            {.total_steps = 200, .steps_per_round = 32, .frozen = {"first"}});
    const std::vector<Tensor> inputs = RandomInputs(policy, 1, 20, random_);
    const Tensor expected = RunReference(policy, inputs)[0];
    EXPECT_EQ(RunReference(ppo->policy(), inputs)[0], expected);
    const std::string before = WriteJson(ppo->policy());
    for (int round = 0; round < 2; ++round) ASSERT_OK(RandomRound(*ppo));
    EXPECT_NE(WriteJson(ppo->policy()), before);
    EXPECT_TRUE(SameBits(ppo->policy().nodes()[0].parameter(0),
                         policy.nodes()[0].parameter(0)));
  }
}

TEST_F(PpoTest, AnUntrainedPolicyExploresAllOfItsBoundsAndNoMore) {
  const Settings settings{.total_steps = 1000,
                          .action_min = {100},
                          .action_max = {120},
                          .untrained = true};
  for (const std::string head :
       {"", R"(, {"type": "activation", "function": "tanh"})"}) {
    gym::Playground playground(*backend_, MakerOf<gym::Pendulum>(), 500);
    playground.Follow(New(Mlp(3, 1, head), settings)->policy(),
                      Acting::kExploring);
    std::vector<float> actions;
    playground.Step(
        [&](const Transition& step) { actions.push_back(step.action[0]); });
    EXPECT_THAT(std::ranges::min(actions),
                testing::AllOf(testing::Ge(100), testing::Lt(104)));
    EXPECT_THAT(std::ranges::max(actions),
                testing::AllOf(testing::Gt(116), testing::Le(120)));
  }
}

TEST_F(PpoTest, TakesSeveralInputsAndReadsAnImageThroughThePolicy) {
  const Graph policy = Described(R"(
      "inputs": [{"name": "image", "shape": [24, 24, 2]},
                 {"name": "joints", "shape": [3]}],
      "layers": [{"type": "convolution", "filters": 2, "kernel": 8, "stride": 8},
                 {"type": "flat", "name": "seen"},
                 {"type": "concat", "inputs": ["seen", "joints"]},
                 {"type": "dense", "out": 2}])");
  Settings settings = Discrete();
  settings.steps_per_round = 32;
  const auto ppo = New(policy, settings);
  ASSERT_OK(RandomRound(*ppo));
  EXPECT_GT(ppo->figures().gradient_norm, 0);
  // A critic of the pixels themselves would have 70,000 weights.
  EXPECT_LT(Must(ppo->Numbers()).size(), 30'000);
}

TEST_F(PpoTest, SaysWhyItDropsACritic) {
  Settings settings = Bounded();
  settings.noise = 0.1;
  settings.critic = Mlp(3, 1);
  EXPECT_THAT(New(Mlp(3, 2), settings)->notices(), testing::IsEmpty());
  settings.critic = Mlp(5, 1);
  EXPECT_THAT(New(Mlp(3, 2), settings)->notices(),
              testing::ElementsAre(testing::HasSubstr("does not see")));
}

TEST(LooksUntrained, TellsDrawnWeightsFromLearnedOnes) {
  const Graph drawn = Stack(
      4, R"({"type": "dense", "out": 64}, {"type": "gru", "hidden": 16})");
  EXPECT_TRUE(LooksUntrained(drawn));
  EXPECT_FALSE(LooksUntrained(Mlp(3, 1)));
  const Node& first = drawn.nodes()[0];
  std::vector<float> weights = first.parameters[0].tensor->values;
  weights[7] = 0.51F;
  EXPECT_FALSE(LooksUntrained(Must(drawn.WithNode(
      0, first.layer, {weights, first.parameters[1].tensor->values}))));
}

TEST(Rollout, EachKindOfEndHasItsOwnFuture) {
  Rollout rollout({.observation_size = 1, .capacity = 32});
  Rollout next = rollout;
  const auto add = [&](Transition step, float value) {
    step.observation = {&value, 1};
    step.reward = 1;
    rollout.Add(step, /*is_known=*/true);
  };
  const std::vector<float> final_observation = {40};
  add({.robot = 1}, 10);
  add({.robot = 2, .terminated = true}, 10);
  add({.robot = 3, .truncated = true}, 10);
  add({.robot = 4, .next_observation = final_observation, .truncated = true},
      10);
  add({.robot = 5}, 10);                 // It vanishes.
  add({.robot = 1, .revision = 1}, 10);  // The first one's successor is lost.
  add({.robot = 1, .follows = true, .revision = 1}, 20);
  rollout.PassOn(/*oldest_revision=*/1, next);
  for (int64_t row = 0; row < rollout.size(); ++row)
    rollout.rows[row].value = rollout.observations[row][0];
  EstimateAdvantages(0.5, 1, absl::MakeSpan(rollout.rows));
  std::vector<float> advantages;
  for (const Rollout::Row& row : rollout.rows)
    advantages.push_back(row.advantage);
  EXPECT_THAT(advantages, testing::ElementsAre(-4, -9, -4, 11, 0, -4, 1, 0));
  ASSERT_EQ(next.size(), 1);
  EXPECT_EQ(next.observations[0][0], 20);
}

}  // namespace
}  // namespace reflexd::learn::ppo_test
