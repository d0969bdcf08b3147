// Holds each layer to what tests/data/record_torch.py recorded: its result as
// it is served, and every gradient.

#include <set>

#include "core/base/file.h"
#include "core/cpu/cpu_backend.h"
#include "core/formats/json.h"
#include "core/formats/json_value.h"
#include "core/layers/activation.h"
#include "core/layers/registry.h"
#include "core/plan/reference.h"
#include "tests/core/backends/trial.h"
#include "tests/support/graphs.h"
#include "tests/support/testing.h"

namespace reflexd {
namespace {

Tensor Unpack(const Json& json) {
  const auto& values = *json.Find("values")->As<Json::Numbers>();
  return {Must(json.Wholes("shape")), {values.begin(), values.end()}};
}

Trial TrialOf(const Json& recorded) {
  const auto list = [&](const char* key) {
    std::vector<Tensor> tensors;
    for (const Json& json : *Must(recorded.Items(key)))
      tensors.push_back(Unpack(json));
    return tensors;
  };
  Trial trial{.inputs = list("inputs"),
              .output_gradients = list("output_gradients"),
              .training = recorded.Find("training") != nullptr};
  if (const Json* resets = recorded.Find("resets"))
    trial.resets = Unpack(*resets).values;
  return trial;
}

TEST(Layers, EveryTypeMatchesPyTorchForwardAndBackward) {
  const Json file = Must(ParseJsonText(
      Must(ReadFile(SourcePath("tests/data/torch_layers.json"), 1 << 20))));
  const std::unique_ptr<Backend> backends[] = {NewReferenceBackend(),
                                               Must(NewCpuBackend())};
  std::set<std::string> types;
  std::set<std::string> names;
  for (const Json& recorded : *Must(file.Items("cases"))) {
    const std::string name = Must(recorded.Text("name"));
    SCOPED_TRACE(name);
    names.insert(name);
    const Graph graph =
        Must(Within(name, ReadJson(PrintJson(*recorded.Find("model"),
                                             JsonStyle::kCompact))))
            .graph;
    for (const Node& node : graph.nodes()) types.emplace(node.layer->type());
    NamedTensors expected;
    for (const auto& [key, json] : *Must(recorded.Members("expected")))
      expected[key] = Unpack(json);
    const Trial trial = TrialOf(recorded);
    for (const auto& backend : backends) {
      SCOPED_TRACE(backend->description());
      ExpectAllNear(RunTrial(*backend, graph, trial), expected, 2e-6);
      if (trial.training || !trial.resets.empty()) continue;
      const std::vector<Tensor> served = RunOn(*backend, graph, trial.inputs);
      for (size_t i = 0; i < served.size(); ++i) {
        EXPECT_TRUE(AllNear(served[i].values,
                            expected.at("output " + std::to_string(i)).values,
                            2e-6, 2e-6));
      }
    }
  }
  EXPECT_THAT(types, testing::UnorderedElementsAreArray(LayerTypes()));
  EXPECT_THAT(names, testing::IsSupersetOf(Activation::FunctionNames()));
}

}  // namespace
}  // namespace reflexd
