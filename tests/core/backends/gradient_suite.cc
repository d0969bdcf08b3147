// The part of BackendTest that holds each Engine to the reference.

#include "core/plan/reference.h"
#include "tests/core/backends/backend_suite.h"
#include "tests/core/backends/layer_cases.h"
#include "tests/core/backends/trial.h"

namespace reflexd {
namespace {

void ExpectGradientsMatch(Backend& backend, const Graph& graph,
                          const Trial& trial) {
  ExpectAllNear(RunTrial(backend, graph, trial),
                RunTrial(*NewReferenceBackend(), graph, trial), 2e-5);
}

TEST_P(BackendTest, EachLayersGradientsMatchTheReference) {
  Random random(1);
  for (const LayerCase& c : LayerCases()) {
    Trial trial =
        RandomTrial(c.graph, c.graph.states().empty() ? 1 : 4, 3, random);
    for (const bool training : {false, true}) {
      SCOPED_TRACE(c.name + (training ? ", training" : ""));
      trial.training = training;
      ExpectGradientsMatch(*backend_, c.graph, trial);
    }
  }
}

TEST_P(BackendTest, GradientsOfOddShapesMatchTheReference) {
  Random random(2);
  for (const LayerCase& c : RandomLayerCases(2, 120)) {
    SCOPED_TRACE(c.name);
    Trial trial = RandomTrial(c.graph, 1, 2 + random.Below(3), random);
    trial.training = true;
    ExpectGradientsMatch(*backend_, c.graph, trial);
  }
}

TEST_P(BackendTest, LongSequencesMatchTheReferenceAndRepeatBitForBit) {
  Random random(3);
  for (const char* cell : {"gru", "lstm"}) {
    SCOPED_TRACE(cell);
    const Graph graph = Described(absl::StrFormat(
        R"("inputs": [{"shape": [5]}], "layers": [{"type": "dense", "out": 7},
           {"type": "%s", "hidden": 12}, {"type": "dense", "out": 2}])",
        cell));
    Trial trial = RandomTrial(graph, 40, 3, random);
    ExpectGradientsMatch(*backend_, graph, trial);
    trial.resets.clear();
    ExpectGradientsMatch(*backend_, graph, trial);
    trial.starts.clear();
    ExpectGradientsMatch(*backend_, graph, trial);
    EXPECT_TRUE(RunTrial(*backend_, graph, trial) ==
                RunTrial(*backend_, graph, trial));
  }
}

}  // namespace
}  // namespace reflexd
