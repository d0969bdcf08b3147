#include "core/formats/rltools_layers.h"

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/layers/bound.h"
#include "core/layers/combination.h"
#include "core/layers/gru.h"
#include "core/layers/registry.h"
#include "core/layers/standardize.h"

namespace reflexd {
namespace {

constexpr int kMaxDepth = 16;

constexpr int64_t kMaxGeometry = int64_t{1} << 20;

// RLtools' name, and ours.
constexpr std::pair<const char*, const char*> kRltoolsActivations[] = {
    {"IDENTITY", "identity"},   {"RELU", "relu"},
    {"GELU", "gelu_rltools"},   {"TANH", "tanh"},
    {"FAST_TANH", "fast_tanh"}, {"SIGMOID", "sigmoid"},
};

// Old files, and some layers to this day, are told only by their children.
// Empty if those fit nothing.
std::string TypeOf(const Group& group) {
  const auto type = group.attributes.find("type");
  if (type != group.attributes.end()) return type->second;
  constexpr std::pair<const char*, const char*> kTelltales[] = {
      {"layers", "sequential"},
      {"input_layer", "mlp"},
      {"weights_input", "gru"},
      {"conv1", "resnet_block"},
      {"biases", "dense"},
      {"weights", "embedding"},
      {"precision", "standardize"},
      {"log_alpha", "sample_and_squash"},
      {"pre_squashing", "sample_and_squash"},
      {"multi_agent_wrapper", "multi_agent_wrapper"},
      {"content", "multi_agent_wrapper"},
      {"pipeline_a", "parallel"},
      {"branch_0", "parallel"}};
  for (const auto& [child, told] : kTelltales) {
    if (group.children.contains(child)) return told;
  }
  const bool bare = std::ranges::all_of(group.children, [](const auto& child) {
    return child == "output" || child == "pre_clip";
  });
  return bare && group.attributes.empty() ? "td3_sampling" : "";
}

std::string NodeName(const std::string& path) {
  return path == "/actor" ? "actor"
                          : std::string(absl::StripPrefix(path, "/actor/"));
}

template <typename... Args>
absl::Status BadLayer(const std::string& path,
                      const absl::FormatSpec<Args...>& format,
                      const Args&... args) {
  return Within("layer " + Quote(path), Invalid(format, args...));
}

absl::StatusOr<std::string> ActivationOf(const std::string& path,
                                         const Group& group) {
  const auto given = group.attributes.find("activation_function");
  if (given == group.attributes.end()) {
    return BadLayer(path,
                    "it has no activation_function attribute, which RLtools "
                    "writes since February 2025; save it with a newer RLtools");
  }
  std::vector<const char*> names;
  for (const auto& [name, function] : kRltoolsActivations) {
    if (given->second == name) return function;
    names.push_back(name);
  }
  return BadLayer(path, "unknown activation %s; the known ones are %s",
                  Quote(given->second), absl::StrJoin(names, ", "));
}

absl::StatusOr<std::vector<double>> SizesOf(
    const std::string& path, const Group& group,
    std::initializer_list<const char*> names) {
  std::vector<double> sizes;
  for (const char* name : names) {
    const auto given = group.attributes.find(name);
    if (given == group.attributes.end()) {
      return BadLayer(
          path, "it has no %s attribute; save it with a newer RLtools", name);
    }
    int64_t size = 0;
    if (!absl::SimpleAtoi(given->second, &size) || size < 0 ||
        size > kMaxGeometry) {
      return BadLayer(path, "its %s is %s, not a number from 0 to %d", name,
                      Quote(given->second), kMaxGeometry);
    }
    sizes.push_back(static_cast<double>(size));
  }
  return sizes;
}

absl::StatusOr<Options> WindowOf(const std::string& path, const Group& group) {
  Options options;
  ASSIGN_OR_RETURN(options["kernel"],
                   SizesOf(path, group, {"kernel_height", "kernel_width"}));
  ASSIGN_OR_RETURN(options["stride"],
                   SizesOf(path, group, {"stride_h", "stride_w"}));
  ASSIGN_OR_RETURN(options["padding"],
                   SizesOf(path, group, {"padding_h", "padding_w"}));
  return options;
}

class ChainReader {
 public:
  using enum RltoolsInput::Form;

