#include "core/exports/rltools_modules.h"

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "core/base/text.h"
#include "core/exports/writers.h"
#include "core/layers/standardize.h"
#include "core/ops/emitter.h"

namespace reflexd::exports {
namespace {

constexpr int kMaxNesting = 16;
constexpr ValueId kAnInput = -1;

absl::Status NotInRltools(const Node& node, absl::string_view why) {
  return CannotHold("RLtools", node,
                    absl::StrCat(why, "; use the format onnx or cpp"));
}

bool Is(const Node* node, absl::string_view type) {
  return node != nullptr && node->layer->type() == type;
}

template <typename T>
T OptionOr(const Node& node, const char* name, T fallback) {
  const Options options = node.layer->options();
  const auto given = options.find(name);
  const T* value =
      given == options.end() ? nullptr : std::get_if<T>(&given->second);
  return value == nullptr ? fallback : *value;
}

// A plain step makes an activation of a Sample layer.
bool Activates(const Node* node) {
  return Is(node, "activation") || Is(node, "sample");
}

std::string FunctionOf(const Node& activation) {
  const auto sampled = OptionOr<std::string>(activation, "distribution", "");
  if (sampled == "squashed_gaussian") return "tanh";
  if (sampled == "categorical") return "argmax";
  return OptionOr<std::string>(activation, "function", "identity");
}

bool AllAre(absl::Span<const float> values, float value) {
  return std::ranges::count(values, value) == std::ssize(values);
}

std::shared_ptr<const Tensor> VectorOf(const std::vector<double>& values) {
  return std::make_shared<const Tensor>(
      Tensor{{std::ssize(values)}, {values.begin(), values.end()}});
}

// Walks back from the output. Each Take adds one of RLtools' layers to `chain`,
// and returns the value that it reads.
class ModuleFinder {
 public:
  explicit ModuleFinder(const Graph& graph)
      : graph_(graph), producers_(graph.values().size()) {
    for (const Node& node : graph.nodes()) producers_[node.outputs[0]] = &node;
  }

  absl::StatusOr<Modules> Find() && {
    RETURN_IF_ERROR(TakeChain(graph_.outputs()[0].value, 0, found_.chain));
    return std::move(found_);
  }

 private:
  using Chain = std::vector<Module>;

  // Looks through the layers that change nothing when a model is served.
  ValueId Source(ValueId value) const {
    for (const Node* node; (node = producers_[value]) != nullptr;) {
      const bool idle = Is(node, "dropout") ||
                        (Activates(node) && FunctionOf(*node) == "identity") ||
                        (Reshapes(node) &&
                         graph_.shape(node->inputs[0]) == graph_.shape(value));
      if (!idle) break;
      value = node->inputs[0];
    }
    return value;
  }
  const Node* Producer(ValueId value) const {
    return producers_[Source(value)];
  }
  const Node* Before(const Node& node) const {
    return Producer(node.inputs[0]);
  }
  static bool Reshapes(const Node* node) {
    return Is(node, "flat") || Is(node, "reshape");
  }
  bool Maps(const Node& node, size_t from_rank, size_t to_rank) const {
    return graph_.shape(node.inputs[0]).size() == from_rank &&
           graph_.shape(node.outputs[0]).size() == to_rank;
  }

  // The first primitive of a layer, in which its options have been resolved.
  ops::Primitive PrimitiveOf(const Node& node) const {
    ops::Program program;
    ops::Emitter emitter(program);
    ops::Operands in{.emitter = emitter,
                     .output_shape = graph_.shape(node.outputs[0])};
    in.inputs.push_back(emitter.NewBuffer(ops::Buffer::Kind::kInput,
                                          graph_.shape(node.inputs[0])));
    for (const Parameter& parameter : node.parameters) {
      in.parameters.push_back(emitter.Constant(parameter.tensor));
    }
    node.layer->Emit(in);
    return program.ops.empty() ? ops::Primitive() : program.ops[0].primitive;
  }

  // All the way to an input port.
  absl::Status TakeChain(ValueId value, int depth, Chain& chain) {
    while (value != kAnInput) {
      ASSIGN_OR_RETURN(value, Take(value, depth, chain));
    }
    std::ranges::reverse(chain);
    return absl::OkStatus();
  }

