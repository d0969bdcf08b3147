#include "core/formats/trainers_noise.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/formats/checkpoint.h"
#include "core/formats/json_value.h"
#include "core/graph/draft.h"
#include "core/layers/registry.h"
#include "core/layers/sample.h"
#include "core/onnx/import.h"

namespace reflexd {
namespace {

constexpr char kNoiseKey[] = "reflexd.noise";
constexpr char kNoiseNetworkKey[] = "reflexd.attachment.noise";
constexpr char kCriticKey[] = "reflexd.attachment.critic";

absl::StatusOr<std::optional<Graph>> AttachmentOf(const Graph& graph,
                                                  const char* key) {
  const auto entry = graph.metadata().find(key);
  if (entry == graph.metadata().end()) return std::nullopt;
  std::string bytes;
  if (!absl::Base64Unescape(entry->second, &bytes) || !IsOnnxModel(bytes)) {
    return Invalid("%s is no ONNX model in base64; convert the policy again",
                   key);
  }
  ASSIGN_OR_RETURN(Checkpoint attached, Within(key, ParseCheckpoint(bytes)));
  return std::move(attached.graph);
}

// Walks back from the action, past what the converter put after the mean.
class NoisePlacement {
 public:
  NoisePlacement(const Graph& graph, Json noise)
      : graph_(graph),
        noise_(std::move(noise)),
        draft_(GraphDraft::Of(graph)),
        makers_(graph.values().size()) {
    for (const Node& node : graph.nodes()) makers_[node.outputs[0]] = &node;
    draft_.metadata.erase(kNoiseKey);
    draft_.metadata.erase(kNoiseNetworkKey);
  }

  absl::StatusOr<Graph> Run() && {
    ASSIGN_OR_RETURN(const std::string kind, noise_.Text("distribution"));
    if (kind == "gaussian") {
      RETURN_IF_ERROR(PlaceGaussian());
    } else if (kind == "squashed_gaussian") {
      RETURN_IF_ERROR(PlaceSquashed());
    } else if (kind == "categorical") {
      RETURN_IF_ERROR(PlaceCategorical());
    } else {
      return Invalid(
          "its distribution is %s, and only a Gaussian, a squashed Gaussian or "
          "a categorical one can be sampled",
          Quote(kind));
    }
    return draft_.Build();
  }

 private:
  const std::string& NameOf(ValueId value) const {
    return graph_.values()[value].name;
  }
  bool Is(ValueId value, absl::string_view type) const {
    return makers_[value] != nullptr && makers_[value]->layer->type() == type;
  }
  static bool Applies(const Layer& layer, const char* function) {
    return layer.type() == "activation" &&
           layer.options().at("function") == OptionValue(std::string(function));
  }
  bool IsActivation(ValueId value, const char* function) const {
    return makers_[value] != nullptr &&
           Applies(*makers_[value]->layer, function);
  }
  ValueId InputOf(ValueId value) const { return makers_[value]->inputs[0]; }

  std::vector<double> Numbers(const char* key) const {
    const Json* member = noise_.Find(key);
    const auto* numbers = member ? member->As<Json::Numbers>() : nullptr;
    return numbers ? *numbers : std::vector<double>();
  }

  ValueId Action() const { return graph_.outputs()[0].value; }

  ValueId BeforeReshapes(ValueId value) const {
    while (Is(value, "reshape")) value = InputOf(value);
    return value;
  }

  ValueId BeforeRescaling(ValueId value) const {
    value = BeforeReshapes(value);
    while (Is(value, "add") || Is(value, "arithmetic")) {
      std::vector<ValueId> varying = makers_[value]->inputs;
      std::erase_if(varying, [&](ValueId x) {
        return Is(BeforeReshapes(x), "constant");
      });
      if (varying.size() != 1) break;
      value = BeforeReshapes(varying[0]);
    }
    return value;
  }

  // The import reads a clip from 0 as a ReLU.
  ValueId BeforeClips(ValueId value, bool from_zero) const {
    value = BeforeReshapes(value);
    while (Is(value, "bound") || (from_zero && IsActivation(value, "relu")))
      value = BeforeReshapes(InputOf(value));
    return value;
  }

