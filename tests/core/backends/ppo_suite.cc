#include <fstream>
#include <nlohmann/json.hpp>

#include "core/formats/json.h"
#include "core/learn/ppo_tuning.h"
#include "tests/core/backends/backend_suite.h"

namespace reflexd {
namespace {

void AddRecorded(learn::Algorithm& ppo, const nlohmann::json& step) {
  const std::vector<float> observation = step.at("observation");
  const std::vector<float> final_observation = step.at("final");
  const std::string end = step.at("end");
  Must(ppo.Add({.robot = step.at("robot"),
                .follows = step.at("step") != 0,
                .starts_episode = step.at("step") == 0,
                .revision = step.at("revision"),
                .step_key = step.at("key"),
                .observation = observation,
                .next_observation = final_observation,
                .reward = step.at("reward"),
                .terminated = end == "terminated",
                .truncated = end == "truncated" || end == "final",
                .overridden = step.at("overridden")}));
}

// tests/data/record_ppo.py has the same settings.
std::unique_ptr<learn::Algorithm> RecordedPpo(Backend& backend,
                                              const nlohmann::json& recorded) {
  const Graph policy = Must(ReadJson(recorded.at("policy").dump())).graph;
  const learn::Settings settings{
      .total_steps = 1'000'000'000'000,
      .gamma = 0.9,
      .learning_rate = 0.02,
      .batch_size = 32,
      .steps_per_round = 32,
      .epochs = 3,
      .gae_lambda = 0.8,
      .clip_range = 0.2,
      .entropy_weight = 0.01,
      .critic = Must(ReadJson(recorded.at("critic").dump())).graph};
  learn::PpoTuning tuning = learn::PpoTuning::Of(settings, policy);
  tuning.warm_up_rounds = 0;
  tuning.adam_epsilon = 1e-3;
  tuning.target_divergence = 1000;  // So that the rate stays as it is.
  return Must(learn::NewTunedPpo(backend, {policy}, settings, tuning));
}

TEST_P(BackendTest, TwoRoundsOfPpoMatchPyTorch) {
  const auto file = nlohmann::json::parse(
      std::ifstream(SourcePath("tests/data/torch_ppo.json")));
  ASSERT_EQ(file.at("cases").size(), 4);
  for (const nlohmann::json& recorded : file.at("cases")) {
    SCOPED_TRACE(recorded.at("name").dump());
    const auto ppo = RecordedPpo(*backend_, recorded);
    for (const nlohmann::json& round : recorded.at("rounds")) {
      for (const nlohmann::json& step : round.at("transitions"))
        AddRecorded(*ppo, step);
      ASSERT_TRUE(Must(ppo->Learn([] { return false; })));
      const learn::Figures figures = ppo->figures();
      std::vector<float> actual;
      for (const double figure : {figures.policy_loss, figures.critic_loss,
                                  figures.gradient_norm, figures.entropy}) {
        actual.push_back(static_cast<float>(figure));
      }
      EXPECT_TRUE(
          AllNear(actual, round.at("figures").get<std::vector<float>>(), 1e-4));
      for (const Node& node : ppo->policy().nodes()) {
        for (const Parameter& parameter : node.parameters) {
          const std::string name = node.name + "." + parameter.name;
          const std::vector<float> expected = round.at("weights").at(name);
          EXPECT_TRUE(AllNear(parameter.tensor->values, expected, 1e-4))
              << name;
        }
      }
    }
  }
}

}  // namespace
}  // namespace reflexd
