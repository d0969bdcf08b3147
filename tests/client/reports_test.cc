#include "client/cpp/reports.h"

#include <cmath>

#include "tests/support/testing.h"

namespace reflexd::client {
namespace {

using testing::ElementsAre;

// Two robots, each with an observation of two values and an action of one.
class ReportsTest : public testing::Test {
 protected:
  ReportsTest() { request_.add_inputs()->mutable_values()->Resize(4, 0); }

  // Version 0 is a refused row.
  void Step(uint64_t first_version, uint64_t second_version) {
    request_.mutable_resets()->Resize(2, false);
    for (int row = 0; row < 2; ++row) request_.set_resets(row, step_ == 0);
    rows_ = {{.step = step_, .version = first_version},
             {.step = step_, .version = second_version}};
    ++step_;
    reports_.OnStep(rows_, request_);
  }
  absl::Status Add(const Outcomes& outcomes) {
    return reports_.Add(outcomes, rows_, {0.0F, 0.0F}, request_);
  }

  reflex::v1::EvaluateStepRequest request_;

 private:
  Reports reports_{2};
  std::vector<RowInfo> rows_;
  uint64_t step_ = 0;
};

TEST_F(ReportsTest, ARefusedRowKeepsItsReportAndItsEpisode) {
  Step(1, 1);
  Must(Add({.rewards = {1, 10}}));
  Step(1, 0);
  Must(Add({.rewards = {2, 20}, .executed = {5, NAN}}));
  ASSERT_EQ(request_.reports_size(), 2);
  EXPECT_THAT(request_.reports(0).versions(), ElementsAre(0, 1));
  EXPECT_THAT(request_.reports(1).versions(), ElementsAre(1, 0));
  Step(2, 1);
  Must(Add({.rewards = {4, 40}, .terminated = {1, 0}, .truncated = {0, 1}}));
  ASSERT_EQ(request_.reports_size(), 1);
  std::vector<std::tuple<double, uint64_t, bool>> episodes;
  for (const auto& episode : request_.reports(0).episodes())
    episodes.emplace_back(episode.total_reward(), episode.steps(),
                          episode.mixed());
  EXPECT_THAT(episodes, ElementsAre(testing::FieldsAre(7, 3, true),
                                    testing::FieldsAre(50, 2, false)));
}

TEST_F(ReportsTest, OnlyTheRowsThatEndSendAFinalObservation) {
  Step(1, 1);
  const std::vector<float> finals = {NAN, NAN, 3, 4};
  const auto add = [&](absl::Span<const uint8_t> ends, size_t values) {
    return Add({.rewards = {0, 0},
                .terminated = ends,
                .final_observations = {{.values = {finals.data(), values}}}});
  };
  EXPECT_TRUE(absl::IsInvalidArgument(add({1, 0}, 4)));
  EXPECT_TRUE(absl::IsInvalidArgument(add({0, 1}, 3)));
  EXPECT_TRUE(absl::IsInvalidArgument(add({1}, 4)));
  Must(add({0, 1}, 4));
  ASSERT_EQ(request_.reports_size(), 1);
  EXPECT_THAT(request_.reports(0).final_observations(0).values(),
              ElementsAre(3, 4));
}

}  // namespace
}  // namespace reflexd::client