  absl::StatusOr<ValueId> TakeInput(ValueId value) {
    const auto& ports = graph_.inputs();
    const size_t port =
        std::ranges::find(ports, value, &Port::value) - ports.begin();
    if (port < ports.size() && std::ranges::count(found_.inputs, port) == 0) {
      found_.inputs.push_back(port);
      return kAnInput;
    }
    for (const Node& node : graph_.nodes()) {
      if (std::ranges::count(node.outputs, value) > 0) {
        return NotInRltools(node, "it has no layer with several results");
      }
    }
    const std::string why = absl::StrCat(
        "it reads ", Quote(graph_.values()[value].name),
        port < ports.size() ? ", and an input feeds only one branch"
                            : ", and only a GRU has a state");
    if (last_ != nullptr) return NotInRltools(*last_, why);
    return absl::FailedPreconditionError("RLtools cannot hold the output: " +
                                         why);
  }

  absl::StatusOr<ValueId> Take(ValueId value, int depth, Chain& chain) {
    const Node* node = Producer(value);
    if (node == nullptr) return TakeInput(Source(value));
    if (!taken_.insert(node).second || depth > kMaxNesting) {
      return NotInRltools(*node, "its models do not branch like this one");
    }
    last_ = node;
    std::string function = "IDENTITY";
    if (Activates(node)) {
      if (Is(Before(*node), "add") && FunctionOf(*node) == "relu") {
        return TakeResidualBlock(*Before(*node), depth, chain);
      }
      ASSIGN_OR_RETURN(function, ActivationName(*node));
      last_ = node = Before(*node);
    }
    const Node* norm = nullptr;
    if (Is(node, "batch_norm")) {
      norm = std::exchange(node, Before(*node));
      if (!Is(node, "convolution") ||
          static_cast<float>(OptionOr(*norm, "epsilon", 1e-5)) != 1e-5F) {
        return NotInRltools(*norm,
                            "it has a batch norm only after a convolution, and "
                            "with an epsilon of 1e-5");
      }
    }
    if (Is(node, "concat")) return TakeBranches(*node, depth, chain);
    if (Reshapes(node) && Maps(*node, 2, 1)) {
      return Is(Before(*node), "embedding_lookup")
                 ? TakeEmbedding(*Before(*node), chain)
                 : TakeAgents(*node, depth, chain);
    }
    Module& module = chain.emplace_back(Module{.origin = node->name});
    if (Is(node, "combination") || Is(node, "convolution")) {
      FillLinear(*node, function, module);
    }
    RETURN_IF_ERROR(Is(node, "convolution")
                        ? FillConvolution(*node, norm, module)
                        : Fill(*node, module));
    return node->inputs[0];
  }

  absl::StatusOr<std::string> ActivationName(const Node& node) const {
    const std::string function = FunctionOf(node);
    if (function != "relu" && function != "tanh" && function != "fast_tanh" &&
        function != "sigmoid" && function != "gelu_rltools") {
      return NotInRltools(
          node, absl::StrCat("it has no ", function,
                             ", only relu, tanh, fast_tanh, sigmoid and "
                             "gelu_rltools"));
    }
    const Node* before = Before(node);
    if (!Is(before, "combination") && !Is(before, "convolution") &&
        !Is(before, "batch_norm")) {
      return NotInRltools(node,
                          "it has an activation only as part of a dense layer "
                          "or a convolution");
    }
    return function == "gelu_rltools" ? "GELU"
                                      : absl::AsciiStrToUpper(function);
  }

  static void FillLinear(const Node& node, const std::string& function,
                         Module& module) {
    const auto& weights = node.parameters[0].tensor;
    module.type = Is(&node, "convolution") ? "conv2d" : "dense";
    module.attributes["activation_function"] = function;
    module.datasets["weights/parameters"] = weights;
    module.datasets["biases/parameters"] =
        node.parameters.size() > 1
            ? node.parameters[1].tensor
            : VectorOf(std::vector<double>(weights->shape[0]));
  }

  absl::Status FillWindow(const Node& node, const ops::Window& height,
                          const ops::Window& width, Module& module) const {
    for (const ops::Window& w : {height, width}) {
      if (!Maps(node, 3, 3) || w.dilation != 1 || w.before != w.after ||
          w.out != (w.in + 2 * w.before - w.kernel) / w.stride + 1) {
        return NotInRltools(node,
                            "its windows are 2-D, with even padding, and "
                            "without dilation or ceil_mode");
      }
    }
    module.attributes.insert({{"kernel_height", absl::StrCat(height.kernel)},
                              {"kernel_width", absl::StrCat(width.kernel)},
                              {"stride_h", absl::StrCat(height.stride)},
                              {"stride_w", absl::StrCat(width.stride)},
                              {"padding_h", absl::StrCat(height.before)},
                              {"padding_w", absl::StrCat(width.before)}});
    return absl::OkStatus();
  }

