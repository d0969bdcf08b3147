#include "core/train/backprop.h"

#include <cmath>

#include "core/cpu/cpu_backend.h"
#include "core/formats/json.h"
#include "core/plan/lower.h"
#include "core/plan/reference.h"
#include "tests/core/backends/layer_cases.h"
#include "tests/core/backends/trial.h"
#include "tests/support/graphs.h"
#include "tests/support/testing.h"

namespace reflexd {
namespace {

// Compares gradients with the change of sum(output * its gradient) when single
// values move.
class FiniteDifferences {
 public:
  FiniteDifferences(const Graph& graph, Trial trial)
      : graph_(graph),
        trial_(std::move(trial)),
        gradients_(RunTrial(*backend_, graph, trial_)),
        pass_(Must(Backprop::Create(*backend_, graph, trial_.options()))) {}

  void CheckAll() {
    const auto plan = Must(MakePlan(graph_));
    for (size_t i = 0; i < trial_.inputs.size(); ++i) {
      if (!plan->inputs[i].whole)
        Check("input " + std::to_string(i), trial_.inputs[i], false);
    }
    for (size_t i = 0; i < trial_.starts.size(); ++i) {
      Check("start " + std::to_string(i), trial_.starts[i], false);
    }
    for (const State& state : graph_.states()) {
      Tensor initial = *state.initial;
      Check(graph_.values()[state.current].name, initial, true);
    }
    for (const Node& node : graph_.nodes()) {
      // By definition, a padding row that is read still gets no gradient.
      const Options options = node.layer->options();
      if (options.contains("padding_id") &&
          !options.contains("zero_padding_output"))
        continue;
      for (const Parameter& parameter : node.parameters) {
        Tensor values = *parameter.tensor;
        if (parameter.trained)
          Check(node.name + "." + parameter.name, values, true);
      }
    }
    EXPECT_GE(smooth_, 3 * kinked_);
  }

 private:
  static constexpr float kStep = 0x1p-8F;

  double Objective() {
    const std::vector<Tensor> outputs = Must(pass_->Forward(trial_.window()));
    double sum = 0;
    for (size_t port = 0; port < outputs.size(); ++port) {
      for (size_t i = 0; i < outputs[port].values.size(); ++i) {
        sum += double{outputs[port].values[i]} *
               trial_.output_gradients[port].values[i];
      }
    }
    return sum;
  }

  void Check(const std::string& name, Tensor& tensor, bool is_weight) {
    for (int sample = 0; sample < 6; ++sample) {
      const int64_t at = random_.Below(std::ssize(tensor.values));
      const float original = tensor.values[at];
      const auto moved_by = [&](float step) {
        tensor.values[at] = original + step;
        if (is_weight) Must(pass_->SetWeights(name, tensor));
        return Objective();
      };
      const double above = moved_by(kStep);
      const double below = moved_by(-kStep);
      const double here = moved_by(0);
      const double slope = (above - below) / (2 * kStep);
      const double bend = std::abs(above + below - 2 * here) / kStep;
      const double tolerance = 3e-3 * (1 + std::abs(slope));
      if (bend > 20 * tolerance) {
        ++kinked_;
        continue;
      }
      ++smooth_;
      EXPECT_NEAR(gradients_.at(name).values[at], slope, tolerance + bend / 2)
          << name << " at " << at;
    }
  }

