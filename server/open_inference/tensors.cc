#include "server/open_inference/tensors.h"

#include <algorithm>

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/graph/builder.h"
#include "server/models/packed_elements.h"

namespace reflexd::open_inference {
namespace {

using Contents = inference::InferTensorContents;
using Input = inference::ModelInferRequest::InferInputTensor;

template <typename T>
absl::StatusOr<InputValues> ReadField(
    ElementType type, const google::protobuf::RepeatedField<T>& field,
    std::vector<float>& values) {
  return UnpackElements(
      type,
      {reinterpret_cast<const char*>(field.data()), field.size() * sizeof(T)},
      values);
}

// How the protocol names each type of port.
constexpr struct WireType {
  ElementType type;
  Datatype datatype;
} kWireTypes[] = {
    {ElementType::kFloat32, {"FP32", inference::TYPE_FP32}},
    {ElementType::kUint8, {"UINT8", inference::TYPE_UINT8}},
    {ElementType::kFloat64, {"FP64", inference::TYPE_FP64}},
    {ElementType::kFloat16, {"FP16", inference::TYPE_FP16}},
    {ElementType::kBfloat16, {"BF16", inference::TYPE_BF16}},
    {ElementType::kBool, {"BOOL", inference::TYPE_BOOL}},
    {ElementType::kInt8, {"INT8", inference::TYPE_INT8}},
    {ElementType::kInt16, {"INT16", inference::TYPE_INT16}},
    {ElementType::kInt32, {"INT32", inference::TYPE_INT32}},
    {ElementType::kInt64, {"INT64", inference::TYPE_INT64}},
    {ElementType::kUint16, {"UINT16", inference::TYPE_UINT16}},
    {ElementType::kUint32, {"UINT32", inference::TYPE_UINT32}},
    {ElementType::kUint64, {"UINT64", inference::TYPE_UINT64}},
};

const WireType& WireTypeOf(ElementType type) {
  return *std::ranges::find(kWireTypes, type, &WireType::type);
}

absl::Status NoSuchDatatype(absl::string_view datatype) {
  return Invalid(
      "models take numbers, not %s; send FP16, BF16, FP32, FP64, BOOL, INT8 to "
      "INT64, or UINT8 to UINT64",
      Quote(datatype));
}

absl::StatusOr<InputValues> ReadRaw(absl::string_view datatype,
                                    absl::string_view bytes,
                                    std::vector<float>& values) {
  for (const WireType& wire : kWireTypes) {
    if (datatype == wire.datatype.name)
      return UnpackElements(wire.type, bytes, values);
  }
  return NoSuchDatatype(datatype);
}

absl::StatusOr<InputValues> ReadTyped(absl::string_view datatype,
                                      const Contents& contents,
                                      std::vector<float>& values) {
  using enum ElementType;
  if (datatype == "FP32")
    return ReadField(kFloat32, contents.fp32_contents(), values);
  if (datatype == "FP64")
    return ReadField(kFloat64, contents.fp64_contents(), values);
  if (datatype == "BOOL")
    return ReadField(kBool, contents.bool_contents(), values);
  if (datatype == "INT64")
    return ReadField(kInt64, contents.int64_contents(), values);
  if (datatype == "UINT64")
    return ReadField(kUint64, contents.uint64_contents(), values);
  if (datatype == "INT8" || datatype == "INT16" || datatype == "INT32") {
    return ReadField(kInt32, contents.int_contents(), values);
  }
  if (datatype == "UINT8" || datatype == "UINT16" || datatype == "UINT32") {
    return ReadField(kUint32, contents.uint_contents(), values);
  }
  if (datatype == "FP16" || datatype == "BF16") {
    return Invalid("%s goes only in raw_input_contents", datatype);
  }
  return NoSuchDatatype(datatype);
}

// To ignore these would give the client something else than it expects.
template <typename InputOrOutput>
absl::Status CheckExtensions(const InputOrOutput& tensor) {
  for (const auto& [name, value] : tensor.parameters()) {
    if (name == "shared_memory_region" || name == "classification") {
      return absl::UnimplementedError(absl::StrFormat(
          "this server does not take the parameter '%s'; leave it out", name));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<InputValues> ReadInput(const Input& input,
                                      const std::string* raw,
                                      std::vector<float>& unpacked) {
  RETURN_IF_ERROR(CheckExtensions(input));
  if (raw != nullptr && input.contents().ByteSizeLong() != 0) {
    return Invalid(
        "it has contents, and the request has raw_input_contents; send only "
        "one");
  }
  ASSIGN_OR_RETURN(
      const InputValues values,
      raw != nullptr ? ReadRaw(input.datatype(), *raw, unpacked)
                     : ReadTyped(input.datatype(), input.contents(), unpacked));
  if (values.empty()) {
    return Invalid("it has no %s values", input.datatype());
  }
  // Other shapes are checked against the port.
  if (input.shape().empty() && values.size() != 1) {
    return Invalid("it has %d values but no shape", values.size());
  }
  return values;
}

}  // namespace

Datatype DatatypeOf(ElementType type) { return WireTypeOf(type).datatype; }

absl::Status InputReader::Read(const inference::ModelInferRequest& request,
                               std::vector<InputTensor>& views) {
  const int count = request.inputs_size();
  const int raw_count = request.raw_input_contents_size();
  if (count > kMaxPorts) {
    return Invalid("the request has %d inputs; no model takes more than %d",
                   count, kMaxPorts);
  }
  if (raw_count != 0 && raw_count != count) {
    return Invalid(
        "raw_input_contents has %d entries for %d inputs; give one each or "
        "none",
        raw_count, count);
  }
  views.clear();
  if (std::ssize(decoded_) < count) decoded_.resize(count);
  for (int i = 0; i < count; ++i) {
    const Input& input = request.inputs(i);
    const absl::StatusOr<InputValues> values = ReadInput(
        input, raw_count == 0 ? nullptr : &request.raw_input_contents(i),
        decoded_[i]);
    if (!values.ok())
      return Within("input " + Quote(input.name()), values.status());
    views.push_back({input.name(), input.shape(), *values,
                     input.datatype().find("INT") != std::string::npos});
  }
  return absl::OkStatus();
}

absl::Status ReadOutputNames(const inference::ModelInferRequest& request,
                             std::vector<absl::string_view>& names) {
  if (request.outputs_size() > kMaxPorts) {
    return Invalid("the request asks for %d outputs; no model has more than %d",
                   request.outputs_size(), kMaxPorts);
  }
  names.clear();
  for (const auto& output : request.outputs()) {
    const absl::Status status = CheckExtensions(output);
    if (!status.ok()) return Within("output " + Quote(output.name()), status);
    if (std::ranges::count(names, output.name()) == 0) {
      names.emplace_back(output.name());
    }
  }
  return absl::OkStatus();
}

void WriteOutputs(const Graph& graph, absl::Span<const absl::string_view> names,
                  absl::Span<const int64_t> leading_axes,
                  absl::Span<const std::vector<float>> values,
                  inference::ModelInferResponse& response) {
  const std::vector<Port>& ports = graph.outputs();
  for (size_t i = 0; i < (names.empty() ? ports.size() : names.size()); ++i) {
    const size_t index =
        names.empty()
            ? i
            : std::ranges::find(ports, names[i], &Port::name) - ports.begin();
    const Port& port = ports[index];
    auto& tensor = *response.add_outputs();
    tensor.set_name(port.name);
    tensor.set_datatype(DatatypeOf(port.type).name);
    for (const int64_t size : leading_axes) tensor.add_shape(size);
    for (const int64_t size : graph.shape(port.value)) tensor.add_shape(size);
    PackElements(port.type, values[index], *response.add_raw_output_contents());
  }
}

}  // namespace reflexd::open_inference