  explicit ChainReader(Tree& tree) : tree_(tree) {
    chain_.inputs.emplace_back();
  }

  RltoolsChain Finish() && { return std::move(chain_); }

  absl::Status ReadLayer(const std::string& path, int depth) {
    // Links can make a group its own child, or repeat one without end.
    if (depth > kMaxDepth) {
      return BadLayer(path, "models are nested deeper than the limit of %d",
                      kMaxDepth);
    }
    if (++groups_ > kMaxNodes) {
      return Invalid("the model has more than the limit of %d layers",
                     kMaxNodes);
    }
    ASSIGN_OR_RETURN(const Group group, tree_.ReadGroup(path));
    const std::string type = TypeOf(group);
    if (type == "sequential") return ReadList(path + "/layers", depth);
    if (type == "mlp") return ReadMlp(path, group, depth);
    if (type == "dense") return ReadDense(path, group);
    if (type == "gru") return ReadGru(path);
    if (type == "standardize") return ReadStandardize(path, group);
    if (type == "sample_and_squash") return AddLayer(NodeName(path), type);
    if (type == "td3_sampling") {
      Add(Td3Head(NodeName(path)));
      return absl::OkStatus();
    }
    if (type == "embedding") return ReadEmbedding(path);
    if (type == "conv2d") return ReadConvolution(path, group);
    if (type == "max_pool2d") return ReadMaxPool(path, group);
    if (type == "avg_pool2d") {
      Expect(kImage);
      return AddLayer(NodeName(path), "reduce",
                      {{"method", std::string("mean")},
                       {"axes", std::vector<double>{0, 1}}});
    }
    if (type == "flatten") {
      Expect(kImage);
      return AddLayer(NodeName(path), "flat");
    }
    if (type == "unflatten") return ReadUnflatten(path, group);
    if (type == "resnet_block") return ReadResidualBlock(path, group, depth);
    if (type == "parallel") return ReadParallel(path, group, depth);
    if (type == "multi_agent_wrapper") return ReadAgents(path, group, depth);
    if (type.empty()) {
      return BadLayer(path,
                      "it has no type, and its contents fit no known layer");
    }
    if (type == "dynamic_conv2d" || type == "upsample2d") {
      return BadLayer(path, "RLtools' %s layer is not supported", Quote(type));
    }
    return BadLayer(path, "unknown layer type %s", Quote(type));
  }

 private:
  absl::Status ReadList(const std::string& path, int depth) {
    ASSIGN_OR_RETURN(const Group group, tree_.ReadGroup(path));
    return ReadNumbered(path, group, "", depth).status();
  }

  // Reads the children <prefix>0, <prefix>1, ... and returns their number.
  absl::StatusOr<int64_t> ReadNumbered(const std::string& path,
                                       const Group& group,
                                       const std::string& prefix, int depth) {
    const int64_t count = std::ranges::count_if(
        group.children,
        [&](const auto& child) { return absl::StartsWith(child, prefix); });
    for (int64_t i = 0; i < count; ++i) {
      const std::string child = absl::StrCat(prefix, i);
      const std::string layer = absl::StrCat(path, "/", child);
      if (!group.children.contains(child)) {
        return BadLayer(layer, "it is missing, but others follow it");
      }
      RETURN_IF_ERROR(ReadLayer(layer, depth + 1));
    }
    return count;
  }

  absl::Status ReadMlp(const std::string& path, const Group& group, int depth) {
    RETURN_IF_ERROR(ReadLayer(path + "/input_layer", depth + 1));
    int64_t hidden = 0;
    if (group.children.contains("hidden_layers")) {
      const std::string list = path + "/hidden_layers";
      ASSIGN_OR_RETURN(const Group layers, tree_.ReadGroup(list));
      ASSIGN_OR_RETURN(hidden, ReadNumbered(list, layers, "", depth));
    } else {
      ASSIGN_OR_RETURN(hidden,
                       ReadNumbered(path, group, "hidden_layer_", depth));
    }
    const auto declared = group.attributes.find("num_layers");
    if (declared != group.attributes.end() &&
        declared->second != absl::StrCat(hidden + 2)) {
      return BadLayer(path, "its num_layers is %s but it holds %d layers",
                      Quote(declared->second), hidden + 2);
    }
    if (group.children.contains("log_std")) {
      chain_.notices.push_back(absl::StrFormat(
          "Left out the log_std of %s: the output is the mean action.",
          Quote(path)));
      chain_.log_std = ReadVector(path, "log_std").value_or(Tensor()).values;
    }
    return ReadLayer(path + "/output_layer", depth + 1);
  }

