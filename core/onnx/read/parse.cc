#include <google/protobuf/unknown_field_set.h>
#include <onnx/onnx_pb.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/base/float16.h"
#include "core/base/text.h"
#include "core/graph/builder.h"
#include "core/onnx/read/model.h"

namespace reflexd::onnx_import {
namespace {

using Proto = onnx::TensorProto;

constexpr int64_t kOldestOpset = 7;  // Before it, broadcasting was different.
constexpr int64_t kNewestOpset = 29;

// Fields that are newer than the schema of some distributions.
constexpr int kNodeOverload = 8;
constexpr int kFunctionDefaults = 11;
constexpr int kFunctionOverload = 13;

// So are these data types.
constexpr int kUint4Code = 21;
constexpr int kInt4Code = 22;
constexpr int kUint2Code = 25;
constexpr int kInt2Code = 26;

std::vector<std::string> NewerField(const google::protobuf::Message& message,
                                    int number) {
  google::protobuf::UnknownFieldSet fields;
  std::vector<std::string> found;
  if (!fields.ParseFromString(message.SerializeAsString())) return found;
  for (int i = 0; i < fields.field_count(); ++i) {
    const google::protobuf::UnknownField& field = fields.field(i);
    if (field.number() == number &&
        field.type() == google::protobuf::UnknownField::TYPE_LENGTH_DELIMITED) {
      found.emplace_back(field.length_delimited());
    }
  }
  return found;
}

bool IsOwnDomain(const std::string& domain) {
  return domain.empty() || domain == "ai.onnx";
}

std::string OperatorName(const std::string& domain, const std::string& name,
                         const google::protobuf::Message& message,
                         int overload_field) {
  if (IsOwnDomain(domain)) return name;
  std::string full = domain + "." + name;
  for (const std::string& overload : NewerField(message, overload_field)) {
    if (!overload.empty()) full += ":" + overload;
  }
  return full;
}

template <typename Imports>
int64_t OpsetOf(const Imports& imports, int64_t fallback) {
  for (const onnx::OperatorSetIdProto& entry : imports) {
    if (!IsOwnDomain(entry.domain())) continue;
    if (entry.version() < kOldestOpset || entry.version() > kNewestOpset) {
      Refuse("it has opset %d, and %d to %d are read; export it with opset 17",
             entry.version(), kOldestOpset, kNewestOpset);
    }
    return entry.version();
  }
  return fallback;
}

template <typename Narrow>
float FromBits(uint16_t bits) {
  return static_cast<float>(Narrow{bits});
}

float FromDouble(double x) {
  constexpr double kMost = std::numeric_limits<float>::max();
  // Such a number is a bound or a mask, and is meant to stay finite.
  return static_cast<float>(std::isfinite(x) ? std::clamp(x, -kMost, kMost)
                                             : x);
}

std::string ExternalKey(const Proto& tensor, const char* key) {
  for (const onnx::StringStringEntryProto& entry : tensor.external_data()) {
    if (entry.key() == key) return entry.value();
  }
  return "";
}

std::string ExternalPath(const Proto& tensor) {
  const std::string location = ExternalKey(tensor, "location");
  std::vector<std::string> parts =
      absl::StrSplit(location, absl::ByAnyChar("/\\"), absl::SkipEmpty());
  std::erase(parts, ".");
  if (parts.empty() || location[0] == '/' || location[0] == '\\' ||
      std::ranges::count(parts, "..") > 0 ||
      location.find('\0') != std::string::npos) {
    Refuse(
        "its external data is at %s, which is not a path within the model's "
        "folder; export it with the data beside it",
        Quote(location));
  }
  return absl::StrJoin(parts, "/");
}

onnx::ModelProto ParseProto(absl::string_view bytes) {
  onnx::ModelProto proto;
  if (bytes.size() > std::numeric_limits<int>::max() ||
      !proto.ParseFromArray(bytes.data(), static_cast<int>(bytes.size())) ||
      !proto.has_graph()) {
    Refuse("the ONNX file is truncated or damaged; copy it again, as binary");
  }
  return proto;
}

class ProtoReader {
 public:
  ProtoReader(const ExternalFiles& files, Budget& budget)
      : files_(files), budget_(budget) {}

