#include "core/graph/builder.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/base/random.h"
#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd {
namespace {

constexpr ValueId kUnset = -1;

absl::Status CheckName(const std::string& name) {
  if (name.empty() || name.size() > kMaxNameBytes || Printable(name) != name) {
    return Invalid("the name %s must be 1 to %d bytes of printable UTF-8",
                   Quote(name), kMaxNameBytes);
  }
  return absl::OkStatus();
}

absl::Status CheckRoom(size_t count, int64_t limit, const char* what) {
  if (static_cast<int64_t>(count) < limit) return absl::OkStatus();
  return Invalid("the model has more than the limit of %d %s", limit, what);
}

absl::Status CheckTensor(const Tensor& tensor, const Shape& shape,
                         bool may_be_infinite) {
  if (tensor.shape != shape) {
    return Invalid("it has shape %s where %s is needed",
                   ShapeText(tensor.shape), ShapeText(shape));
  }
  if (std::ssize(tensor.values) != ElementCount(shape)) {
    return Invalid("it has %d values where shape %s needs %d",
                   tensor.values.size(), ShapeText(shape), ElementCount(shape));
  }
  const auto bad = std::ranges::find_if(tensor.values, [&](float x) {
    return may_be_infinite ? std::isnan(x) : !std::isfinite(x);
  });
  if (bad != tensor.values.end()) {
    return Invalid(
        "value %d is non-finite (%g); training diverged or the file is "
        "damaged, so use an earlier checkpoint",
        bad - tensor.values.begin(), *bad);
  }
  return absl::OkStatus();
}

Tensor Initialize(const std::string& node, const ParameterSpec& spec,
                  const Initializer& initializer) {
  Tensor tensor = Tensor::Filled(spec.shape, spec.constant);
  const float bound = initializer.scheme == Initializer::Scheme::kGlorot
                          ? spec.glorot_bound
                          : spec.uniform_bound;
  Random random(initializer.seed, absl::StrCat(node, "/", spec.name));
  if (spec.normal) {
    for (float& value : tensor.values) value = random.Normal();
  } else if (bound > 0) {
    for (float& value : tensor.values) value += random.Uniform(bound);
  }
  if (spec.zero_row >= 0) {
    const int64_t width = std::ssize(tensor.values) / spec.shape[0];
    std::fill_n(&tensor.values[spec.zero_row * width], width, 0.0F);
  }
  return tensor;
}

}  // namespace

absl::StatusOr<ValueId> GraphBuilder::AddInput(const std::string& name,
                                               Shape shape, ElementType type) {
  RETURN_IF_ERROR(CheckRoom(graph_.inputs_.size(), kMaxPorts, "inputs"));
  ASSIGN_OR_RETURN(
      const ValueId value,
      Within("input " + Quote(name), AddValue(name, std::move(shape))));
  graph_.inputs_.push_back({name, value, type});
  return value;
}

absl::StatusOr<ValueId> GraphBuilder::AddNode(NodeSpec spec) {
  RETURN_IF_ERROR(CheckRoom(graph_.nodes_.size(), kMaxNodes, "layers"));
  const std::string context =
      absl::StrFormat("layer %s (%s)", Quote(spec.name), spec.layer->type());
  return Within(context, AddCheckedNode(spec));
}

absl::Status GraphBuilder::AddOutput(const std::string& name, ValueId value,
                                     ElementType type) {
  RETURN_IF_ERROR(CheckRoom(graph_.outputs_.size(), kMaxPorts, "outputs"));
  RETURN_IF_ERROR(CheckName(name));
  RETURN_IF_ERROR(CheckKnown(value));
  RETURN_IF_ERROR(
      Within("output " + Quote(name), CheckOutsideLoops(graph_, value)));
  if (std::ranges::count(graph_.outputs_, name, &Port::name) > 0) {
    return Invalid("two outputs are named %s; rename one", Quote(name));
  }
  graph_.outputs_.push_back({name, value, type});
  return absl::OkStatus();
}

