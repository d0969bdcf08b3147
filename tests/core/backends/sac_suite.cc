// SAC on every backend.

#include <fstream>
#include <nlohmann/json.hpp>

#include "core/learn/mlp.h"
#include "core/learn/sac_update.h"
#include "core/plan/reference.h"
#include "tests/core/backends/backend_suite.h"
#include "tests/support/graphs.h"
#include "tests/support/testing.h"

namespace reflexd::learn::sac {
namespace {

Graph RecordedActor() {
  GraphDraft draft{.inputs = {{"input", {4}}}};
  const std::string hidden = AddLayer(
      draft, "tanh", "activation", {{"function", std::string("tanh")}},
      {AddMlp(draft, "hidden", "input", {.inputs = 4, .outputs = 18})});
  for (const std::string name : {"mean", "log_stddev"}) {
    draft.outputs.push_back(
        {name, AddMlp(draft, name, hidden, {.inputs = 18, .outputs = 2})});
  }
  return Must(draft.Build());
}

// tests/data/record_sac.py recorded them.
TEST_P(BackendTest, SacUpdatesMatchPyTorch) {
  Backend& backend = *backend_;
  using nlohmann::json;
  const json file =
      json::parse(std::ifstream(SourcePath("tests/data/torch_sac.json")));
  const auto given = [&](const char* name) -> std::vector<float> {
    return file.at("batch").at(name).at("values");
  };
  const ReplayBatch batch{{{1, 9, 4}, given("observations")},
                          {{1, 9, 4}, given("successors")},
                          given("actions"),
                          given("rewards"),
                          given("discounts")};
  const ActionAxis axis{.low = -1, .high = 1, .per_unit = 1, .gain = 1};
  Networks networks(
      Must(Network::Create(backend, RecordedActor(), {.capacity = 9})),
      Must(Network::Create(
          backend, Must(NewCritics(6, 18, 0)),
          {.capacity = 9, .input_gradients = true, .target_weights = true})),
      {{axis, axis}});
  Backprop& critics = networks.critics().pass();
  const auto load = [&](const char* name, Backprop& pass) {
    for (const auto& [key, tensor] : file.at("before").at(name).items())
      Must(pass.SetWeights(key, {tensor.at("shape"), tensor.at("values")}));
  };
  load("actor", networks.actor().pass());
  load("targets", critics);
  Must(critics.MoveTargets(1));
  load("critics", critics);
  networks.temperature().log_value = file.at("log_alpha");

  const double rate = file.at("rate");
  ASSERT_EQ(file.at("updates").size(), 3);
  for (const json& update : file.at("updates")) {
    ASSERT_OK(networks.UpdateCritics(batch, given("next_noise"), {}, rate));
    ASSERT_OK(networks.UpdateActor(batch, given("noise"), {},
                                   {rate, rate, file.at("target_entropy")}));
    ASSERT_OK(critics.MoveTargets(file.at("tau")));
    EXPECT_NEAR(networks.figures().critic_loss, update.at("critic_loss"), 1e-4);
    EXPECT_NEAR(networks.figures().policy_loss, update.at("policy_loss"), 1e-4);
    EXPECT_NEAR(networks.temperature().log_value, update.at("log_alpha"), 1e-6);
  }

  for (const auto& [name, network] : {std::pair{"actor", &networks.actor()},
                                      {"critics", &networks.critics()}}) {
    const json& after = file.at("after").at(name);
    const Graph graph = Must(network->CurrentGraph());
    size_t compared = 0;
    for (const Node& node : graph.nodes()) {
      for (const Parameter& parameter : node.parameters) {
        const std::string key = node.name + "." + parameter.name;
        const std::vector<float> expected = after.at(key).at("values");
        EXPECT_TRUE(AllNear(parameter.tensor->values, expected, 1e-4)) << key;
        ++compared;
      }
    }
    EXPECT_EQ(compared, after.size());
  }
  Tensor input{{1, 9, 6}};
  for (int64_t row = 0; row < 9; ++row) {
    const auto to = std::back_inserter(input.values);
    std::copy_n(&batch.observations.values[4 * row], 4, to);
    std::copy_n(&batch.actions[2 * row], 2, to);
  }
  const std::vector<float> expected = file.at("target_values").at("values");
  EXPECT_TRUE(AllNear(
      Must(critics.Forward({.inputs = {&input, 1}, .by_targets = true}))[0]
          .values,
      expected, 1e-4));
}

Figures AfterOneRound(Backend& backend, const Graph& policy,
                      Settings settings) {
  settings.total_steps = 8;
  settings.steps_per_round = 8;
  settings.batch_size = 4;
  const auto sac = Must(NewSac(backend, {policy}, settings));
  Random random(1);
  for (int i = 0; i < 8; ++i) {
    const Tensor seen = RandomTensor({3}, random);
    Must(sac->Add({.follows = i > 0,
                   .starts_episode = i == 0,
                   .observation = seen.values,
                   .action = RandomTensor({2}, random).values,
                   .reward = random.Uniform(1)}));
  }
  Must(sac->Learn([] { return false; }));
  return sac->figures();
}

TEST_P(BackendTest, ARoundOfSacTracksTheReference) {
  const std::pair<Graph, Settings> cases[] = {
      {Chain({3}, {DenseLayer(8), ActivationLayer("relu"), DenseLayer(2)}),
       {.action_min = {-1}, .action_max = {1}, .untrained = true}},
      {Chain({3}, {GruLayer(4), DenseLayer(2)}), {.residual = {1}}}};
  for (const auto& [policy, settings] : cases) {
    const Figures actual = AfterOneRound(*backend_, policy, settings);
    const Figures expected =
        AfterOneRound(*NewReferenceBackend(), policy, settings);
    EXPECT_EQ(actual.updates, 8);
    // Adam makes whole steps of gradients that are only rounding errors.
    EXPECT_NEAR(actual.critic_loss, expected.critic_loss,
                0.05 * expected.critic_loss);
    EXPECT_NEAR(actual.entropy, expected.entropy, 0.05);
  }
}

}  // namespace
}  // namespace reflexd::learn::sac