  std::string Add(const std::string& name, LayerPtr layer,
                  std::vector<std::string> inputs) {
    draft_.layers.push_back(
        {draft_.FreeName(name), std::move(layer), std::move(inputs)});
    return draft_.layers.back().name;
  }

  // The import leaves axes of length one on some values.
  absl::StatusOr<std::string> AddReshape(const std::string& value,
                                         const Shape& from,
                                         const Shape& shape) {
    if (from == shape) return value;
    ASSIGN_OR_RETURN(
        LayerPtr reshape,
        MakeLayer("reshape", {{"shape", std::vector<double>(shape.begin(),
                                                            shape.end())}}));
    return Add("stddev/reshape", std::move(reshape), {value});
  }

  absl::Status PlaceGaussian() {
    ValueId value = Action();
    const Json* flag = noise_.Find("rescaled");
    const bool rescaled = flag && flag->As<bool>() && *flag->As<bool>();
    if (rescaled) value = BeforeRescaling(value);
    const std::vector<double> low = Numbers("low");
    const bool from_zero = !rescaled && !low.empty() &&
                           std::ranges::count(low, 0.0) == std::ssize(low);
    const ValueId mean = BeforeClips(value, from_zero);
    ASSIGN_OR_RETURN(
        const std::string sample,
        ReplaceBySample(Sample::Distribution::kGaussian, mean, mean));
    if (!rescaled || mean != value) return absl::OkStatus();
    // TD3's tanh keeps its mean within ±1, and its sample is clipped to that.
    if (!IsActivation(mean, "tanh"))
      return Invalid("its action is not limited to ±1 before it is rescaled");
    ASSIGN_OR_RETURN(LayerPtr bound, MakeLayer("bound", {}));
    const std::string clip = Add("sample/clip", std::move(bound), {sample});
    const Shape features = {graph_.shape(mean).back()};
    draft_.layers.back().parameters = {{"lower", Tensor::Filled(features, -1)},
                                       {"upper", Tensor::Filled(features, 1)}};
    draft_.Redirect(sample, clip);
    return absl::OkStatus();
  }

  absl::Status PlaceSquashed() {
    const ValueId tanh = BeforeClips(BeforeRescaling(Action()), true);
    if (!IsActivation(tanh, "tanh")) {
      return Invalid(
          "its trainer squashed the samples but not the served action, so no "
          "one policy gives both");
    }
    return ReplaceBySample(Sample::Distribution::kSquashedGaussian,
                           InputOf(tanh), tanh)
        .status();
  }

  absl::Status PlaceCategorical() {
    const std::vector<Port>& ports = graph_.outputs();
    const auto logits = std::ranges::find(ports, "logits", &Port::name);
    if (logits == ports.end() || logits == ports.begin())
      return Invalid("the model lacks an action or its logits");
    ASSIGN_OR_RETURN(std::vector<int64_t> choices, noise_.Wholes("choices"));
    const Shape& shape = graph_.shape(ports[0].value);
    if (graph_.shape(logits->value).size() != 1 ||
        (shape != Shape{std::ssize(choices)} &&
         !(shape.empty() && choices.size() == 1))) {
      return Invalid("its choices do not fit an action of shape %s",
                     ShapeText(shape));
    }
    if (shape.empty()) choices.clear();
    draft_.outputs[0].value =
        Add("sample",
            std::make_shared<Sample>(Sample::Distribution::kCategorical,
                                     std::move(choices)),
            {NameOf(logits->value)});
    return absl::OkStatus();
  }

