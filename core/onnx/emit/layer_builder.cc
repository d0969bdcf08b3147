#include "core/onnx/emit/layer_builder.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "core/layers/registry.h"

namespace reflexd::onnx_import {
namespace {

bool MayBeTied(const std::string& type) {
  return type == "combination" || type == "convolution" || type == "gru" ||
         type == "lstm" || type == "layer_norm" || type == "batch_norm";
}

// Whether two layers that read this constant were tied by the model's author.
// Equal small constants are one term, and exporters merge the zeros and ones
// that biases and norms start from.
bool IsTelling(Ref constant) {
  constexpr int64_t kLargestMerged = 1024;
  if (constant->size() <= kSmallConstant) return false;
  if (constant->size() > kLargestMerged && constant->rank() > 1) return true;
  for (int64_t i = 1; i < constant->size(); ++i) {
    if (constant->at(i) != constant->at(0)) return true;
  }
  return false;
}

}  // namespace

void OrRefuse(const absl::Status& status) {
  if (!status.ok()) Refuse("%s", status.message());
}

std::vector<double> AsOption(const Ints& list) {
  return {list.begin(), list.end()};
}

ValueId LayerBuilder::Add(const std::string& type, const Options& options,
                          std::vector<ValueId> inputs,
                          const Parameters& parameters, std::string name) {
  if (name.empty() || name.size() > kMaxNameBytes / 2 ||
      names_.contains(name)) {
    name = absl::StrCat(type, "_", layers_);
  }
  while (names_.contains(name) || names_.contains(name + ":1")) name += "_";
  names_.insert(name);
  ++layers_;
  NodeSpec spec{name, OrRefuse(MakeLayer(type, options)), std::move(inputs)};
  for (const auto& [key, constant] : parameters) {
    if (!MayBeTied(type)) {
      spec.parameters[key] = ValuesOf(constant);
      continue;
    }
    std::shared_ptr<const Tensor>& tensor = tensors_[KeyOf(key, parameters)];
    if (!tensor) tensor = std::make_shared<const Tensor>(ValuesOf(constant));
    spec.shared[key] = tensor;
  }
  return OrRefuse(builder_.AddNode(std::move(spec)));
}

LayerBuilder::TieKey LayerBuilder::KeyOf(const std::string& name,
                                         const Parameters& parameters) const {
  const Ref own = parameters.at(name);
  if (IsTelling(own)) return {name, own, {}, ""};
  Refs telling;
  Refs all;
  for (const auto& [key, constant] : parameters) {
    if (IsTelling(constant)) telling.push_back(constant);
    all.push_back(constant);
  }
  if (!telling.empty()) return {name, own, telling, ""};
  return {name, own, all, origin_};
}

Tensor LayerBuilder::ValuesOf(Ref constant) {
  const std::vector<float>& values =
      p_.Cast(constant, Type::kFloat)->values->floats;
  p_.budget().SpendBytes(std::ssize(values) * int64_t{sizeof(float)});
  return {constant->shape, values};
}

void LayerBuilder::Place(Ref term, ValueId value, Layout layout) {
  if (ElementCount(builder_.shape(value)) != term->size()) {
    Refuse("%s gives shape %s as a layer, where the file has %s", term->origin,
           ShapeText(builder_.shape(value)), ShapeText(term->shape));
  }
  placed_[term] = {value, std::move(layout)};
}

Layout LayerBuilder::LayoutNow(Ref term) const {
  return term->constant() ? RowMajor(term->size()) : placed_.at(term).layout;
}

Ints LayerBuilder::OrderNow(Ref term) const {
  return OrderOf(LayoutNow(term), term->shape).value_or(Iota(term->rank()));
}

Ref LayerBuilder::Arranged(Ref constant, const Layout& layout,
                           const Shape& shape) {
  const Move move = *MoveBetween(RowMajor(constant->size()), layout);
  return p_.Reshape(p_.Transpose(p_.Reshape(constant, move.shape), move.axes),
                    shape);
}

ValueId LayerBuilder::Reshaped(ValueId value, const Shape& shape) {
  if (builder_.shape(value) == shape) return value;
  const auto [entry, is_new] = reshaped_.try_emplace({value, shape});
  if (is_new) {
    entry->second = Add("reshape", {{"shape", AsOption(shape)}}, {value});
  }
  return entry->second;
}

ValueId LayerBuilder::Get(Ref term, const Layout& layout) {
  if (term->constant()) return Get(term, layout, {term->size()});
  const Placed& placed = placed_.at(term);
  if (placed.layout == layout) return placed.value;
  ValueId value = placed.value;
  std::optional<Move> move = MoveBetween(placed.layout, layout);
  if (!move) {
    value = Get(term, RowMajor(term->size()));
    move = MoveBetween(RowMajor(term->size()), layout);
  }
  const auto [entry, is_new] =
      transposed_.try_emplace({value, move->shape, move->axes});
  if (is_new) {
    entry->second = Add("transpose", {{"axes", AsOption(move->axes)}},
                        {Reshaped(value, move->shape)});
  }
  return entry->second;
}

ValueId LayerBuilder::Get(Ref term, const Layout& layout, const Shape& shape) {
  if (!term->constant()) return Reshaped(Get(term, layout), shape);
  if (shape.empty()) return Reshaped(Get(term, layout, {1}), shape);
  const Ref arranged = Arranged(term, layout, shape);
  const auto [entry, is_new] = constants_.try_emplace(arranged);
  if (is_new) {
    entry->second = Add("constant", {{"shape", AsOption(shape)}}, {},
                        {{"value", arranged}});
  }
  return entry->second;
}

ValueId LayerBuilder::GetRows(Ref term, const Layout& layout, int64_t columns) {
  if (!term->constant()) {
    const ValueId value = Get(term, layout);
    const Shape& shape = builder_.shape(value);
    if (!shape.empty() && shape.back() == columns) return value;
  }
  const int64_t rows = term->size() / columns;
  return Get(term, layout, rows == 1 ? Shape{columns} : Shape{rows, columns});
}

}  // namespace reflexd::onnx_import