absl::StatusOr<ValueId> GraphBuilder::AddState(const std::string& name,
                                               Tensor initial) {
  RETURN_IF_ERROR(CheckRoom(graph_.states_.size(), kMaxPorts, "states"));
  const std::string context = "state " + Quote(name);
  ASSIGN_OR_RETURN(const ValueId value,
                   Within(context, AddValue(name, initial.shape)));
  RETURN_IF_ERROR(Within(context, CheckTensor(initial, initial.shape, false)));
  graph_.states_.push_back(
      {value, kUnset, std::make_shared<const Tensor>(std::move(initial))});
  if (graph_.StateSize() > kMaxStateSize) {
    return Invalid("%s: a session would hold more than the limit of %d values",
                   context, kMaxStateSize);
  }
  return value;
}

absl::Status GraphBuilder::SetNextState(ValueId state, ValueId next) {
  RETURN_IF_ERROR(CheckKnown(state));
  RETURN_IF_ERROR(CheckKnown(next));
  const std::string name = Quote(graph_.values_[state].name);
  const auto found = std::ranges::find(graph_.states_, state, &State::current);
  if (found == graph_.states_.end()) return Invalid("%s is not a state", name);
  RETURN_IF_ERROR(Within("state " + name, CheckOutsideLoops(graph_, next)));
  if (shape(state) != shape(next)) {
    return Invalid("state %s has shape %s but its next value %s has %s", name,
                   ShapeText(shape(state)), Quote(graph_.values_[next].name),
                   ShapeText(shape(next)));
  }
  found->next = next;
  return absl::OkStatus();
}

absl::Status GraphBuilder::SetMetadata(const std::string& key,
                                       std::string value) {
  RETURN_IF_ERROR(Within("metadata", CheckName(key)));
  graph_.metadata_[key] = IsUtf8(value) ? std::move(value) : Printable(value);
  return absl::OkStatus();
}

absl::StatusOr<ValueId> GraphBuilder::Find(const std::string& name) const {
  const auto found = by_name_.find(name);
  if (found != by_name_.end()) return found->second;
  return Invalid("no input, state or earlier layer is named %s", Quote(name));
}

absl::StatusOr<Graph> GraphBuilder::Build() && {
  if (graph_.inputs_.empty()) return Invalid("the model has no input");
  if (graph_.outputs_.empty()) return Invalid("the model has no output");
  for (const State& state : graph_.states_) {
    if (state.next == kUnset) {
      return Invalid("state %s has no next value",
                     Quote(graph_.values_[state.current].name));
    }
  }
  RETURN_IF_ERROR(loops_.CheckAllEnded(graph_));
  return std::move(graph_);
}

absl::StatusOr<ValueId> GraphBuilder::AddValue(const std::string& name,
                                               Shape shape) {
  RETURN_IF_ERROR(CheckName(name));
  RETURN_IF_ERROR(CheckedElementCount(shape, kMaxValueSize).status());
  const auto value = static_cast<ValueId>(graph_.values_.size());
  if (!by_name_.emplace(name, value).second) {
    return Invalid("the name %s is used twice; rename one", Quote(name));
  }
  graph_.values_.push_back({name, std::move(shape)});
  return value;
}

absl::StatusOr<ValueId> GraphBuilder::AddCheckedNode(NodeSpec& spec) {
  ASSIGN_OR_RETURN(const std::vector<ValueId> states, AddCarriedStates(spec));
  Node node{spec.name, spec.layer, spec.inputs};
  node.inputs.insert(node.inputs.end(), states.begin(), states.end());

  std::vector<Shape> input_shapes;
  for (const ValueId input : node.inputs) {
    RETURN_IF_ERROR(CheckKnown(input));
    input_shapes.push_back(shape(input));
  }
  ASSIGN_OR_RETURN(Signature signature, node.layer->Resolve(input_shapes));
  ASSIGN_OR_RETURN(const ValueId loop,
                   loops_.Place(graph_, node, signature.outputs));
  for (Shape& output : signature.outputs) {
    const size_t index = node.outputs.size();
    ASSIGN_OR_RETURN(
        node.outputs.emplace_back(),
        AddValue(index == 0 ? node.name : absl::StrCat(node.name, ":", index),
                 std::move(output)));
    graph_.values_.back().loop = loop;
  }
  for (size_t i = 0; i < states.size(); ++i) {
    RETURN_IF_ERROR(SetNextState(states[i], node.outputs[i]));
  }

  std::vector<std::string> names;
  for (const ParameterSpec& wanted : signature.parameters) {
    names.push_back(wanted.name);
  }
  for (const auto& [name, tensor] : spec.parameters) {
    if (std::ranges::count(names, name) == 0) {
      return Invalid("unknown parameter %s; this layer has %s", Quote(name),
                     names.empty() ? "none" : absl::StrJoin(names, ", "));
    }
  }
  std::vector<absl::Span<const float>> values;
  for (const ParameterSpec& wanted : signature.parameters) {
    ASSIGN_OR_RETURN(
        node.parameters.emplace_back(),
        Within("parameter " + Quote(wanted.name), TakeParameter(spec, wanted)));
    values.emplace_back(node.parameters.back().tensor->values);
  }
  RETURN_IF_ERROR(node.layer->CheckParameters(values));

  graph_.nodes_.push_back(std::move(node));
  return graph_.nodes_.back().outputs.front();
}