  Model Read(const onnx::ModelProto& proto) {
    model_.opset = OpsetOf(proto.opset_import(), 0);
    if (proto.opset_import().empty()) {
      Refuse("the ONNX file names no opset, so it is truncated; copy it again");
    }
    model_.graph = ReadGraph(proto.graph());
    for (const onnx::FunctionProto& function : proto.functions()) {
      model_.functions[OperatorName(function.domain(), function.name(),
                                    function, kFunctionOverload)] =
          ReadFunction(function);
    }
    for (const onnx::StringStringEntryProto& entry : proto.metadata_props()) {
      model_.metadata.emplace_back(entry.key(), entry.value());
    }
    return std::move(model_);
  }

 private:
  std::optional<Type> NoteType(int code) {
    const std::optional<Type> type = TypeOfCode(code);
    model_.other_float_widths |= type == Type::kFloat && code != Proto::FLOAT;
    model_.has_doubles |= code == Proto::DOUBLE;
    return type;
  }

  absl::string_view ExternalBytes(const Proto& tensor, size_t needed) const {
    const std::string path = ExternalPath(tensor);
    const std::optional<absl::string_view> file = files_(path);
    if (!file) {
      Refuse(
          "its data is in the file %s, which did not come with the model; give "
          "reflexctl or --model the model with that file beside it, or upload "
          "both in a tar or zip",
          Quote(path));
    }
    const auto number = [&](const char* key, uint64_t value) {
      const std::string text = ExternalKey(tensor, key);
      if (!text.empty() && !absl::SimpleAtoi(text, &value)) {
        Refuse("its external data has the %s %s", key, Quote(text));
      }
      return value;
    };
    const uint64_t offset = number("offset", 0);
    const uint64_t length = number("length", needed);
    if (offset > file->size() || length > file->size() - offset) {
      Refuse(
          "its %d bytes from %d on are past the end of %s, which has %d; that "
          "file is truncated, or belongs to another export",
          length, offset, Quote(path), file->size());
    }
    return file->substr(offset, length);
  }

  // The numbers are `Stored` in raw or external data, or else in `field`.
  template <typename Stored, typename Field, typename Out>
  void Decode(const Proto& tensor, const Field& field, size_t count,
              std::vector<Out>& out, Out (*convert)(Stored) = nullptr) {
    const bool external = tensor.data_location() == Proto::EXTERNAL;
    const bool raw = external || !tensor.raw_data().empty();
    const absl::string_view bytes =
        external ? ExternalBytes(tensor, count * sizeof(Stored))
                 : absl::string_view(tensor.raw_data());
    const size_t given = raw ? bytes.size() : field.size() * sizeof(Stored);
    if (given != count * sizeof(Stored)) {
      Refuse("it has %d bytes where its shape needs %d; the file is damaged",
             given, count * sizeof(Stored));
    }
    budget_.SpendBytes(static_cast<int64_t>(count * sizeof(Out)));
    out.resize(count);
    for (size_t i = 0; i < count; ++i) {
      Stored value;
      if (raw) {
        std::memcpy(&value, bytes.data() + i * sizeof(Stored), sizeof(Stored));
      } else {
        value = static_cast<Stored>(field.data()[i]);
      }
      out[i] = convert != nullptr ? convert(value) : static_cast<Out>(value);
    }
  }

  // Several numbers share a byte, from its low bits on.
  void DecodePacked(const Proto& tensor, Type type, size_t count, Ints& out) {
    const size_t bits = BitsOf(type);
    Ints bytes;
    Decode<uint8_t>(tensor, tensor.int32_data(), (count * bits + 7) / 8, bytes);
    budget_.SpendBytes(static_cast<int64_t>(count * sizeof(int64_t)));
    out.resize(count);
    for (size_t i = 0; i < count; ++i) {
      out[i] = Wrapped(bytes[i * bits / 8] >> (i * bits % 8), type);
    }
  }

