#include "core/formats/rltools_layers.h"

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/layers/activation.h"
#include "core/layers/bound.h"
#include "core/layers/combination.h"
#include "core/layers/gru.h"
#include "core/layers/sample_and_squash.h"
#include "core/layers/standardize.h"

namespace reflexd {
namespace {

constexpr int kMaxDepth = 16;

constexpr absl::string_view kUnsupportedTypes[] = {
    "avg_pool2d", "conv2d",       "dynamic_conv2d",      "embedding",
    "flatten",    "max_pool2d",   "multi_agent_wrapper", "parallel",
    "unflatten",  "resnet_block", "upsample2d"};

struct NamedActivation {
  const char* name;
  ActivationFunction function;
};
constexpr NamedActivation kActivations[] = {
    {"IDENTITY", ActivationFunction::kIdentity},
    {"RELU", ActivationFunction::kRelu},
    {"GELU", ActivationFunction::kGeluRltools},
    {"TANH", ActivationFunction::kTanh},
    {"FAST_TANH", ActivationFunction::kFastTanh},
    {"SIGMOID", ActivationFunction::kSigmoid},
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
      {"biases", "dense"},
      {"weights", "embedding"},
      {"precision", "standardize"},
      {"log_alpha", "sample_and_squash"},
      {"pre_squashing", "sample_and_squash"},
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

absl::StatusOr<ActivationFunction> ActivationOf(const std::string& path,
                                                const Group& group) {
  const auto given = group.attributes.find("activation_function");
  if (given == group.attributes.end()) {
    return BadLayer(path,
                    "it has no activation_function attribute, which RLtools "
                    "writes since February 2025; save it with a newer RLtools");
  }
  std::vector<const char*> names;
  for (const auto& [name, function] : kActivations) {
    if (given->second == name) return function;
    names.push_back(name);
  }
  return BadLayer(path, "unknown activation %s; the known ones are %s",
                  Quote(given->second), absl::StrJoin(names, ", "));
}

class ChainReader {
 public:
  explicit ChainReader(Tree& tree) : tree_(tree) {}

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
    if (type == "sample_and_squash") {
      chain_.nodes.push_back(
          {NodeName(path), std::make_shared<SampleAndSquash>()});
      return absl::OkStatus();
    }
    if (type == "td3_sampling") {
      chain_.nodes.push_back(Td3Head(NodeName(path)));
      return absl::OkStatus();
    }
    if (type.empty()) {
      return BadLayer(path,
                      "it has no type, and its contents fit no known layer");
    }
    if (std::ranges::count(kUnsupportedTypes, absl::string_view(type)) > 0) {
      return BadLayer(path, "RLtools' %s layer is not supported yet",
                      Quote(type));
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
    }
    return ReadLayer(path + "/output_layer", depth + 1);
  }

  absl::Status ReadDense(const std::string& path, const Group& group) {
    ASSIGN_OR_RETURN(const ActivationFunction function,
                     ActivationOf(path, group));
    ASSIGN_OR_RETURN(Tensor weights, ReadMatrix(path, "weights"));
    NodeSpec spec{NodeName(path),
                  std::make_shared<Combination>(weights.shape[0])};
    const int64_t features = weights.shape[1];
    spec.parameters["weights"] = std::move(weights);
    ASSIGN_OR_RETURN(spec.parameters["bias"], ReadVector(path, "biases"));
    Add(std::move(spec), features);
    if (function != ActivationFunction::kIdentity) {
      chain_.nodes.push_back({NodeName(path) + ".activation",
                              std::make_shared<Activation>(function)});
    }
    return absl::OkStatus();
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
    const int64_t features = p["weights_input"].shape[1];
    Add(std::move(spec), features);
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
    spec.layer = std::make_shared<Standardize>(std::move(running));
    const int64_t features = std::ssize(spec.parameters["mean"].values);
    Add(std::move(spec), features);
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

  void Add(NodeSpec spec, int64_t features) {
    if (chain_.nodes.empty()) chain_.features = features;
    chain_.nodes.push_back(std::move(spec));
  }

  Tree& tree_;
  RltoolsChain chain_;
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
