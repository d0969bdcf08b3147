// RLtools' image layers and branching models. Each file's example comes from
// the same model in a JSON description, and importing replays it.

#include "tests/core/backends/layer_cases.h"
#include "tests/core/formats/rltools_file.h"
#include "tests/support/testing.h"

namespace reflexd {
namespace {

class RltoolsImages : public testing::Test {
 protected:
  void Describe(const std::string& members) {
    graph_ = Described(members);
    Random random(1);
    const std::vector<Tensor> inputs = RandomInputs(*graph_, 1, 3, random);
    for (size_t i = 0; i < inputs.size(); ++i) {
      file_.datasets["/example/inputs/" + std::to_string(i)] = inputs[i];
    }
    file_.datasets["/example/outputs/0"] = RunReference(*graph_, inputs)[0];
    file_.groups["/actor"]["type"] = "sequential";
  }

  void PutLinear(const std::string& path, const char* type, int node,
                 const char* activation) {
    file_.groups[path] = {{"type", type}, {"activation_function", activation}};
    const std::vector<Parameter>& parameters = graph_->nodes()[node].parameters;
    file_.datasets[path + "/weights/parameters"] = *parameters[0].tensor;
    file_.datasets[path + "/biases/parameters"] = *parameters[1].tensor;
  }

  void PutConvolution(const std::string& path, int node, const char* activation,
                      int stride) {
    PutLinear(path, "conv2d", node, activation);
    const Shape& shape = file_.datasets[path + "/weights/parameters"].shape;
    for (const auto& [name, size] :
         std::map<std::string, int64_t>{{"output_channels", shape[0]},
                                        {"kernel_height", shape[1]},
                                        {"kernel_width", shape[2]},
                                        {"stride_h", stride},
                                        {"stride_w", stride},
                                        {"padding_h", shape[1] / 2},
                                        {"padding_w", shape[2] / 2}}) {
      file_.groups[path][name] = std::to_string(size);
    }
    file_.groups[path]["normalization"] = "NONE";
  }

  Graph Import() {
    EXPECT_OK(ParseCheckpoint(file_.Tar(), {.td3_head = false}));
    const Checkpoint model = Must(ParseCheckpoint(file_.Hdf5()));
    EXPECT_TRUE(model.example.has_value());
    return model.graph;
  }

  std::optional<Graph> graph_;
  RltoolsFile file_;
};

TEST_F(RltoolsImages, AResidualNetworkOnAFlatInput) {
  Describe(R"("inputs": [{"shape": [60]}], "layers": [
      {"type": "reshape", "shape": [5, 4, 3], "name": "x"},
      {"type": "convolution", "filters": 6, "kernel": 3, "padding": 1, "stride": 2},
      {"type": "activation", "function": "relu"},
      {"type": "convolution", "filters": 6, "kernel": 3, "padding": 1, "name": "main"},
      {"type": "convolution", "filters": 6, "kernel": 1, "stride": 2, "inputs": ["x"], "name": "short"},
      {"type": "add", "inputs": ["main", "short"], "activation": "relu"},
      {"type": "adaptive_pool", "method": "average", "output_size": 1}, {"type": "flat"}])");
  file_.groups["/actor/layers/0"] = {{"type", "unflatten"},
                                     {"height", "5"},
                                     {"width", "4"},
                                     {"channels", "3"}};
  file_.groups["/actor/layers/1"]["type"] = "resnet_block";
  PutConvolution("/actor/layers/1/conv1", 1, "RELU", 2);
  PutConvolution("/actor/layers/1/conv2", 3, "IDENTITY", 1);
  PutConvolution("/actor/layers/1/downsample", 4, "IDENTITY", 2);
  file_.groups["/actor/layers/2"]["type"] = "avg_pool2d";
  const Graph graph = Import();
  EXPECT_EQ(graph.shape(graph.inputs()[0].value), Shape{60});

  file_.groups["/actor/layers/1/conv2"]["normalization"] = "LAYER_NORM";
  EXPECT_TRUE(
      IsInvalid(ParseCheckpoint(file_.Hdf5()), {"conv2", "'LAYER_NORM'"}));
  file_.groups["/actor/layers/1/conv1"]["stride_h"] = "two";
  EXPECT_TRUE(
      IsInvalid(ParseCheckpoint(file_.Hdf5()), {"conv1", "stride_h", "'two'"}));
}

TEST_F(RltoolsImages, ParallelBranchesTakeAnInputEach) {
  Describe(
      R"("inputs": [{"shape": [3, 4, 2]}, {"name": "b", "shape": [5]}], "layers": [
      {"type": "convolution", "filters": 2, "kernel": 1}, {"type": "flat", "name": "seen"},
      {"type": "dense", "out": 3, "inputs": ["b"], "name": "felt"},
      {"type": "concat", "inputs": ["seen", "felt"]}, {"type": "dense", "out": 2}])");
  file_.groups["/actor"]["type"] = "parallel";
  file_.groups["/actor/branch_0"]["type"] = "sequential";
  PutConvolution("/actor/branch_0/layers/0", 0, "IDENTITY", 1);
  file_.groups["/actor/branch_0/layers/1"]["type"] = "flatten";
  PutLinear("/actor/branch_1", "dense", 2, "IDENTITY");
  PutLinear("/actor/head", "dense", 4, "IDENTITY");
  EXPECT_EQ(Import().inputs()[1].name, "input_1");
  file_.Move("/actor/branch_0", "/actor/pipeline_a");
  file_.Move("/actor/branch_1", "/actor/pipeline_b");
  EXPECT_EQ(Import().inputs().size(), 2);

  file_.Remove("/example");
  EXPECT_TRUE(
      IsInvalid(ParseCheckpoint(file_.Hdf5()), {"example", "image's size"}));
}

TEST_F(RltoolsImages, TheNumberOfAgentsFollowsFromTheExample) {
  Describe(R"("inputs": [{"shape": [12]}], "layers": [
      {"type": "reshape", "shape": [3, 4]}, {"type": "dense", "out": 2}, {"type": "flat"}])");
  PutLinear("/actor/layers/0/content", "dense", 1, "IDENTITY");
  const Graph graph = Import();
  EXPECT_EQ(graph.shape(graph.outputs()[0].value), Shape{6});
}

}  // namespace
}  // namespace reflexd