  // Returns the new layer's name.
  absl::StatusOr<std::string> ReplaceBySample(Sample::Distribution distribution,
                                              ValueId mean, ValueId replaced) {
    const Shape& shape = graph_.shape(mean);
    const int64_t actions = graph_.size(mean);
    if (shape.empty() || shape.back() != actions)
      return Invalid("its means have shape %s", ShapeText(shape));
    std::vector<std::string> inputs = {NameOf(mean)};
    std::map<std::string, Tensor> parameters;
    const std::vector<double> stddevs = Numbers("std");
    if (stddevs.empty()) {
      ASSIGN_OR_RETURN(const std::string logs, AddLogStddevs(mean));
      ASSIGN_OR_RETURN(inputs.emplace_back(),
                       AddReshape(logs, {actions}, shape));
    } else if (stddevs.size() == 1 || std::ssize(stddevs) == actions) {
      Tensor& logs = parameters["log_stddev"] = Tensor::Filled({actions}, 0);
      for (size_t i = 0; i < logs.values.size(); ++i) {
        const double stddev = std::abs(stddevs[i % stddevs.size()]);
        logs.values[i] = std::max(static_cast<float>(std::log(stddev)),
                                  Sample::kLeastLogStddev);
      }
    } else {
      return Invalid("it has %d stddevs for %d actions", stddevs.size(),
                     actions);
    }
    std::string name = Add("sample", std::make_shared<Sample>(distribution),
                           std::move(inputs));
    draft_.layers.back().parameters = std::move(parameters);
    draft_.Redirect(NameOf(replaced), name);
    return name;
  }

  // Joins the attached network to the input of the actor's last layer.
  absl::StatusOr<std::string> AddLogStddevs(ValueId mean) {
    ASSIGN_OR_RETURN(const std::optional<Graph> network,
                     AttachmentOf(graph_, kNoiseNetworkKey));
    if (!network) {
      return Invalid(
          "the converter could not keep its stddev, and its notice says why");
    }
    ValueId head = mean;
    while (Is(head, "activation") || Is(head, "bound") || Is(head, "reshape"))
      head = InputOf(head);
    if (!Is(head, "combination") || network->inputs().size() != 1 ||
        !network->states().empty() ||
        network->size(network->inputs()[0].value) !=
            graph_.size(InputOf(head))) {
      return Invalid("%s does not fit the actor's last layer",
                     kNoiseNetworkKey);
    }
    GraphDraft parts = GraphDraft::Of(*network);
    std::map<std::string, std::string> names;
    ASSIGN_OR_RETURN(
        names[parts.inputs[0].name],
        AddReshape(NameOf(InputOf(head)), graph_.shape(InputOf(head)),
                   parts.inputs[0].shape));
    for (GraphDraft::Part& part : parts.layers) {
      // It would move the model's own statistics in a batch's Normalizers.
      if (part.layer->type() == "standardize")
        return Invalid("%s has a normalizer", kNoiseNetworkKey);
      for (std::string& input : part.inputs) input = names[input];
      names[part.name] = Add("stddev/" + part.name, part.layer, part.inputs);
      draft_.layers.back().parameters = std::move(part.parameters);
      draft_.layers.back().shared = std::move(part.shared);
    }
    const std::string stddev = names[parts.outputs[0].value];
    const GraphDraft::Part* last = draft_.Find(stddev);
    if (last != nullptr && Applies(*last->layer, "exp")) return last->inputs[0];
    ASSIGN_OR_RETURN(
        LayerPtr log,
        MakeLayer("activation", {{"function", std::string("log")}}));
    return Add("stddev/log", std::move(log), {stddev});
  }

  const Graph& graph_;
  const Json noise_;
  GraphDraft draft_;
  std::vector<const Node*> makers_;  // For each value that is a first output.
};

}  // namespace

absl::StatusOr<Graph> WithTrainersNoise(const Graph& graph) {
  const auto entry = graph.metadata().find(kNoiseKey);
  if (entry == graph.metadata().end()) return graph;
  ASSIGN_OR_RETURN(Json noise, Within(kNoiseKey, ParseJsonText(entry->second)));
  return Within("the trainer's noise",
                NoisePlacement(graph, std::move(noise)).Run());
}

absl::StatusOr<std::optional<Graph>> AttachedCritic(const Graph& graph) {
  return AttachmentOf(graph, kCriticKey);
}

}  // namespace reflexd