  void DecodeAny(const Proto& t, size_t count, Values& out) {
    const auto& small = t.int32_data();
    switch (t.data_type()) {
      case Proto::FLOAT:
        return Decode<float>(t, t.float_data(), count, out.floats);
      case Proto::DOUBLE:
        return Decode(t, t.double_data(), count, out.floats, FromDouble);
      case Proto::FLOAT16:
        return Decode(t, small, count, out.floats, FromBits<Half>);
      case Proto::BFLOAT16:
        return Decode(t, small, count, out.floats, FromBits<Bfloat16>);
      case Proto::BOOL:
        return Decode(
            t, small, count, out.ints,
            +[](uint8_t x) { return int64_t{x != 0}; });
      case kUint2Code:
      case kInt2Code:
      case kUint4Code:
      case kInt4Code:
        return DecodePacked(t, *TypeOfCode(t.data_type()), count, out.ints);
      case Proto::UINT8:
        return Decode<uint8_t>(t, small, count, out.ints);
      case Proto::INT8:
        return Decode<int8_t>(t, small, count, out.ints);
      case Proto::UINT16:
        return Decode<uint16_t>(t, small, count, out.ints);
      case Proto::INT16:
        return Decode<int16_t>(t, small, count, out.ints);
      case Proto::INT32:
        return Decode<int32_t>(t, small, count, out.ints);
      case Proto::UINT32:
        return Decode<uint32_t>(t, t.uint64_data(), count, out.ints);
      case Proto::UINT64:
        return Decode<uint64_t>(t, t.uint64_data(), count, out.ints);
      default:
        return Decode<int64_t>(t, t.int64_data(), count, out.ints);
    }
  }

  StoredTensor ReadTensor(const Proto& tensor) try {
    const std::optional<Type> type = NoteType(tensor.data_type());
    if (!type) {
      return {.problem = absl::StrFormat(
                  "tensors of ONNX data type %d are not supported",
                  tensor.data_type())};
    }
    const Shape shape(tensor.dims().begin(), tensor.dims().end());
    auto values = std::make_shared<Values>();
    DecodeAny(tensor, CheckedSize(shape, kMaxParameterCount), *values);
    return {*type, shape, std::move(values)};
  } catch (const Refusal& refusal) {
    Refuse("tensor %s: %s", Quote(tensor.name()), refusal.what());
  }

  Attribute ReadAttribute(const onnx::AttributeProto& proto) {
    using Kind = onnx::AttributeProto;
    Attribute attribute{.ints = {proto.ints().begin(), proto.ints().end()},
                        .reference = proto.ref_attr_name()};
    attribute.floats.assign(proto.floats().begin(), proto.floats().end());
    attribute.texts.assign(proto.strings().begin(), proto.strings().end());
    // A writer with proto3's rules leaves a zero out.
    if (proto.has_i() || proto.type() == Kind::INT)
      attribute.ints = {proto.i()};
    if (proto.has_f() || proto.type() == Kind::FLOAT) {
      attribute.floats = {proto.f()};
    }
    if (proto.has_s() || proto.type() == Kind::STRING) {
      attribute.texts = {proto.s()};
    }
    if (proto.has_t()) attribute.tensor = ReadTensor(proto.t());
    if (proto.has_g()) {
      attribute.graph = std::make_shared<Body>(ReadGraph(proto.g()));
    }
    return attribute;
  }

  OnnxNode ReadNode(const onnx::NodeProto& proto) {
    OnnxNode node{
        proto.name(),
        OperatorName(proto.domain(), proto.op_type(), proto, kNodeOverload),
        {proto.input().begin(), proto.input().end()},
        {proto.output().begin(), proto.output().end()}};
    for (const onnx::AttributeProto& attribute : proto.attribute()) {
      node.attributes[attribute.name()] = ReadAttribute(attribute);
      if (node.op == "Cast" && attribute.name() == "to") {
        NoteType(static_cast<int>(attribute.i()));
      }
    }
    return node;
  }

  DeclaredPort ReadPort(const onnx::ValueInfoProto& proto) {
    const onnx::TypeProto::Tensor& tensor = proto.type().tensor_type();
    DeclaredPort port{proto.name(), NoteType(tensor.elem_type())};
    port.type_code = tensor.elem_type();
    if (!tensor.has_shape()) return port;
    port.dimensions.emplace();
    for (const onnx::TensorShapeProto::Dimension& dim : tensor.shape().dim()) {
      Dimension& dimension = port.dimensions->emplace_back();
      // Some converters write 0 or -1 for an unknown length.
      if (dim.dim_value() > 0) dimension.length = dim.dim_value();
      dimension.symbol = dim.dim_param();
    }
    return port;
  }

