#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/formats/description.h"
#include "core/graph/builder.h"
#include "core/layers/activation.h"
#include "core/layers/combination.h"
#include "core/layers/registry.h"
#include "core/layers/standardize.h"

namespace reflexd {
namespace {

constexpr char kParametersHint[] =
    "weights and other tensors go under 'parameters'";

absl::StatusOr<std::string> TextOr(const Json& json, absl::string_view key,
                                   std::string fallback) {
  if (json.Find(key) == nullptr) return fallback;
  return json.Text(key);
}

absl::StatusOr<ElementType> ReadType(const Json& port) {
  ASSIGN_OR_RETURN(const std::string name, TextOr(port, "dtype", "float32"));
  return ParseElementType(name);
}

absl::StatusOr<std::optional<Initializer>> ReadInitializer(const Json& json) {
  const bool seeded = json.Find("seed") != nullptr;
  if (!seeded && json.Find("init") == nullptr) return std::nullopt;
  Initializer initializer;
  if (seeded) {
    ASSIGN_OR_RETURN(initializer.seed, json.Whole("seed"));
  }
  ASSIGN_OR_RETURN(const std::string scheme, TextOr(json, "init", "uniform"));
  if (scheme == "glorot") {
    initializer.scheme = Initializer::Scheme::kGlorot;
  } else if (scheme != "uniform") {
    return Invalid("unknown 'init' %s; use uniform or glorot", Quote(scheme));
  }
  return initializer;
}

// Every key of a layer that is not structure is one of its options.
absl::StatusOr<LayerPtr> ReadLayerKind(const Json& json,
                                       const std::string& type) {
  constexpr absl::string_view kStructure[] = {"name", "type", "inputs",
                                              "activation", "parameters"};
  Options options;
  for (const auto& [key, value] : *json.As<Json::Object>()) {
    if (std::ranges::count(kStructure, absl::string_view(key)) > 0) continue;
    if (const auto* flag = value.As<bool>()) {
      options[key] = *flag;
    } else if (const auto* number = value.As<double>()) {
      options[key] = *number;
    } else if (const auto* text = value.As<std::string>()) {
      options[key] = *text;
    } else if (const auto* numbers = value.As<Json::Numbers>()) {
      options[key] = *numbers;
    } else {
      return Invalid("%s is neither a key of a layer nor a valid option; %s",
                     Quote(key), kParametersHint);
    }
  }
  absl::StatusOr<LayerPtr> layer = MakeLayer(type, options);
  if (absl::StartsWith(layer.status().message(), "unknown option")) {
    return Invalid("%s (%s)", layer.status().message(), kParametersHint);
  }
  return layer;
}

class Reader {
 public:
  Reader(Format format, const TensorDecoder& decode)
      : format_(format), decode_(decode) {}

  absl::StatusOr<Checkpoint> Read(const Json& json) && {
    RETURN_IF_ERROR(CheckFormatVersion(json));
    RETURN_IF_ERROR(
        json.CheckKeys({"inputs", "layers", "outputs", "states", "seed", "init",
                        "example", "metadata", "format_version"}));
    ASSIGN_OR_RETURN(initializer_, ReadInitializer(json));
    RETURN_IF_ERROR(Within("metadata", ReadMetadata(json)));
    RETURN_IF_ERROR(Each(json, "inputs", &Reader::ReadInput));
    if (!last_) {
      return Invalid(
          R"(the model has no input; add "inputs": [{"shape": [N]}])");
    }
    RETURN_IF_ERROR(Each(json, "states", &Reader::ReadState));
    RETURN_IF_ERROR(Each(json, "layers", &Reader::ReadLayer));
    RETURN_IF_ERROR(Each(json, "states", &Reader::ReadNextState));
    if (json.Find("outputs") != nullptr) {
      ASSIGN_OR_RETURN(const Json::List* outputs, json.Items("outputs"));
      several_outputs_ = outputs->size() > 1;
      RETURN_IF_ERROR(Each(json, "outputs", &Reader::ReadOutput));
    } else if (layers_ == 0) {
      return Invalid("the model has no 'layers'");
    } else {
      RETURN_IF_ERROR(builder_.AddOutput("output", *last_));
    }
    ASSIGN_OR_RETURN(Graph graph, std::move(builder_).Build());
    Checkpoint checkpoint{.graph = std::move(graph), .format = format_};
    if (const Json* example = json.Find("example")) {
      ASSIGN_OR_RETURN(
          checkpoint.example,
          Within("example", ReadExample(*example, checkpoint.graph)));
    }
    if (initialized_ > 0) {
      checkpoint.notices.push_back(absl::StrFormat(
          "%d of %d parameters are untrained, initialized from seed %d.",
          initialized_, checkpoint.graph.ParameterCount(), initializer_->seed));
    }
    return checkpoint;
  }