  absl::Status ReadDense(const std::string& path, const Group& group) {
    ASSIGN_OR_RETURN(Tensor weights, ReadMatrix(path, "weights"));
    NodeSpec spec{NodeName(path),
                  std::make_shared<Combination>(weights.shape[0])};
    Expect(kVector, weights.shape[1]);
    spec.parameters["weights"] = std::move(weights);
    ASSIGN_OR_RETURN(spec.parameters["bias"], ReadVector(path, "biases"));
    Add(std::move(spec));
    return AddActivation(path, group);
  }

  absl::Status ReadEmbedding(const std::string& path) {
    ASSIGN_OR_RETURN(Tensor weights, ReadMatrix(path, "weights"));
    Expect(kVector, 1);
    RETURN_IF_ERROR(
        AddLayer(NodeName(path), "embedding_lookup",
                 {{"vocabulary", static_cast<double>(weights.shape[0])},
                  {"dim", static_cast<double>(weights.shape[1])}}));
    chain_.nodes.back().parameters["weights"] = std::move(weights);
    return AddLayer(NodeName(path) + ".flat", "flat");
  }

  absl::Status ReadConvolution(const std::string& path, const Group& group) {
    ASSIGN_OR_RETURN(Options options, WindowOf(path, group));
    ASSIGN_OR_RETURN(const auto filters,
                     SizesOf(path, group, {"output_channels"}));
    options["filters"] = filters[0];
    Expect(kImage);
    RETURN_IF_ERROR(AddLayer(NodeName(path), "convolution", options));
    auto& p = chain_.nodes.back().parameters;
    ASSIGN_OR_RETURN(p["weights"], ReadParameter(path, "weights"));
    ASSIGN_OR_RETURN(p["bias"], ReadVector(path, "biases"));

    const auto given = group.attributes.find("normalization");
    const std::string normalization =
        given != group.attributes.end()    ? given->second
        : group.children.contains("gamma") ? "unnamed"
                                           : "NONE";
    if (normalization == "BATCH_NORM") {
      RETURN_IF_ERROR(ReadBatchNorm(path));
    } else if (normalization != "NONE") {
      return BadLayer(
          path, "normalization %s is not supported; NONE and BATCH_NORM are",
          Quote(normalization));
    }
    return AddActivation(path, group);
  }

  absl::Status ReadBatchNorm(const std::string& path) {
    RETURN_IF_ERROR(AddLayer(NodeName(path) + ".norm", "batch_norm"));
    auto& p = chain_.nodes.back().parameters;
    for (const char* name : {"gamma", "beta"}) {
      ASSIGN_OR_RETURN(p[name], ReadVector(path, name));
    }
    for (const char* name : {"running_mean", "running_var"}) {
      ASSIGN_OR_RETURN(const auto values,
                       ReadStatistic(absl::StrCat(path, "/", name)));
      p[name] = {{std::ssize(values)}, {values.begin(), values.end()}};
    }
    return absl::OkStatus();
  }

  absl::Status ReadMaxPool(const std::string& path, const Group& group) {
    ASSIGN_OR_RETURN(const Options options, WindowOf(path, group));
    Expect(kImage);
    return AddLayer(NodeName(path), "pool", options);
  }

  absl::Status ReadUnflatten(const std::string& path, const Group& group) {
    ASSIGN_OR_RETURN(const auto shape,
                     SizesOf(path, group, {"height", "width", "channels"}));
    Expect(kVector, static_cast<int64_t>(shape[0] * shape[1] * shape[2]));
    return AddLayer(NodeName(path), "reshape", {{"shape", shape}});
  }

