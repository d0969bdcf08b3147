// Holds each layer's reference Forward to what tests/data/record_torch.py
// recorded.

#include <set>

#include "core/base/file.h"
#include "core/formats/json.h"
#include "core/formats/json_value.h"
#include "core/layers/registry.h"
#include "tests/support/graphs.h"
#include "tests/support/testing.h"

namespace reflexd {
namespace {

Tensor Unpack(const Json& json) {
  const auto& values = *json.Find("values")->As<Json::Numbers>();
  return {Must(json.Wholes("shape")), {values.begin(), values.end()}};
}

Graph OneLayerModel(const Json& recorded, const Shape& sequences) {
  Json layer = *recorded.Find("layer");
  Json parameters{Json::Object()};
  for (const auto& [name, tensor] : *Must(recorded.Members("parameters"))) {
    parameters.Add(name, *tensor.Find("values"));
  }
  layer.Add("parameters", parameters);
  return Must(ReadJson(absl::StrFormat(
                  R"({"inputs": [{"shape": %s}], "layers": [%s]})",
                  ShapeText(absl::MakeSpan(sequences).subspan(2)),
                  PrintJson(layer, JsonStyle::kCompact))))
      .graph;
}

TEST(Layers, EveryTypeMatchesPyTorch) {
  const Json file = Must(ParseJsonText(
      Must(ReadFile(SourcePath("tests/data/torch_layers.json"), 1 << 20))));
  std::set<std::string> types;
  for (const Json& recorded : *Must(file.Items("cases"))) {
    SCOPED_TRACE(Must(recorded.Text("name")));
    const Tensor input = Unpack(*recorded.Find("input"));
    const Tensor expected = Unpack(*recorded.Find("output"));
    const Graph graph = OneLayerModel(recorded, input.shape);
    types.emplace(graph.nodes()[0].layer->type());
    const Tensor actual = RunReference(graph, {input})[0];
    EXPECT_EQ(actual.shape, expected.shape);
    EXPECT_TRUE(AllNear(actual.values, expected.values, 1e-6, 1e-6));
  }
  EXPECT_THAT(types, testing::UnorderedElementsAreArray(LayerTypes()));
}

}  // namespace
}  // namespace reflexd
