// The part of BackendTest for layers that share their weights.

#include "absl/strings/str_cat.h"
#include "core/formats/json.h"
#include "core/plan/reference.h"
#include "core/train/optimizer.h"
#include "tests/core/backends/backend_suite.h"
#include "tests/core/backends/trial.h"
#include "tests/support/graphs.h"

namespace reflexd {
namespace {

struct Repeated {
  std::string input;
  std::string layer;
  std::vector<std::string> tied;
  std::string after = R"("type": "activation", "function": "tanh")";
};

const Repeated kDense = {
    "[48]", R"("type": "dense", "out": 48)", {"weights", "bias"}};
const Repeated kOwnBiases = {"[48]", kDense.layer, {"weights"}};
const Repeated kConvolution = {
    "[5, 24]",
    R"("type": "convolution", "filters": 24, "kernel": [3], "padding": [1, 1])",
    {"weights", "bias"}};
const Repeated kBeforeNorms = {kConvolution.input, kConvolution.layer,
                               kConvolution.tied, R"("type": "batch_norm")"};
const Repeated kGru = {
    "[24]",
    R"("type": "gru", "hidden": 24)",
    {"weights_input", "weights_hidden", "bias_input", "bias_hidden"}};
const Repeated kNorm = {"[9]", R"("type": "layer_norm")", {"gamma", "beta"}};

// The layers l0, l1, ..., all tied to the first.
Graph Tied(const Repeated& repeated, int count) {
  std::string ties;
  for (const std::string& name : repeated.tied) {
    absl::StrAppend(&ties, ties.empty() ? "" : ",", "\"", name,
                    R"(": {"same_as": "l0"})");
  }
  std::string layers;
  for (int i = 0; i < count; ++i) {
    absl::StrAppendFormat(&layers,
                          R"(%s{"name": "l%d", %s, "parameters": {%s}}, {%s})",
                          i == 0 ? "" : ",", i, repeated.layer,
                          i == 0 ? "" : ties, repeated.after);
  }
  const Graph graph =
      Must(ReadJson(absl::StrFormat(
               R"({"seed": 1, "inputs": [{"shape": %s}], "layers": [%s]})",
               repeated.input, layers)))
          .graph;
  // Each batch norm scales in its own way.
  Random random(1);
  std::vector<Node> nodes = graph.nodes();
  for (Node& node : nodes) {
    if (node.layer->type() != "batch_norm") continue;
    auto& gamma = node.parameters[0].tensor;
    gamma = std::make_shared<const Tensor>(RandomTensor(gamma->shape, random));
  }
  return Must(graph.WithValues(nodes, graph.states()));
}

Graph Untied(const Graph& graph) {
  std::vector<Node> nodes = graph.nodes();
  for (Node& node : nodes) {
    for (Parameter& parameter : node.parameters)
      parameter.tensor = std::make_shared<const Tensor>(*parameter.tensor);
  }
  return Must(graph.WithValues(nodes, graph.states()));
}

TEST_P(BackendTest, TiedLayersComputeAsTheirCopiesDo) {
  Random random(1);
  for (const Repeated& repeated :
       {kDense, kOwnBiases, kConvolution, kBeforeNorms, kGru, kNorm}) {
    SCOPED_TRACE(repeated.layer + repeated.after);
    const Graph graph = Tied(repeated, 3);
    const std::vector<Tensor> inputs = RandomInputs(graph, 2, 3, random);
    EXPECT_TRUE(AllNear(RunOn(*backend_, graph, inputs)[0].values,
                        RunReference(Untied(graph), inputs)[0].values, 1e-4));
  }
}

TEST_P(BackendTest, TiedWeightsAreHeldOnce) {
  const auto bytes = [&](const Graph& graph) {
    return Must(backend_->Compile(Must(MakePlan(graph)), {}))->bytes();
  };
  if (backend_->description() == "reference") GTEST_SKIP() << "it copies none";
  for (const Repeated& repeated : {kDense, kOwnBiases, kConvolution, kGru}) {
    SCOPED_TRACE(repeated.layer);
    const Graph graph = Tied(repeated, 4);
    const Graph copies = Untied(graph);
    const int64_t spared = copies.ParameterCount() - graph.ParameterCount();
    EXPECT_GE(spared, 3 * 24 * 72);
    EXPECT_GE(bytes(copies) - bytes(graph),
              spared * int64_t{sizeof(float)} * 9 / 10);
  }
}

TEST_P(BackendTest, TheGradientOfATiedTensorIsTheSumOfItsUses) {
  Random random(2);
  for (const Repeated& repeated :
       {kDense, kOwnBiases, kConvolution, kGru, kNorm}) {
    SCOPED_TRACE(repeated.layer);
    const Graph graph = Tied(repeated, 3);
    const Trial trial = RandomTrial(graph, 2, 2, random);
    NamedTensors expected =
        RunTrial(*NewReferenceBackend(), Untied(graph), trial);
    for (const std::string& name : repeated.tied) {
      for (const char* layer : {"l1.", "l2."}) {
        const Tensor share = expected.extract(layer + name).mapped();
        for (size_t i = 0; i < share.values.size(); ++i)
          expected.at("l0." + name).values[i] += share.values[i];
      }
    }
    const NamedTensors actual = RunTrial(*backend_, graph, trial);
    EXPECT_EQ(actual.size(), expected.size());
    ExpectAllNear(actual, expected, 1e-4);
  }
}

TEST_P(BackendTest, TiedLayersTrainAsOneAndStayTied) {
  Random random(3);
  const Graph graph = Tied(kDense, 3);
  const Trial trial = RandomTrial(graph, 1, 2, random);
  const auto pass = Must(Backprop::Create(*backend_, graph, trial.options()));
  EXPECT_EQ(pass->flat().size, 48 * 49);
  Must(pass->Forward(trial.window()));
  Must(pass->Backward(trial.output_gradients, Backprop::Toward::kWeights));
  const float gradient = Must(pass->Gradients()).at("l0.weights").values[5];

  const auto loss = [&](float change) {
    Tensor weights = *graph.nodes()[0].parameters[0].tensor;
    weights.values[5] += change;
    Must(pass->SetWeights("l0.weights", weights));
    const Tensor y = RunReference(Must(pass->CurrentGraph()), trial.inputs)[0];
    double sum = 0;
    for (size_t i = 0; i < y.values.size(); ++i)
      sum += y.values[i] * trial.output_gradients[0].values[i];
    return sum;
  };
  EXPECT_NEAR(gradient, (loss(0.01F) - loss(-0.01F)) / 0.02, 1e-3);

  Must(pass->SetValues(graph));
  Must(Must(Optimizer::Create(pass->flat(), {}))->Update(1, 0.1, 1));
  const Graph trained = Must(pass->CurrentGraph());
  EXPECT_EQ(trained.ParameterCount(), 48 * 49);
  EXPECT_NE(*trained.nodes()[4].parameters[0].tensor,
            *graph.nodes()[4].parameters[0].tensor);
}

TEST_P(BackendTest, AFrozenLayerFreezesWhatItShares) {
  const auto pass = Must(
      Backprop::Create(*backend_, Tied(kOwnBiases, 2), {.frozen = {"l1"}}));
  EXPECT_THAT(Must(pass->Gradients()),
              testing::ElementsAre(testing::Key("l0.bias")));
}

}  // namespace
}  // namespace reflexd
