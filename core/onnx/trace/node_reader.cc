#include "core/onnx/trace/node_reader.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "core/base/text.h"

namespace reflexd::onnx_import {
namespace {

// Such a list holds axes, lengths or the sizes of a Split.
constexpr int64_t kMaxListSize = 1 << 16;

}  // namespace

NodeReader::NodeReader(const OnnxNode& node, int64_t opset, Refs inputs,
                       Attributes attributes, GraphRunner run_graph)
    : node_(node),
      op_(node.op),
      input_names_(node.inputs),
      opset_(opset),
      inputs_(std::move(inputs)),
      input_read_(inputs_.size()),
      attributes_(std::move(attributes)),
      run_graph_(std::move(run_graph)) {}

Ref NodeReader::OptionalInput(size_t index) {
  if (index >= inputs_.size() || inputs_[index] == nullptr) return nullptr;
  if (inputs_[index]->op == Op::kSequence) {
    Refuse("input %d is a sequence, where a tensor is needed", index);
  }
  input_read_[index] = true;
  return inputs_[index];
}

Ref NodeReader::Input(size_t index) {
  const Ref input = OptionalInput(index);
  if (input == nullptr) Refuse("input %d is missing", index);
  return input;
}

Refs NodeReader::AllInputs() {
  Refs all = {Input(0)};
  while (all.size() < inputs_.size()) all.push_back(Input(all.size()));
  return all;
}

Ref NodeReader::Known(size_t index) {
  const Ref input = Input(index);
  if (!input->constant()) {
    Refuse("input %s must be constant, and it depends on the model's inputs",
           Quote(input_names_[index]));
  }
  return input;
}

Ints NodeReader::KnownInts(size_t index) {
  const Ref input = Known(index);
  if (input->type == Type::kFloat || input->size() > kMaxListSize) {
    Refuse("input %s must be at most %d integers", Quote(input_names_[index]),
           kMaxListSize);
  }
  return input->values->ints;
}

int64_t NodeReader::KnownInt(size_t index) {
  const Ints list = KnownInts(index);
  if (list.size() != 1) {
    Refuse("input %s must be one integer", Quote(input_names_[index]));
  }
  return list[0];
}

const Refs& NodeReader::Sequence(size_t index) {
  if (index >= inputs_.size() || inputs_[index] == nullptr ||
      inputs_[index]->op != Op::kSequence) {
    Refuse("input %d must be a sequence", index);
  }
  input_read_[index] = true;
  return inputs_[index]->inputs;
}

Ref NodeReader::TensorOrSequence(size_t index) {
  if (index >= inputs_.size() || inputs_[index] == nullptr) {
    Refuse("input %d is missing", index);
  }
  input_read_[index] = true;
  return inputs_[index];
}

const Attribute* NodeReader::Find(const std::string& name) {
  attributes_read_.insert(name);
  const auto found = attributes_.find(name);
  return found == attributes_.end() ? nullptr : found->second;
}

int64_t NodeReader::Int(const std::string& name,
                        std::optional<int64_t> fallback) {
  const Attribute* attribute = Find(name);
  if (attribute == nullptr && fallback) return *fallback;
  if (attribute == nullptr || attribute->ints.size() != 1) {
    Refuse("attribute '%s' must be an integer", name);
  }
  return attribute->ints[0];
}

float NodeReader::Float(const std::string& name, float fallback) {
  const Attribute* attribute = Find(name);
  if (attribute == nullptr) return fallback;
  if (attribute->floats.size() != 1 || std::isnan(attribute->floats[0])) {
    Refuse("attribute '%s' must be a number", name);
  }
  return attribute->floats[0];
}

std::string NodeReader::Text(const std::string& name,
                             const std::string& fallback) {
  const Attribute* attribute = Find(name);
  if (attribute == nullptr) return fallback;
  if (attribute->texts.size() != 1) Refuse("attribute '%s' must be text", name);
  return attribute->texts[0];
}

Ints NodeReader::List(const std::string& name, Ints fallback) {
  const Attribute* attribute = Find(name);
  if (attribute == nullptr) return fallback;
  if (std::ssize(attribute->ints) > kMaxListSize ||
      !attribute->floats.empty() || !attribute->texts.empty()) {
    Refuse("attribute '%s' must be at most %d integers", name, kMaxListSize);
  }
  return attribute->ints;
}

Type NodeReader::TypeNamed(const std::string& name,
                           std::optional<Type> fallback) {
  if (Find(name) == nullptr && fallback) return *fallback;
  const std::optional<Type> type = TypeOfCode(Int(name));
  if (!type) Refuse("ONNX data type %d is not supported", Int(name));
  return *type;
}

std::optional<Ints> NodeReader::ListOrInput(const std::string& name,
                                            size_t index) {
  if (Find(name) != nullptr) return List(name, {});
  if (OptionalInput(index) != nullptr) return KnownInts(index);
  return std::nullopt;
}

Refs NodeReader::RunGraph(const std::string& name, const Refs& inputs) {
  const Attribute* attribute = Find(name);
  if (attribute == nullptr || !attribute->graph ||
      attribute->graph->inputs.size() != inputs.size()) {
    Refuse("attribute '%s' must be a graph of %d inputs", name, inputs.size());
  }
  return run_graph_(*attribute->graph, inputs);
}

void NodeReader::Ignore(std::initializer_list<const char*> names) {
  attributes_read_.insert(names.begin(), names.end());
}

Ref NodeReader::LowerAs(Program& p, const std::string& op, Refs inputs,
                        const Attributes& replaced) {
  NodeReader inner = *this;
  inner.op_ = op;
  inner.inputs_ = std::move(inputs);
  inner.input_read_.assign(inner.inputs_.size(), false);
  inner.input_names_.clear();
  for (const Ref input : inner.inputs_) {
    const size_t own = std::ranges::find(inputs_, input) - inputs_.begin();
    inner.input_names_.push_back(
        own < inputs_.size()
            ? input_names_[own]
            : absl::StrCat(op, "[", inner.input_names_.size(), "]"));
  }
  inner.attributes_read_.clear();
  for (const auto& [name, attribute] : replaced) {
    inner.attributes_[name] = attribute;
  }
  const Ref result = AllOperators().at(op)(p, inner);
  for (const std::string& name : inner.attributes_read_) {
    if (!replaced.contains(name)) attributes_read_.insert(name);
  }
  further_outputs = std::move(inner.further_outputs);
  return result;
}

void NodeReader::Finish() const {
  for (const auto& [name, attribute] : attributes_) {
    if (!attributes_read_.contains(name)) {
      Refuse("attribute %s is not supported", Quote(name));
    }
  }
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (inputs_[i] != nullptr && !input_read_[i]) {
      Refuse("input %d, %s, is not supported", i, Quote(input_names_[i]));
    }
  }
}

const Operators& AllOperators() {
  static const Operators* const kAll = [] {
    auto* all = new Operators;
    for (const auto add :
         {AddElementwiseOperators, AddShapeOperators, AddIndexOperators,
          AddReductionOperators, AddProductOperators, AddImageOperators,
          AddRecurrentOperators, AddLoopOperators, AddQuantizedOperators,
          AddRandomOperators, AddFusedOperators}) {
      add(*all);
    }
    return all;
  }();
  return *kAll;
}

int64_t Axis(int64_t axis, int64_t rank) {
  if (axis < -rank || axis >= rank) {
    Refuse("axis %d is outside a tensor of %d axes", axis, rank);
  }
  return axis < 0 ? axis + rank : axis;
}

Ints Axes(Ints axes, int64_t rank) {
  for (int64_t& axis : axes) axis = Axis(axis, rank);
  if (std::set(axes.begin(), axes.end()).size() != axes.size()) {
    Refuse("an axis is named twice");
  }
  return axes;
}

}  // namespace reflexd::onnx_import
