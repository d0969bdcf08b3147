// The part of BackendTest for plans that draw, and for those that share a slab.

#include <cmath>

#include "core/devices/self_check.h"
#include "core/plan/reference.h"
#include "core/plan/sequence.h"
#include "tests/core/backends/backend_suite.h"
#include "tests/core/backends/layer_cases.h"
#include "tests/support/graphs.h"

namespace reflexd {
namespace {

std::unique_ptr<Executable> CompileExploring(Backend& backend,
                                             const Graph& graph,
                                             Executable* beside = nullptr) {
  return Must(backend.Compile(Must(MakePlan(graph, Acting::kExploring)),
                              {.shares_slab_with = beside}));
}

Graph RecurrentSampler() {
  return Described(R"("inputs": [{"shape": [3]}], "layers": [
      {"type": "gru", "hidden": 5}, {"type": "sample", "distribution": "gaussian"}])");
}

TEST_P(BackendTest, EachLayerExploresAsInTheReference) {
  Random random(1);
  const std::unique_ptr<Backend> reference = NewReferenceBackend();
  int drawing = 0;
  for (const LayerCase& c : LayerCases()) {
    if (!Must(MakePlan(c.graph, Acting::kExploring))->draws) continue;
    SCOPED_TRACE(c.name);
    ++drawing;
    EXPECT_FALSE(Must(MakePlan(c.graph))->draws);
    const std::vector<Tensor> inputs = RandomInputs(c.graph, 2, 5, random);
    const auto run = [&](Backend& backend) {
      return Must(
          RunSequences(*CompileExploring(backend, c.graph), inputs, 9))[0];
    };
    const Tensor actual = run(*backend_);
    EXPECT_TRUE(AllNear(actual.values, run(*reference).values, 1e-5, 1e-5));
    EXPECT_NE(actual, RunOn(*backend_, c.graph, inputs)[0]);
  }
  EXPECT_EQ(drawing, 5);
}

TEST_P(BackendTest, EachRowGetsTheVeryNoiseOfItsKey) {
  const Graph graph =
      Described(R"("inputs": [{"name": "x", "shape": [2]}], "layers": [
      {"type": "noise", "name": "a", "inputs": [], "shape": [3], "distribution": "normal", "always": true},
      {"type": "noise", "name": "b", "inputs": [], "shape": [2], "distribution": "uniform", "always": true},
      {"type": "gru", "name": "memory", "hidden": 2, "inputs": ["x"]}],
      "outputs": [{"value": "a"}, {"name": "second", "value": "b"}, {"name": "third", "value": "memory"}])");
  const auto executable = Must(backend_->Compile(Must(MakePlan(graph)), {}));
  Random random(2);
  for (const int64_t rows : {1, 150}) {  // The CPU takes 64 at a time.
    const std::vector<Tensor> outputs = Must(
        RunSequences(*executable, RandomInputs(graph, 2, rows, random), 5));
    std::vector<float> normal(2 * rows * 3);
    std::vector<float> uniform(2 * rows * 2);
    for (int64_t i = 0; i < 2 * rows; ++i) {
      const uint64_t key = SequenceStepKey(5, i % rows, i / rows);
      ops::DrawNoise(ops::NoiseKind::kNormal, key, ops::NoiseStream("a"),
                     {&normal[i * 3], 3});
      ops::DrawNoise(ops::NoiseKind::kUniform, key, ops::NoiseStream("b"),
                     {&uniform[i * 2], 2});
    }
    EXPECT_TRUE(SameBits(outputs[0].values, normal));
    EXPECT_TRUE(SameBits(outputs[1].values, uniform));
  }
}

TEST_P(BackendTest, APlanThatDrawsPassesTheSelfCheck) {
  for (const Graph& graph :
       {RecurrentSampler(), Chain({4}, {{"sample_and_squash"}})}) {
    EXPECT_OK(SelfCheck(*CompileExploring(*backend_, graph),
                        *NewReferenceBackend(), Precision::kFp32, 10));
  }
}

TEST_P(BackendTest, ASharedSlabIsCountedOnceAndOutlivesItsFirstUser) {
  const Graph graph = RecurrentSampler();
  auto plain = Must(backend_->Compile(Must(MakePlan(graph)), {}));
  const auto exploring = CompileExploring(*backend_, graph, plain.get());
  ASSERT_EQ(&exploring->slab(), &plain->slab());
  Slot slot = kInitialSlot;
  ASSERT_OK(plain->slab().Allocate({&slot, 1}));
  const std::vector<float> state = {1, 2, 3, 4, 5};
  ASSERT_OK(plain->slab().Write(slot, state));

  const int64_t without_slab = exploring->bytes();
  plain.reset();
  EXPECT_EQ(exploring->bytes(), without_slab + exploring->slab().held_bytes());
  std::vector<float> read(5);
  ASSERT_OK(exploring->slab().Read(slot, absl::MakeSpan(read)));
  EXPECT_EQ(read, state);
  Random random(3);
  const std::vector<Tensor> inputs = RandomInputs(graph, 3, 2, random);
  EXPECT_EQ(Must(RunSequences(*exploring, inputs)),
            Must(RunSequences(*CompileExploring(*backend_, graph), inputs)));
  EXPECT_TRUE(
      IsInvalid(backend_->Compile(Must(MakePlan(Chain({3}, {GruLayer(4)}))),
                                  {.shares_slab_with = exploring.get()}),
                {"same initial state"}));
}

}  // namespace
}  // namespace reflexd