  absl::Status FillConvolution(const Node& node, const Node* norm,
                               Module& module) const {
    const auto op = std::get<ops::Convolution>(PrimitiveOf(node));
    if (op.groups != 1) return NotInRltools(node, "it has no groups");
    module.attributes.insert(
        {{"input_channels", absl::StrCat(op.channels)},
         {"output_channels", absl::StrCat(op.filters)},
         {"normalization", norm == nullptr ? "NONE" : "BATCH_NORM"}});
    for (size_t i = 0; norm != nullptr && i < norm->parameters.size(); ++i) {
      const Parameter& parameter = norm->parameters[i];
      module
          .datasets[parameter.name + (parameter.trained ? "/parameters" : "")] =
          parameter.tensor;
    }
    return FillWindow(node, op.height, op.width, module);
  }

  absl::Status FillGru(const Node& node, Module& module) {
    const auto state = std::ranges::find(
        graph_.states(), Source(node.inputs[1]), &State::current);
    if (state == graph_.states().end() || Producer(state->next) != &node) {
      return NotInRltools(node, "its GRU's state is the GRU's last result");
    }
    module.type = "gru";
    module.datasets = {{"weights_input/parameters", node.parameters[0].tensor},
                       {"weights_hidden/parameters", node.parameters[1].tensor},
                       {"biases_input/parameters", node.parameters[2].tensor},
                       {"biases_hidden/parameters", node.parameters[3].tensor},
                       {"initial_hidden_state/parameters", state->initial}};
    if (OptionOr(node, "fast_tanh", false)) found_.fast_grus.push_back(&node);
    return absl::OkStatus();
  }

  static void FillStandardize(const Node& node, Module& module) {
    module.type = "standardize";
    module.datasets = {{"mean/parameters", node.parameters[0].tensor},
                       {"precision/parameters", node.parameters[1].tensor}};
    const auto& layer = static_cast<const Standardize&>(*node.layer);
    // RLtools has no epsilon, and reads only the datasets that it knows.
    const Epsilon epsilon =
        layer.epsilon().Unfolded(node.parameter(Standardize::kPrecision));
    if (epsilon.of_stddev > 0 || epsilon.of_variance > 0) {
      module.datasets["epsilons/value"] =
          VectorOf({epsilon.of_stddev, epsilon.of_variance});
    }
    if (!epsilon.floors.empty())
      module.datasets["min_divisor/value"] = VectorOf(epsilon.floors);
    const RunningStatistics& running = layer.running();
    if (running.mean.empty()) return;
    module.datasets["running_mean/parameters"] = VectorOf(running.mean);
    module.datasets["running_std/parameters"] = VectorOf(running.stddev);
    module.datasets["age/value"] = std::make_shared<const Tensor>(
        Tensor{{1, 1}, {static_cast<float>(running.batches)}});
  }

  bool AveragesImage(const Node& node) const {
    if (!Is(&node, "reduce") || !Maps(node, 3, 1)) return false;
    const ops::Primitive primitive = PrimitiveOf(node);
    const auto* op = std::get_if<ops::Reduce>(&primitive);
    const Shape& image = graph_.shape(node.inputs[0]);
    return op != nullptr && op->method == ops::Reduce::Method::kMean &&
           op->length == image[0] * image[1] && op->inner == image[2];
  }

  absl::Status Fill(const Node& node, Module& module) {
    if (Is(&node, "gru")) return FillGru(node, module);
    if (Is(&node, "pool")) {
      const auto op = std::get<ops::Pool>(PrimitiveOf(node));
      if (op.method != ops::Pool::Method::kMax) {
        return NotInRltools(node, "it averages only over a whole image");
      }
      module.type = "max_pool2d";
      return FillWindow(node, op.height, op.width, module);
    }
    if (Is(&node, "bound")) {
      if (AllAre(node.parameter(0), -1) && AllAre(node.parameter(1), 1)) {
        return absl::OkStatus();
      }
      return NotInRltools(node, "it clamps only to [-1, 1], as a TD3 head");
    }
    if (Is(&node, "standardize")) {
      FillStandardize(node, module);
    } else if (Is(&node, "sample_and_squash")) {
      module.type = "sample_and_squash";
    } else if (AveragesImage(node)) {
      module.type = "avg_pool2d";
    } else if (Reshapes(&node) && Maps(node, 3, 1)) {
      module.type = "flatten";
    } else if (Reshapes(&node) && Maps(node, 1, 3)) {
      const Shape& image = graph_.shape(node.outputs[0]);
      module.type = "unflatten";
      module.attributes = {{"height", absl::StrCat(image[0])},
                           {"width", absl::StrCat(image[1])},
                           {"channels", absl::StrCat(image[2])}};
    } else if (!Is(&node, "combination")) {
      return NotInRltools(node, "it has no such layer");
    }
    return absl::OkStatus();
  }

