// What a critic's update uses: narrow last layers, layer norm, target weights,
// and backward passes toward only the weights or only the inputs.

#include "core/cpu/cpu_backend.h"
#include "core/plan/reference.h"
#include "core/train/backprop.h"
#include "tests/support/graphs.h"
#include "tests/support/testing.h"

namespace reflexd {
namespace {

struct CriticPass {
  CriticPass(Backend& backend, int64_t width, int64_t outputs)
      : graph(Chain({3},
                    {DenseLayer(width), {"layer_norm"}, DenseLayer(outputs)})),
        pass(Must(Backprop::Create(
            backend, graph,
            {.capacity = 7, .input_gradients = true, .target_weights = true}))),
        inputs(RandomInputs(graph, 1, 7, random)),
        seeds{RandomTensor({1, 7, outputs}, random)} {}

  std::vector<float> Forward(bool by_targets = false) const {
    return Must(pass->Forward({.inputs = inputs, .by_targets = by_targets}))[0]
        .values;
  }
  void Backward(Backprop::Toward toward) const {
    Forward();
    Must(pass->Backward(seeds, toward));
  }
  std::vector<float> OfInputs() const {
    return Must(pass->InputGradients())[0].values;
  }
  std::vector<float> OfWeights() const {
    std::vector<float> all;
    for (const auto& [name, tensor] : Must(pass->Gradients()))
      all.insert(all.end(), tensor.values.begin(), tensor.values.end());
    return all;
  }

  Random random{1};
  Graph graph;
  std::unique_ptr<Backprop> pass;
  std::vector<Tensor> inputs;
  std::vector<Tensor> seeds;
};

TEST(PartialPasses, EachInstructionSetTracksTheReferenceAtAnyWidth) {
  const auto reference = NewReferenceBackend();
  for (const int64_t width : {5, 8, 15, 16, 17, 33, 64, 71, 1030}) {
    const int64_t outputs = 1 + width % 3;
    const CriticPass expected(*reference, width, outputs);
    expected.Backward(Backprop::Toward::kAll);
    for (const std::string& set : CpuInstructionSets()) {
      SCOPED_TRACE(set + " " + std::to_string(width));
      const auto backend = Must(NewCpuBackend({.instruction_set = set}));
      const CriticPass actual(*backend, width, outputs);
      actual.Backward(Backprop::Toward::kInputs);
      const std::vector<float> of_inputs = actual.OfInputs();
      EXPECT_THAT(actual.OfWeights(), testing::Each(0));
      actual.Backward(Backprop::Toward::kWeights);
      EXPECT_FALSE(actual.pass->InputGradients().ok());
      EXPECT_TRUE(AllNear(of_inputs, expected.OfInputs(), 1e-4, 1e-4));
      EXPECT_TRUE(
          AllNear(actual.OfWeights(), expected.OfWeights(), 1e-4, 1e-4));
    }
  }
}

TEST(PartialPasses, TargetsFollowTheWeightsOnlyWhenMoved) {
  const auto backend = Must(NewCpuBackend());
  const CriticPass critic(*backend, 8, 1);
  std::vector<float> expected = critic.Forward();
  const float bias = critic.graph.nodes().back().parameter(1)[0];
  ASSERT_OK(critic.pass->SetWeights("layer2.bias", {{1}, {bias + 4}}));
  EXPECT_TRUE(SameBits(critic.Forward(/*by_targets=*/true), expected));
  EXPECT_FALSE(critic.pass->Backward(critic.seeds).ok());
  ASSERT_OK(critic.pass->MoveTargets(0.25));
  for (float& value : expected) value += 1;
  EXPECT_TRUE(AllNear(critic.Forward(/*by_targets=*/true), expected, 1e-5));
}

}  // namespace
}  // namespace reflexd
