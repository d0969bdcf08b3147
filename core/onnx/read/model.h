#pragma once

// An ONNX file as plain structs. Only parse.cc sees Protobuf.

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/string_view.h"
#include "core/onnx/terms/term.h"

namespace reflexd::onnx_import {

struct StoredTensor {
  Type type = Type::kFloat;
  Shape shape;
  std::shared_ptr<const Values> values;
  // If it has no values, why. That matters only once something reads it.
  std::string problem;
};

struct Body;

// A single number or text is a list of one.
struct Attribute {
  Ints ints;
  std::vector<float> floats;
  std::vector<std::string> texts;
  std::optional<StoredTensor> tensor;
  std::shared_ptr<const Body> graph;
  // In a function: the name of the caller's attribute that this stands for.
  std::string reference;
};

struct OnnxNode {
  std::string name;
  // With "<domain>." in front, unless that is ONNX's own.
  std::string op;
  std::vector<std::string> inputs;  // An empty name is an absent input.
  std::vector<std::string> outputs;
  std::map<std::string, Attribute> attributes;
};

struct Dimension {
  std::optional<int64_t> length;
  std::string symbol;  // May be empty even without a length.
};

struct DeclaredPort {
  std::string name;
  std::optional<Type> type;  // Unset unless it is a tensor of numbers.
  std::optional<std::vector<Dimension>> dimensions;
  int type_code = 0;  // A TensorProto.DataType, which also tells the width.
};

// A graph, a branch or a function.
struct Body {
  std::vector<DeclaredPort> inputs;  // Without those that are initializers.
  std::vector<DeclaredPort> outputs;
  std::map<std::string, StoredTensor> initializers;
  std::vector<OnnxNode> nodes;
};

struct Function {
  Body body;
  std::map<std::string, Attribute> defaults;
  int64_t opset = 0;
};

struct Model {
  Body graph;
  int64_t opset = 0;
  std::map<std::string, Function> functions;  // By OnnxNode::op.
  std::vector<std::pair<std::string, std::string>> metadata;
  bool other_float_widths = false;  // Whether it has any but float32.
  bool has_doubles = false;
};

// The bytes of the file that holds external data, by its relative path.
using ExternalFiles =
    std::function<std::optional<absl::string_view>(const std::string&)>;

Model ParseModel(absl::string_view bytes, const ExternalFiles& files,
                 Budget& budget);

// The relative paths that ParseModel would ask for. None leaves its folder.
std::set<std::string> ExternalPaths(absl::string_view bytes);

// From a TensorProto.DataType.
std::optional<Type> TypeOfCode(int64_t code);

}  // namespace reflexd::onnx_import