 private:
  absl::Status Each(const Json& json, const char* key,
                    absl::Status (Reader::*read)(const Json&)) {
    ASSIGN_OR_RETURN(const Json::List* items, json.Items(key));
    for (size_t i = 0; i < items->size(); ++i) {
      RETURN_IF_ERROR(
          Within(absl::StrCat(key, "[", i, "]"), (this->*read)((*items)[i])));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<ValueId> Find(const std::string& name) const {
    const auto found = activated_.find(name);
    return found != activated_.end() ? found->second : builder_.Find(name);
  }

  absl::StatusOr<ValueId> Find(const Json& json, absl::string_view key) const {
    ASSIGN_OR_RETURN(const std::string name, json.Text(key));
    return Find(name);
  }

  // Counts values that take memory here but no room in the file.
  absl::Status Generate(const Shape& shape) {
    generated_ += ElementCount(shape);
    if (generated_ <= kMaxGeneratedValues) return absl::OkStatus();
    return Invalid(
        "the description asks for more than the limit of %d values that it "
        "does not list; make the layers smaller",
        kMaxGeneratedValues);
  }

  absl::StatusOr<Tensor> ReadTensor(const Json& json, const Shape& shape) {
    RETURN_IF_ERROR(CheckedElementCount(shape, kMaxParameterCount).status());
    const bool one_for_all =
        json.As<double>() != nullptr || json.As<std::string>() != nullptr;
    if (format_ == Format::kJson && one_for_all)
      RETURN_IF_ERROR(Generate(shape));
    return decode_(json, shape);
  }

  absl::Status ReadMetadata(const Json& json) {
    ASSIGN_OR_RETURN(const Json::Object* members, json.Members("metadata"));
    for (const auto& [key, value] : *members) {
      const auto* text = value.As<std::string>();
      RETURN_IF_ERROR(builder_.SetMetadata(
          key,
          text != nullptr ? *text : PrintJson(value, JsonStyle::kCompact)));
    }
    return absl::OkStatus();
  }

  absl::Status ReadInput(const Json& json) {
    RETURN_IF_ERROR(json.CheckKeys({"name", "shape", "dtype"}));
    ASSIGN_OR_RETURN(const ElementType type, ReadType(json));
    ASSIGN_OR_RETURN(const std::string name, TextOr(json, "name", "input"));
    ASSIGN_OR_RETURN(Shape shape, json.Wholes("shape"));
    ASSIGN_OR_RETURN(const ValueId value,
                     builder_.AddInput(name, std::move(shape), type));
    if (!last_) last_ = value;
    return absl::OkStatus();
  }

  absl::Status ReadState(const Json& json) {
    RETURN_IF_ERROR(json.CheckKeys({"name", "shape", "initial", "next"}));
    ASSIGN_OR_RETURN(const std::string name, json.Text("name"));
    ASSIGN_OR_RETURN(const Shape shape, json.Wholes("shape"));
    RETURN_IF_ERROR(CheckedElementCount(shape, kMaxStateSize).status());
    Tensor initial = Tensor::Filled(shape, 0);
    if (const Json* given = json.Find("initial")) {
      ASSIGN_OR_RETURN(initial, Within("initial", ReadTensor(*given, shape)));
    }
    return builder_.AddState(name, std::move(initial)).status();
  }

  absl::Status ReadNextState(const Json& json) {
    ASSIGN_OR_RETURN(const ValueId state, Find(json, "name"));
    ASSIGN_OR_RETURN(const ValueId next, Find(json, "next"));
    return builder_.SetNextState(state, next);
  }

  absl::Status ReadOutput(const Json& json) {
    RETURN_IF_ERROR(json.CheckKeys({"name", "value", "dtype"}));
    ASSIGN_OR_RETURN(const ElementType type, ReadType(json));
    ASSIGN_OR_RETURN(const std::string name, TextOr(json, "name", "output"));
    ValueId value = *last_;
    if (json.Find("value") != nullptr || several_outputs_) {
      ASSIGN_OR_RETURN(value, Find(json, "value"));
    }
    return builder_.AddOutput(name, value, type);
  }

  absl::Status ReadLayer(const Json& json) {
    ASSIGN_OR_RETURN(std::string type, json.Text("type"));
    if (type == "dense") type = Combination::kType;
    ASSIGN_OR_RETURN(const std::string name,
                     TextOr(json, "name", absl::StrCat(type, "_", layers_++)));
    const std::string context = "layer " + Quote(name);
    NodeSpec spec{.name = name, .initializer = initializer_};
    ASSIGN_OR_RETURN(spec.layer, Within(context, ReadLayerKind(json, type)));
    if (type != "constant" || json.Find("inputs") != nullptr) {
      ASSIGN_OR_RETURN(spec.inputs, Within(context, ReadWiring(json)));
    }
    RETURN_IF_ERROR(Within(context, ReadParameters(json, spec)));
    ASSIGN_OR_RETURN(last_, builder_.AddNode(std::move(spec)));
    node_numbers_[name] = builder_.nodes().size() - 1;
    if (json.Find("activation") == nullptr) return absl::OkStatus();
    return Within(context, ReadActivation(json, name));
  }

  absl::Status ReadActivation(const Json& json, const std::string& name) {
    ASSIGN_OR_RETURN(const std::string function, json.Text("activation"));
    NodeSpec spec{.name = name + ".activation", .inputs = {*last_}};
    ASSIGN_OR_RETURN(spec.layer,
                     MakeLayer(Activation::kType, {{"function", function}}));
    ASSIGN_OR_RETURN(last_, builder_.AddNode(std::move(spec)));
    activated_[name] = *last_;
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<ValueId>> ReadWiring(const Json& json) const {
    if (json.Find("inputs") == nullptr) return std::vector<ValueId>{*last_};
    ASSIGN_OR_RETURN(const Json::List* names, json.Items("inputs"));
    std::vector<ValueId> inputs;
    for (const Json& item : *names) {
      const auto* name = item.As<std::string>();
      if (name == nullptr) return Invalid("'inputs' must be a list of names");
      ASSIGN_OR_RETURN(inputs.emplace_back(), Find(*name));
    }
    return inputs;
  }

  absl::Status ReadParameters(const Json& json, NodeSpec& spec) {
    std::vector<Shape> shapes;
    for (const ValueId input : spec.inputs) {
      shapes.push_back(builder_.shape(input));
    }
    std::map<std::string, Shape> known;
    if (shapes.size() == 1) {
      for (const CarriedSpec& carried : spec.layer->carried(shapes[0])) {
        RETURN_IF_ERROR(
            CheckedElementCount(carried.shape, kMaxStateSize).status());
        shapes.push_back(carried.shape);
        known["initial_" + carried.name] = carried.shape;
      }
    }
    ASSIGN_OR_RETURN(const Signature signature, spec.layer->Resolve(shapes));
    for (const ParameterSpec& wanted : signature.parameters) {
      known[wanted.name] = wanted.shape;
    }

    ASSIGN_OR_RETURN(const Json::Object* given, json.Members("parameters"));
    for (const auto& [name, value] : *given) {
      const auto found = known.find(name);
      if (found == known.end()) {
        spec.parameters[name] = {};  // The builder refuses it by name.
        return absl::OkStatus();
      }
      if (value.As<Json::Object>() != nullptr) {
        RETURN_IF_ERROR(Within("parameter " + Quote(name),
                               ReadTie(value, name, signature, spec)));
        continue;
      }
      ASSIGN_OR_RETURN(
          spec.parameters[name],
          Within("parameter " + Quote(name), ReadTensor(value, found->second)));
    }
    for (const ParameterSpec& wanted : signature.parameters) {
      if (spec.parameters.contains(wanted.name) ||
          spec.shared.contains(wanted.name))
        continue;
      RETURN_IF_ERROR(
          Within("parameter " + Quote(wanted.name), CountMissing(wanted)));
    }
    return absl::OkStatus();
  }

  absl::Status ReadTie(const Json& json, const std::string& name,
                       const Signature& signature, NodeSpec& spec) const {
    RETURN_IF_ERROR(json.CheckKeys({"same_as", "parameter"}));
    ASSIGN_OR_RETURN(const std::string layer, json.Text("same_as"));
    ASSIGN_OR_RETURN(const std::string theirs, TextOr(json, "parameter", name));
    const auto number = node_numbers_.find(layer);
    if (number == node_numbers_.end())
      return Invalid("no earlier layer is named %s", Quote(layer));
    const Node& owner = builder_.nodes()[number->second];
    if (owner.layer->type() == Standardize::kType ||
        spec.layer->type() == Standardize::kType ||
        std::ranges::count(signature.parameters, name, &ParameterSpec::name) ==
            0) {
      return Invalid(
          "a normalizer's statistics and an initial state cannot be tied; give "
          "it values of its own");
    }
    const auto found =
        std::ranges::find(owner.parameters, theirs, &Parameter::name);
    if (found == owner.parameters.end()) {
      return Invalid("layer %s has no parameter %s", Quote(layer),
                     Quote(theirs));
    }
    spec.shared[name] = found->tensor;
    return absl::OkStatus();
  }

  absl::Status CountMissing(const ParameterSpec& wanted) {
    ASSIGN_OR_RETURN(const int64_t count,
                     CheckedElementCount(wanted.shape, kMaxParameterCount));
    RETURN_IF_ERROR(Generate(wanted.shape));
    if (wanted.optional) return absl::OkStatus();
    if (!initializer_) {
      return Invalid(
          "it is missing; give values of shape %s under 'parameters', or give "
          "the model a 'seed' or 'init' to start from random weights",
          ShapeText(wanted.shape));
    }
    initialized_ += count;
    return absl::OkStatus();
  }

  absl::StatusOr<Example> ReadExample(const Json& json, const Graph& graph) {
    RETURN_IF_ERROR(json.CheckKeys({"steps", "rows", "inputs", "outputs"}));
    ASSIGN_OR_RETURN(const int64_t steps, json.Whole("steps"));
    ASSIGN_OR_RETURN(const int64_t rows, json.Whole("rows"));
    const auto read = [&](const char* side, const std::vector<Port>& ports,
                          std::vector<Tensor>& tensors) -> absl::Status {
      ASSIGN_OR_RETURN(const Json::Object* given, json.Members(side));
      for (const auto& [name, value] : *given) {
        if (std::ranges::count(ports, name, &Port::name) == 0) {
          return Invalid("%s is not one of the model's %s", Quote(name), side);
        }
      }
      for (const Port& port : ports) {
        const auto found =
            std::ranges::find(*given, port.name, &JsonMember::key);
        if (found == given->end()) {
          return Invalid("'%s' lacks %s", side, Quote(port.name));
        }
        Shape shape = graph.shape(port.value);
        shape.insert(shape.begin(), {steps, rows});
        ASSIGN_OR_RETURN(
            tensors.emplace_back(),
            Within(Quote(port.name), ReadTensor(found->value, shape)));
      }
      return absl::OkStatus();
    };
    Example example;
    RETURN_IF_ERROR(read("inputs", graph.inputs(), example.inputs));
    RETURN_IF_ERROR(read("outputs", graph.outputs(), example.outputs));
    return example;
  }

  const Format format_;
  const TensorDecoder& decode_;
  GraphBuilder builder_;
  std::optional<Initializer> initializer_;
  std::optional<ValueId> last_;  // What a layer without 'inputs' reads.
  // The name of a layer with an 'activation' stands for the activated result.
  std::map<std::string, ValueId> activated_;
  std::map<std::string, size_t> node_numbers_;
  bool several_outputs_ = false;
  int64_t layers_ = 0;
  int64_t generated_ = 0;
  int64_t initialized_ = 0;
};

}  // namespace

absl::Status CheckFormatVersion(const Json& description) {
  if (description.Find("format_version") == nullptr) return absl::OkStatus();
  ASSIGN_OR_RETURN(const int64_t version, description.Whole("format_version"));
  if (version < 1) return Invalid("'format_version' starts at 1");
  if (version <= kFormatVersion) return absl::OkStatus();
  return Invalid(
      "it has format version %d, newer than the %d that this Reflexd reads; "
      "upgrade Reflexd",
      version, kFormatVersion);
}

absl::StatusOr<Checkpoint> ReadDescription(const Json& description,
                                           Format format,
                                           const TensorDecoder& decode) {
  return Reader(format, decode).Read(description);
}

}  // namespace reflexd