  absl::Status ReadResidualBlock(const std::string& path, const Group& group,
                                 int depth) {
    const ValueId input = current_;
    RETURN_IF_ERROR(ReadLayer(path + "/conv1", depth + 1));
    RETURN_IF_ERROR(ReadLayer(path + "/conv2", depth + 1));
    const ValueId main = std::exchange(current_, input);
    if (group.children.contains("downsample")) {
      RETURN_IF_ERROR(ReadLayer(path + "/downsample", depth + 1));
    }
    RETURN_IF_ERROR(AddLayer(NodeName(path), "add"));
    chain_.nodes.back().inputs.push_back(main);
    return AddLayer(NodeName(path) + ".activation", "activation",
                    {{"function", std::string("relu")}});
  }

  absl::Status ReadParallel(const std::string& path, const Group& group,
                            int depth) {
    if (current_ >= 0) {
      return BadLayer(path,
                      "a parallel model must come first, as each branch takes "
                      "an input of its own");
    }
    std::vector<std::string> branches;
    while (group.children.contains(absl::StrCat("branch_", branches.size()))) {
      branches.push_back(absl::StrCat("branch_", branches.size()));
    }
    if (branches.empty()) branches = {"pipeline_a", "pipeline_b"};
    std::vector<ValueId> results;
    for (const std::string& branch : branches) {
      if (!results.empty()) {
        chain_.inputs.emplace_back();
        current_ = -static_cast<ValueId>(chain_.inputs.size());
      }
      RETURN_IF_ERROR(ReadLayer(absl::StrCat(path, "/", branch), depth + 1));
      results.push_back(current_);
    }
    RETURN_IF_ERROR(AddLayer(NodeName(path), "concat"));
    chain_.nodes.back().inputs = results;
    if (!group.children.contains("head")) return absl::OkStatus();
    return ReadLayer(path + "/head", depth + 1);
  }

  // The agents become the lines of a matrix, which dense layers take as it is.
  absl::Status ReadAgents(const std::string& path, const Group& group,
                          int depth) {
    // Files that Reflexd 0.1 exported lack RLtools' group around the content.
    const std::string content = path + (group.children.contains("content")
                                            ? "/content"
                                            : "/multi_agent_wrapper/content");
    Expect(kAgents);
    const size_t split = chain_.nodes.size();
    Add({NodeName(path) + ".split"});
    first_features_ = 0;
    RETURN_IF_ERROR(ReadLayer(content, depth + 1));
    if (first_features_ == 0) return BadLayer(path, "it holds no dense layer");
    ASSIGN_OR_RETURN(
        chain_.nodes[split].layer,
        MakeLayer("reshape",
                  {{"shape", std::vector<double>{
                                 -1, static_cast<double>(first_features_)}}}));
    return AddLayer(NodeName(path), "flat");
  }

  absl::Status ReadGru(const std::string& path) {
    NodeSpec spec{NodeName(path)};
    auto& p = spec.parameters;
    ASSIGN_OR_RETURN(p["weights_input"], ReadMatrix(path, "weights_input"));
    ASSIGN_OR_RETURN(p["weights_hidden"], ReadMatrix(path, "weights_hidden"));
    ASSIGN_OR_RETURN(p["bias_input"], ReadVector(path, "biases_input"));
    ASSIGN_OR_RETURN(p["bias_hidden"], ReadVector(path, "biases_hidden"));
    ASSIGN_OR_RETURN(p["initial_h"], ReadVector(path, "initial_hidden_state"));
    spec.layer = std::make_shared<Gru>(p["weights_hidden"].shape[1]);
    Expect(kVector, p["weights_input"].shape[1]);
    Add(std::move(spec));
    return absl::OkStatus();
  }

  absl::Status ReadStandardize(const std::string& path, const Group& group) {
    NodeSpec spec{NodeName(path)};
    ASSIGN_OR_RETURN(spec.parameters["mean"], ReadVector(path, "mean"));
    ASSIGN_OR_RETURN(spec.parameters["precision"],
                     ReadVector(path, "precision"));
    RunningStatistics running;
    if (group.children.contains("running_mean")) {
      ASSIGN_OR_RETURN(running.mean, ReadStatistic(path + "/running_mean"));
      ASSIGN_OR_RETURN(running.stddev, ReadStatistic(path + "/running_std"));
    }
    if (group.children.contains("age")) {
      ASSIGN_OR_RETURN(const auto age, ReadStatistic(path + "/age"));
      running.batches = age[0];
    }
    Epsilon epsilon;  // Only our own exports have one.
    if (group.children.contains("epsilons")) {
      ASSIGN_OR_RETURN(const auto both, ReadStatistic(path + "/epsilons"));
      epsilon = {.of_stddev = both.front(), .of_variance = both.back()};
    }
    if (group.children.contains("min_divisor")) {
      ASSIGN_OR_RETURN(epsilon.floors, ReadStatistic(path + "/min_divisor"));
    }
    spec.layer =
        std::make_shared<Standardize>(std::move(running), std::move(epsilon));
    // It fits an image's channels too, so a later layer decides the form.
    Expect(kUnknown, std::ssize(spec.parameters["mean"].values));
    Add(std::move(spec));
    return absl::OkStatus();
  }