  Body ReadGraph(const onnx::GraphProto& proto) {
    Body body;
    for (const Proto& tensor : proto.initializer()) {
      body.initializers[tensor.name()] = ReadTensor(tensor);
    }
    for (const onnx::SparseTensorProto& tensor : proto.sparse_initializer()) {
      body.initializers[tensor.values().name()] = {
          .problem = "sparse tensors are not supported"};
    }
    for (const onnx::ValueInfoProto& port : proto.input()) {
      if (body.initializers.contains(port.name())) continue;
      body.inputs.push_back(ReadPort(port));
    }
    for (const onnx::ValueInfoProto& port : proto.output()) {
      body.outputs.push_back(ReadPort(port));
    }
    for (const onnx::NodeProto& node : proto.node()) {
      body.nodes.push_back(ReadNode(node));
    }
    return body;
  }

  Function ReadFunction(const onnx::FunctionProto& proto) {
    Function function{.opset = OpsetOf(proto.opset_import(), model_.opset)};
    Body& body = function.body;
    for (const std::string& name : proto.input()) body.inputs.push_back({name});
    for (const std::string& name : proto.output()) {
      body.outputs.push_back({name});
    }
    for (const onnx::NodeProto& node : proto.node()) {
      body.nodes.push_back(ReadNode(node));
    }
    for (const std::string& bytes : NewerField(proto, kFunctionDefaults)) {
      onnx::AttributeProto attribute;
      if (!attribute.ParseFromString(bytes)) {
        Refuse("function %s is damaged", Quote(proto.name()));
      }
      function.defaults[attribute.name()] = ReadAttribute(attribute);
    }
    return function;
  }

  const ExternalFiles& files_;
  Budget& budget_;
  Model model_;
};

void AddPaths(const onnx::GraphProto& graph, std::set<std::string>& paths);

void AddPaths(const Proto& tensor, std::set<std::string>& paths) {
  if (tensor.data_location() != Proto::EXTERNAL) return;
  paths.insert(ExternalPath(tensor));
}

void AddPaths(const onnx::NodeProto& node, std::set<std::string>& paths) {
  for (const onnx::AttributeProto& attribute : node.attribute()) {
    if (attribute.has_t()) AddPaths(attribute.t(), paths);
    if (attribute.has_g()) AddPaths(attribute.g(), paths);
  }
}

void AddPaths(const onnx::GraphProto& graph, std::set<std::string>& paths) {
  for (const Proto& tensor : graph.initializer()) AddPaths(tensor, paths);
  for (const onnx::NodeProto& node : graph.node()) AddPaths(node, paths);
}

}  // namespace

std::optional<Type> TypeOfCode(int64_t code) {
  switch (code) {
    case Proto::FLOAT:
    case Proto::DOUBLE:
    case Proto::FLOAT16:
    case Proto::BFLOAT16:
      return Type::kFloat;
    case Proto::BOOL:
      return Type::kBool;
    case kUint2Code:
      return Type::kUint2;
    case kInt2Code:
      return Type::kInt2;
    case kUint4Code:
      return Type::kUint4;
    case kInt4Code:
      return Type::kInt4;
    case Proto::UINT8:
      return Type::kUint8;
    case Proto::INT8:
      return Type::kInt8;
    case Proto::UINT16:
      return Type::kUint16;
    case Proto::INT16:
      return Type::kInt16;
    case Proto::INT32:
      return Type::kInt32;
    case Proto::UINT32:
      return Type::kUint32;
    case Proto::UINT64:
      return Type::kUint64;
    case Proto::INT64:
      return Type::kInt64;
    default:
      return std::nullopt;
  }
}

Model ParseModel(absl::string_view bytes, const ExternalFiles& files,
                 Budget& budget) {
  return ProtoReader(files, budget).Read(ParseProto(bytes));
}

std::set<std::string> ExternalPaths(absl::string_view bytes) {
  const onnx::ModelProto proto = ParseProto(bytes);
  std::set<std::string> paths;
  AddPaths(proto.graph(), paths);
  for (const onnx::FunctionProto& function : proto.functions()) {
    for (const onnx::NodeProto& node : function.node()) AddPaths(node, paths);
  }
  return paths;
}

}  // namespace reflexd::onnx_import