  absl::StatusOr<ValueId> TakeEmbedding(const Node& node, Chain& chain) {
    if (graph_.shape(node.inputs[0]) != Shape{1} ||
        OptionOr(node, "scale", false) ||
        OptionOr(node, "zero_padding_output", false) ||
        OptionOr<std::string>(node, "positional", "none") != "none") {
      return NotInRltools(node, "its embedding is a plain table for one id");
    }
    chain.push_back({"embedding",
                     node.name,
                     {},
                     {{"weights/parameters", node.parameters[0].tensor}}});
    return node.inputs[0];
  }

  // `join` flattens the agents' lines, which an earlier reshape has made.
  absl::StatusOr<ValueId> TakeAgents(const Node& join, int depth,
                                     Chain& chain) {
    Chain content;
    ValueId value = join.inputs[0];
    for (const Node* node; (node = Producer(value)) != nullptr;) {
      if (Reshapes(node) && Maps(*node, 1, 2) && !content.empty()) {
        std::ranges::reverse(content);
        chain.push_back(
            {.type = "multi_agent_wrapper",
             .origin = join.name,
             .parts = {{"multi_agent_wrapper/content", std::move(content)}}});
        return node->inputs[0];
      }
      ASSIGN_OR_RETURN(value, Take(value, depth + 1, content));
      if (value == kAnInput) break;
    }
    return NotInRltools(join, "it flattens only images");
  }

  // The value before the convolution that gives `value`, or kAnInput.
  ValueId BeforeConvolution(ValueId value) const {
    const Node* node = value == kAnInput ? nullptr : Producer(value);
    if (Is(node, "activation")) node = Before(*node);
    if (Is(node, "batch_norm")) node = Before(*node);
    return Is(node, "convolution") ? Source(node->inputs[0]) : kAnInput;
  }

  absl::StatusOr<ValueId> TakeResidualBlock(const Node& sum, int depth,
                                            Chain& chain) {
    for (size_t side = 0; sum.inputs.size() == 2 && side < 2; ++side) {
      const ValueId skip = Source(sum.inputs[side]);
      const ValueId main = sum.inputs[1 - side];
      const ValueId input = BeforeConvolution(BeforeConvolution(main));
      if (input == kAnInput ||
          (input != skip && input != BeforeConvolution(skip))) {
        continue;
      }
      Module block{.type = "resnet_block", .origin = sum.name};
      ASSIGN_OR_RETURN(const ValueId middle,
                       Take(main, depth, block.parts["conv2"]));
      RETURN_IF_ERROR(Take(middle, depth, block.parts["conv1"]).status());
      if (input != skip) {
        RETURN_IF_ERROR(Take(skip, depth, block.parts["downsample"]).status());
      }
      chain.push_back(std::move(block));
      return input;
    }
    return NotInRltools(sum, "it adds only in a block of two convolutions");
  }

  absl::StatusOr<ValueId> TakeBranches(const Node& join, int depth,
                                       Chain& chain) {
    const auto rank = static_cast<double>(graph_.shape(join.outputs[0]).size());
    const double axis = OptionOr(join, "axis", -1.0);
    if (axis != -1 && axis != rank - 1) {
      return NotInRltools(join, "it joins only on the last axis");
    }
    Module parallel{.type = "parallel", .origin = join.name};
    for (size_t i = 0; i < join.inputs.size(); ++i) {
      Chain& branch = parallel.parts[absl::StrCat("branch_", i)];
      last_ = &join;
      RETURN_IF_ERROR(TakeChain(join.inputs[i], depth + 1, branch));
      if (branch.empty()) {
        return NotInRltools(join, "it joins only the results of layers");
      }
    }
    chain.push_back(std::move(parallel));
    return kAnInput;
  }

  const Graph& graph_;
  std::vector<const Node*> producers_;  // Of the values that come first.
  std::set<const Node*> taken_;
  const Node* last_ = nullptr;
  Modules found_;
};

}  // namespace

absl::StatusOr<Modules> FindModules(const Graph& graph) {
  ASSIGN_OR_RETURN(Modules modules, ModuleFinder(graph).Find());
  if (graph.outputs().size() > 1) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "RLtools cannot hold output %s, as its models have only one; use the "
        "format onnx or cpp",
        Quote(graph.outputs()[1].name)));
  }
  return modules;
}

}  // namespace reflexd::exports
