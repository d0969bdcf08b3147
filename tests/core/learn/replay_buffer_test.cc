#include "core/learn/replay_buffer.h"

#include <array>
#include <set>

#include "tests/support/testing.h"

namespace reflexd::learn::replay_test {
namespace {

// An observation, a reward, a discount and a successor.
using ReplayRow = std::array<float, 4>;

// Steps are named by their observation, and their usual reward is 1.
class ReplayBufferTest : public testing::Test {
 protected:
  void Add(float observation, Transition step = {.follows = true},
           std::vector<float> next = {}) {
    step.observation = step.action = {&observation, 1};
    step.next_observation = next;
    if (step.reward == 0) step.reward = 1;
    replay_.Add(step);
  }

  ReplayBatch Draw(int64_t rows) {
    Random random(1);
    ReplayBatch batch;
    replay_.Draw(rows, random, batch);
    return batch;
  }

  std::set<ReplayRow> Rows() {
    const ReplayBatch batch = Draw(1000);
    std::set<ReplayRow> rows;
    for (size_t i = 0; i < batch.rewards.size(); ++i) {
      rows.insert({batch.observations.values[i], batch.rewards[i],
                   batch.discounts[i], batch.successors.values[i]});
    }
    return rows;
  }

  ReplayBuffer replay_{{.features = 1,
                        .actions = 1,
                        .own_rows = 8,
                        .shown_rows = 8,
                        .episodes = 4,
                        .horizon = 2,
                        .gamma = 0.5}};
};

using testing::_;
using testing::ElementsAre;

TEST_F(ReplayBufferTest, OnlyATrueEndHasNoValueAfterIt) {
  Add(1, {});
  Add(11, {.robot = 1});
  Add(2);
  Add(12, {.robot = 1, .follows = true, .truncated = true}, {13});
  Add(3, {.follows = true, .terminated = true}, {4});
  EXPECT_THAT(Rows(),
              ElementsAre(ReplayRow{1, 1.5, 0.25, 3}, ElementsAre(2, 1.5, 0, _),
                          ElementsAre(3, 1, 0, _), ReplayRow{11, 1.5, 0.25, 13},
                          ReplayRow{12, 1, 0.5, 13}));
  EXPECT_EQ(replay_.masked(), 0);
}

TEST_F(ReplayBufferTest,
       AStepWithoutASuccessorIsMaskedAndOthersBootstrapFromIt) {
  Add(1, {});
  Add(2, {.follows = true, .truncated = true});
  Add(11, {});
  Add(12);
  Add(21, {});  // The robot has skipped some steps.
  EXPECT_THAT(Rows(),
              ElementsAre(ReplayRow{1, 1, 0.5, 2}, ReplayRow{11, 1, 0.5, 12}));
  EXPECT_EQ(replay_.masked(), 2);
}

TEST_F(ReplayBufferTest, RewardsThatJumpGiveRowsOfOneStep) {
  Add(1, {.reward = 5});
  Add(2, {.follows = true, .reward = -5});
  Add(3, {.follows = true, .reward = 4});
  EXPECT_THAT(Rows(),
              ElementsAre(ReplayRow{1, 5, 0.5, 2}, ReplayRow{2, -5, 0.5, 3}));
}

TEST_F(ReplayBufferTest, ThePolicyGetsNoCreditForARescue) {
  Add(1, {});
  Add(2, {.follows = true, .truncated = true, .overridden = true}, {3});
  EXPECT_THAT(Rows(),
              ElementsAre(ReplayRow{1, 1, 0.5, 2}, ReplayRow{2, 1, 0.5, 3}));
}

TEST_F(ReplayBufferTest, WhatAPersonShowedOutlastsTheRestAndFillsHalfOfABatch) {
  for (const float x : {-1, -2})
    Add(x, {.terminated = true, .demonstrated = true});
  for (const float x : {-3, -4})
    Add(x, {.terminated = true, .overridden = true});
  for (int i = 1; i <= 20; ++i)
    Add(static_cast<float>(i), {.terminated = true});
  const auto is_shown = [](float x) { return x < 0; };
  EXPECT_EQ(std::ranges::count_if(Draw(8).observations.values, is_shown), 4);
  EXPECT_EQ(std::ranges::count_if(Draw(100).observations.values, is_shown), 4);
  for (const ReplayRow& row : Rows()) EXPECT_TRUE(row[0] < 0 || row[0] > 12);
}

TEST_F(ReplayBufferTest, RobotsThatVanishAreCutOff) {
  for (uint64_t robot = 0; robot < 100; ++robot) Add(1, {.robot = robot});
  EXPECT_TRUE(replay_.empty());
  EXPECT_GE(replay_.masked(), 96);
}

}  // namespace
}  // namespace reflexd::learn::replay_test