  // Stored as a parameter, as a group with a 'value', or as a plain dataset.
  absl::StatusOr<std::vector<double>> ReadStatistic(std::string path) {
    if (const auto group = tree_.ReadGroup(path); group.ok()) {
      if (group->children.contains("parameters")) {
        path += "/parameters";
      } else if (group->children.contains("value")) {
        path += "/value";
      }
    }
    ASSIGN_OR_RETURN(const Tensor tensor, tree_.ReadDataset(path));
    return std::vector<double>(tensor.values.begin(), tensor.values.end());
  }

  absl::StatusOr<Tensor> ReadParameter(const std::string& path,
                                       const char* name) {
    return tree_.ReadDataset(absl::StrCat(path, "/", name, "/parameters"));
  }

  absl::StatusOr<Tensor> ReadMatrix(const std::string& path, const char* name) {
    ASSIGN_OR_RETURN(Tensor tensor, ReadParameter(path, name));
    if (tensor.shape.size() == 2) return tensor;
    return BadLayer(path, "'%s' has shape %s where a matrix is needed", name,
                    ShapeText(tensor.shape));
  }

  // Until October 2025, vectors were saved as [1, N].
  absl::StatusOr<Tensor> ReadVector(const std::string& path, const char* name) {
    ASSIGN_OR_RETURN(Tensor tensor, ReadParameter(path, name));
    if (tensor.shape.size() == 2 && tensor.shape[0] == 1) {
      tensor.shape = {tensor.shape[1]};
    }
    return tensor;
  }

  // The first layer after an input that has a form in mind gives it that form.
  void Expect(RltoolsInput::Form form, int64_t features = 0) {
    RltoolsInput& input = chain_.inputs.back();
    if (input.form == kUnknown) input.form = form;
    if (input.features == 0) input.features = features;
    if (first_features_ == 0) first_features_ = features;
  }

  void Add(NodeSpec spec) {
    spec.inputs = {
        std::exchange(current_, static_cast<ValueId>(chain_.nodes.size()))};
    chain_.nodes.push_back(std::move(spec));
  }

  absl::Status AddLayer(std::string name, absl::string_view type,
                        const Options& options = {}) {
    auto layer = MakeLayer(type, options);
    RETURN_IF_ERROR(Within("layer " + Quote(name), layer.status()));
    Add({std::move(name), *std::move(layer)});
    return absl::OkStatus();
  }

  absl::Status AddActivation(const std::string& path, const Group& group) {
    ASSIGN_OR_RETURN(const std::string function, ActivationOf(path, group));
    if (function == "identity") return absl::OkStatus();
    return AddLayer(NodeName(path) + ".activation", "activation",
                    {{"function", function}});
  }

  Tree& tree_;
  RltoolsChain chain_;
  ValueId current_ = -1;        // What the next layer reads.
  int64_t first_features_ = 0;  // Of the first layer since this was cleared.
  int64_t groups_ = 0;
};

}  // namespace

absl::StatusOr<RltoolsChain> ReadRltoolsChain(Tree& tree) {
  ChainReader reader(tree);
  RETURN_IF_ERROR(reader.ReadLayer("/actor", 0));
  return std::move(reader).Finish();
}

NodeSpec Td3Head(std::string name) {
  return {std::move(name), std::make_shared<Bound>()};
}

void FillTd3Head(NodeSpec& spec, int64_t features) {
  spec.parameters["lower"] = Tensor::Filled({features}, -1);
  spec.parameters["upper"] = Tensor::Filled({features}, 1);
}

}  // namespace reflexd
