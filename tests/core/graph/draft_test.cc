#include "core/graph/draft.h"

#include "core/formats/json.h"
#include "core/layers/registry.h"
#include "tests/core/backends/layer_cases.h"
#include "tests/support/graphs.h"
#include "tests/support/testing.h"

namespace reflexd {
namespace {

Graph DraftedPolicy() {
  return Described(R"("inputs": [{"name": "x", "shape": [2]}], "layers": [
      {"type": "concat", "name": "joined", "inputs": ["x", "last"]},
      {"type": "dense", "name": "head", "out": 2}],
      "states": [{"name": "last", "shape": [2], "next": "head"}])");
}

GraphDraft::Part Negation(const std::string& name, const std::string& input) {
  return {name,
          Must(MakeLayer("activation", {{"function", std::string("negate")}})),
          {input}};
}

TEST(GraphDraft, BuildsEachLayerAgainFromAnyOrder) {
  Random random(1);
  for (const LayerCase& c : LayerCases()) {
    SCOPED_TRACE(c.name);
    GraphDraft draft = GraphDraft::Of(c.graph);
    std::ranges::reverse(draft.layers);
    const std::vector<Tensor> inputs = RandomInputs(c.graph, 2, 1, random);
    EXPECT_EQ(RunReference(Must(draft.Build()), inputs),
              RunReference(c.graph, inputs));
  }
}

TEST(GraphDraft, ARedirectedValueReachesOutputsAndStatesButNotItsOwnMaker) {
  GraphDraft draft = GraphDraft::Of(DraftedPolicy());
  draft.layers.push_back(Negation("minus", "head"));
  draft.Redirect(draft.outputs[0].value, "minus");
  const Graph graph = Must(draft.Build());
  const Node& last = graph.nodes().back();
  EXPECT_EQ(graph.values()[last.inputs[0]].name, "head");
  EXPECT_EQ(graph.outputs()[0].value, last.outputs[0]);
  EXPECT_EQ(graph.states()[0].next, last.outputs[0]);
}

TEST(GraphDraft, DropsUnusedLayersAndKeepsTheRestAsItWas) {
  const Graph graph = DraftedPolicy();
  GraphDraft draft = GraphDraft::Of(graph);
  draft.layers.push_back(Negation("unused", "head"));
  EXPECT_EQ(WriteJson({Must(draft.Build())}), WriteJson({graph}));
}

TEST(GraphDraft, FindsAFreeName) {
  GraphDraft draft = GraphDraft::Of(DraftedPolicy());
  draft.layers.push_back(Negation("head_2", "head"));
  EXPECT_EQ(draft.FreeName("new"), "new");
  EXPECT_EQ(draft.FreeName("x"), "x_2");
  EXPECT_EQ(draft.FreeName("last"), "last_2");
  EXPECT_EQ(draft.FreeName("head"), "head_3");
}

TEST(GraphDraft, RefusesACycleAndAnUnknownValue) {
  GraphDraft draft = GraphDraft::Of(DraftedPolicy());
  draft.Find("joined")->inputs[1] = "head";
  EXPECT_TRUE(IsInvalid(draft.Build(), {"depend on themselves"}));
  draft.Find("joined")->inputs[1] = "missing";
  EXPECT_TRUE(IsInvalid(draft.Build(), {"'missing'"}));
}

}  // namespace
}  // namespace reflexd
