#include "core/exports/onnx_builder.h"

#include <limits>

#include "absl/strings/str_cat.h"
#include "core/exports/writers.h"

namespace reflexd::exports {

Shape After(int64_t first, Shape shape) {
  shape.insert(shape.begin(), first);
  return shape;
}

std::string OnnxBuilder::NewName(absl::string_view kind) {
  std::string name = absl::StrCat(scope_, "/", kind, "_", names_.size());
  while (!Reserve(name)) name += '_';
  return name;
}

std::string OnnxBuilder::Add(const char* type,
                             const std::vector<std::string>& inputs,
                             const Attributes& attributes, std::string output) {
  onnx::NodeProto& node = *graph_.add_node();
  node.set_op_type(type);
  node.set_name(NewName(type));
  for (const std::string& input : inputs) node.add_input(input);
  if (output.empty()) output = node.name();
  node.add_output(output);
  for (const auto& [name, value] : attributes) {
    onnx::AttributeProto& attribute = *node.add_attribute();
    attribute.set_name(name);
    if (const auto* integer = std::get_if<int64_t>(&value)) {
      attribute.set_type(onnx::AttributeProto::INT);
      attribute.set_i(*integer);
    } else if (const auto* number = std::get_if<float>(&value)) {
      attribute.set_type(onnx::AttributeProto::FLOAT);
      attribute.set_f(*number);
    } else {
      attribute.set_type(onnx::AttributeProto::INTS);
      for (const int64_t i : std::get<Shape>(value)) attribute.add_ints(i);
    }
  }
  return output;
}

std::string OnnxBuilder::Cast(const std::string& x,
                              onnx::TensorProto::DataType type,
                              std::string output) {
  return Add("Cast", {x}, {{"to", int64_t{type}}}, std::move(output));
}

std::string OnnxBuilder::Slice(const std::string& x, int64_t axis,
                               int64_t start, int64_t count, int64_t step) {
  int64_t end = start + (count - 1) * step + (step > 0 ? 1 : -1);
  // -1 would count from the end.
  if (end < 0) end = std::numeric_limits<int64_t>::min();
  return Add("Slice", {x, Integers({start}), Integers({end}), Integers({axis}),
                       Integers({step})});
}

std::string OnnxBuilder::Reshape(const std::string& x, const Shape& shape) {
  return Add("Reshape", {x, Integers(shape)});
}

std::string OnnxBuilder::Initializer(onnx::TensorProto::DataType type,
                                     const Shape& shape, const void* data,
                                     size_t size) {
  onnx::TensorProto& tensor = *graph_.add_initializer();
  tensor.set_name(NewName("constant"));
  tensor.set_data_type(type);
  for (const int64_t length : shape) tensor.add_dims(length);
  tensor.mutable_raw_data()->assign(static_cast<const char*>(data), size);
  return tensor.name();
}

std::string OnnxBuilder::Floats(absl::Span<const float> values,
                                const Shape& shape) {
  return Initializer(onnx::TensorProto::FLOAT, shape, values.data(),
                     values.size() * sizeof(float));
}

std::string OnnxBuilder::Scalar(double value) {
  return Floats({static_cast<float>(value)}, {});
}

std::string OnnxBuilder::Integers(const Shape& values, const Shape& shape) {
  return Initializer(onnx::TensorProto::INT64, shape, values.data(),
                     values.size() * sizeof(int64_t));
}

std::string OnnxBuilder::Integers(const Shape& values) {
  std::string& name = lists_[values];
  if (name.empty()) name = Integers(values, {std::ssize(values)});
  return name;
}

absl::Span<const float> OnnxBuilder::Values(ops::BufferId id) const {
  return SharedValues(buffer(id), normalizers_);
}

std::string OnnxBuilder::Shared(ops::BufferId id, const Shape& shape) {
  if (!shared_.contains(id)) shared_[id] = {Floats(Values(id), shape), shape};
  const auto& [name, stored] = shared_[id];
  return stored == shape ? name : Reshape(name, shape);
}

Rows OnnxBuilder::Get(ops::BufferId id, const Shape& shape) {
  if (buffer(id).shared()) return {Shared(id, After(1, shape)), shape, false};
  const Rows& x = Get(id);
  if (x.shape == shape) return x;
  return {Reshape(x.name, After(-1, shape)), shape, x.batched};
}

std::string OnnxBuilder::EveryRow(const Rows& x) {
  if (x.batched) return x.name;
  std::string shape =
      Slice(Add("Shape", {graph_.input(0).name()}), 0, 0, /*count=*/1);
  if (!x.shape.empty()) {
    shape = Add("Concat", {shape, Integers(x.shape)}, {{"axis", int64_t{0}}});
  }
  return Add("Expand", {x.name, shape});
}

}  // namespace reflexd::exports