  const std::unique_ptr<Backend> backend_ = NewReferenceBackend();
  const Graph& graph_;
  Trial trial_;
  const NamedTensors gradients_;
  const std::unique_ptr<Backprop> pass_;
  Random random_{1};
  int smooth_ = 0;
  int kinked_ = 0;
};

TEST(Backprop, EachLayersGradientsMatchFiniteDifferences) {
  Random random(1);
  for (const LayerCase& c : LayerCases()) {
    Trial trial =
        RandomTrial(c.graph, c.graph.states().empty() ? 1 : 4, 2, random);
    for (const bool training : {false, true}) {
      SCOPED_TRACE(c.name + (training ? ", training" : ""));
      trial.training = training;
      FiniteDifferences(c.graph, trial).CheckAll();
    }
  }
}

class BackpropTest : public testing::Test {
 protected:
  std::unique_ptr<Backend> backend_ = Must(NewCpuBackend());
  Random random_{2};
};

TEST_F(BackpropTest, AWindowMatchesSingleStepsAsTheyAreServed) {
  for (const LayerCase& c : LayerCases()) {
    const std::vector<Tensor> inputs = RandomInputs(c.graph, 3, 2, random_);
    const auto pass =
        Must(Backprop::Create(*backend_, c.graph, {.capacity = 6}));
    EXPECT_TRUE(AllNear(Must(pass->Forward({inputs}))[0].values,
                        RunOn(*backend_, c.graph, inputs)[0].values, 1e-5,
                        1e-5))
        << c.name;
  }
}

TEST_F(BackpropTest, GradientsAddUpUntilTheyAreZeroed) {
  const Graph graph = Chain({3}, {GruLayer(4), DenseLayer(2)});
  const Trial trial = RandomTrial(graph, 3, 2, random_);
  const auto pass = Must(Backprop::Create(*backend_, graph, trial.options()));
  const auto run = [&] {
    Must(pass->Forward(trial.window()));
    Must(pass->Backward(trial.output_gradients));
    return Must(pass->Gradients());
  };
  const NamedTensors once = run();
  NamedTensors twice = once;
  for (auto& [name, tensor] : twice) {
    for (float& value : tensor.values) value *= 2;
  }
  ExpectAllNear(run(), twice, 1e-6);
  ASSERT_OK(pass->ZeroGradients());
  EXPECT_TRUE(run() == once);
}

TEST_F(BackpropTest, AFrozenLayerPassesGradientsOnAndKeepsItsStatistics) {
  const Graph graph = Described(R"("inputs": [{"shape": [3]}], "layers": [
      {"type": "dense", "out": 4, "name": "first"}, {"type": "batch_norm", "name": "norm"}])");
  const Trial trial = RandomTrial(graph, 1, 5, random_);
  const auto pass = Must(Backprop::Create(
      *backend_, graph, {.capacity = 5, .training = true, .frozen = {"norm"}}));
  Must(pass->Forward(trial.window()));
  Must(pass->Backward(trial.output_gradients));
  const NamedTensors gradients = Must(pass->Gradients());
  EXPECT_EQ(gradients.size(), 2);
  ExpectAllNear(RunTrial(*backend_, graph, trial), gradients, 1e-6);
  EXPECT_EQ(Must(pass->CurrentGraph()).nodes()[1].parameter(2),
            graph.nodes()[1].parameter(2));
}

TEST_F(BackpropTest, DropoutKeepsItsShareAndFollowsTheKey) {
  const Graph graph = Described(
      R"("inputs": [{"shape": [1000]}], "layers": [{"type": "dropout", "rate": 0.2}])");
  const auto pass = Must(Backprop::Create(
      *backend_, graph,
      {.capacity = 40, .training = true, .input_gradients = true}));
  const std::vector<Tensor> ones = {Tensor::Filled({4, 10, 1000}, 1)};
  const Tensor other = Must(pass->Forward({.inputs = ones, .key = 2}))[0];
  const Tensor y = Must(pass->Forward({.inputs = ones, .key = 1}))[0];
  EXPECT_THAT(y.values, testing::Each(testing::AnyOf(0, 1.25)));
  // Four standard deviations.
  EXPECT_NEAR(static_cast<double>(std::ranges::count(y.values, 0)), 8000, 320);
  EXPECT_NE(y, other);
  EXPECT_FALSE(SameBits({y.values.data(), 1000}, {&y.values[10'000], 1000}));
  ASSERT_OK(pass->Backward(ones));
  EXPECT_EQ(Must(pass->InputGradients())[0], y);
}

// PyTorch's releases disagree about this, so the layers' manual decides.
TEST_F(BackpropTest, ABoundPassesTheGradientOnItsEdges) {
  const Graph graph = Must(ReadJson(R"({"inputs": [{"shape": [4]}],
      "layers": [{"type": "bound", "parameters": {"lower": -1, "upper": 1}}]})"))
                          .graph;
  const Trial trial{.inputs = {{{1, 1, 4}, {-2, -1, 1, 2}}},
                    .output_gradients = {Tensor::Filled({1, 1, 4}, 3)}};
  EXPECT_THAT(RunTrial(*backend_, graph, trial).at("input 0").values,
              testing::ElementsAre(0, 3, 3, 0));
}

TEST_F(BackpropTest, OnlyWhatFeedsBackRunsStepByStep) {
  const Graph graph = Chain({3}, {DenseLayer(5), GruLayer(4), DenseLayer(2)});
  const ops::Program program =
      Must(LowerGraph(graph, {.differentiable = true})).program;
  std::vector<size_t> looped;
  for (const train::Stage& stage :
       train::Schedule(program.ops, program.states)) {
    looped.push_back(stage.loop ? stage.ops.size() : 0);
  }
  // The loop holds the product with h, and the gates.
  EXPECT_THAT(looped, testing::ElementsAre(0, 0, 2, 0));
}

TEST_F(BackpropTest, RefusesMisuseByName) {
  const Graph graph = Described(
      R"("inputs": [{"shape": [3]}], "layers": [{"type": "batch_norm"}])");
  EXPECT_TRUE(IsInvalid(
      Backprop::Create(*backend_, graph, {.frozen = {"head"}}), {"'head'"}));
  EXPECT_TRUE(
      IsError(Backprop::Create(*backend_, graph, {.capacity = int64_t{1} << 60})
                  .status(),
              absl::StatusCode::kResourceExhausted, {"smaller batch"}));
  const auto pass = Must(
      Backprop::Create(*backend_, graph, {.capacity = 4, .training = true}));
  const auto forward = [&](const Shape& shape) {
    return pass->Forward({{Tensor::Filled(shape, 1)}}).status();
  };
  EXPECT_TRUE(IsInvalid(forward({1, 1, 3}), {"one value"}));
  EXPECT_TRUE(IsInvalid(forward({1, 5, 3}), {"from 1 to 4"}));
  EXPECT_TRUE(IsInvalid(forward({1, 2, 4}), {"'input'", "[1, 2, 3]"}));
  EXPECT_TRUE(absl::IsFailedPrecondition(pass->Backward({})));
  ASSERT_OK(forward({1, 2, 3}));
  EXPECT_TRUE(
      IsInvalid(pass->Backward({Tensor::Filled({3}, 0)}), {"'output'"}));

  const Graph looped = Described(R"("inputs": [{"shape": [3]}],
      "states": [{"name": "s", "shape": [3], "next": "norm"}],
      "layers": [{"type": "add", "inputs": ["input", "s"]}, {"type": "batch_norm", "name": "norm"}])");
  EXPECT_TRUE(IsInvalid(Backprop::Create(*backend_, looped, {.training = true}),
                        {"'norm'", "freeze"}));
}

}  // namespace
}  // namespace reflexd