absl::StatusOr<std::vector<ValueId>> GraphBuilder::AddCarriedStates(
    NodeSpec& spec) {
  std::vector<ValueId> states;
  if (spec.inputs.size() != 1) return states;
  RETURN_IF_ERROR(CheckKnown(spec.inputs[0]));
  for (const CarriedSpec& carried :
       spec.layer->carried(shape(spec.inputs[0]))) {
    RETURN_IF_ERROR(CheckedElementCount(carried.shape, kMaxStateSize).status());
    auto given = spec.parameters.extract("initial_" + carried.name);
    if (given) {
      RETURN_IF_ERROR(
          Within("parameter " + Quote(given.key()),
                 CheckTensor(given.mapped(), carried.shape, false)));
    }
    ASSIGN_OR_RETURN(states.emplace_back(),
                     AddState(absl::StrCat(spec.name, ".", carried.name),
                              given ? std::move(given.mapped())
                                    : Tensor::Filled(carried.shape, 0)));
  }
  return states;
}

absl::StatusOr<Parameter> GraphBuilder::TakeParameter(
    NodeSpec& spec, const ParameterSpec& wanted) {
  if (spec.shared.contains(wanted.name) &&
      !spec.parameters.contains(wanted.name))
    return TakeShared(spec, wanted);
  RETURN_IF_ERROR(CountParameter(wanted.shape));
  Tensor tensor;
  if (auto given = spec.parameters.extract(wanted.name)) {
    tensor = std::move(given.mapped());
    RETURN_IF_ERROR(CheckTensor(tensor, wanted.shape, wanted.may_be_infinite));
  } else if (spec.initializer || wanted.optional) {
    tensor =
        Initialize(spec.name, wanted, spec.initializer.value_or(Initializer()));
  } else {
    return Invalid("it is missing; shape %s is needed",
                   ShapeText(wanted.shape));
  }
  auto held = std::make_shared<const Tensor>(std::move(tensor));
  first_uses_[held.get()] = wanted;
  return Parameter{wanted.name, wanted.trained, std::move(held)};
}

absl::StatusOr<Parameter> GraphBuilder::TakeShared(
    const NodeSpec& spec, const ParameterSpec& wanted) {
  const std::shared_ptr<const Tensor>& tensor = spec.shared.at(wanted.name);
  const auto [entry, is_new] = first_uses_.try_emplace(tensor.get(), wanted);
  const ParameterSpec& first = entry->second;
  if (is_new) RETURN_IF_ERROR(CountParameter(wanted.shape));
  if (is_new || first.shape != wanted.shape ||
      first.may_be_infinite != wanted.may_be_infinite)
    RETURN_IF_ERROR(CheckTensor(*tensor, wanted.shape, wanted.may_be_infinite));
  if (first.trained != wanted.trained) {
    return Invalid(
        "it is tied to a '%s', and only one of the two is trained; give it "
        "values of its own",
        first.name);
  }
  return Parameter{wanted.name, wanted.trained, tensor};
}

absl::Status GraphBuilder::CountParameter(const Shape& shape) {
  ASSIGN_OR_RETURN(const int64_t count,
                   CheckedElementCount(shape, kMaxParameterCount));
  parameter_count_ += count;
  if (parameter_count_ <= kMaxParameterCount) return absl::OkStatus();
  return Invalid("the model has more than the limit of %d parameters",
                 kMaxParameterCount);
}

absl::Status GraphBuilder::CheckKnown(ValueId value) const {
  if (value >= 0 && value < std::ssize(graph_.values_)) return absl::OkStatus();
  return Invalid("value %d is not part of this graph", value);
}

}  // namespace reflexd
