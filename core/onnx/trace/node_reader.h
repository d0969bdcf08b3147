#pragma once

#include <functional>
#include <initializer_list>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "core/onnx/read/model.h"
#include "core/onnx/terms/program.h"

namespace reflexd::onnx_import {

// Of a loop that is unrolled, or of a recurrent node's sequence.
inline constexpr int64_t kMaxUnrolledSteps = 512;

using Attributes = std::map<std::string, const Attribute*>;

// One node of the file, as its operator's lowering sees it. It notes what was
// read, so that an attribute or an input that nobody knows is never ignored.
class NodeReader {
 public:
  // Traces a graph within the node, on those inputs.
  using GraphRunner = std::function<Refs(const Body&, const Refs&)>;

  NodeReader(const OnnxNode& node, int64_t opset, Refs inputs,
             Attributes attributes, GraphRunner run_graph);

  const std::string& op() const { return op_; }
  int64_t opset() const { return opset_; }
  size_t input_count() const { return inputs_.size(); }
  int64_t output_count() const { return std::ssize(node_.outputs); }

  Ref Input(size_t index);
  Ref OptionalInput(size_t index);  // Null when absent.
  Refs AllInputs();
  // An input that must not depend on the model's inputs.
  Ref Known(size_t index);
  Ints KnownInts(size_t index);
  int64_t KnownInt(size_t index);
  const Refs& Sequence(size_t index);
  Ref TensorOrSequence(size_t index);

  // An attribute without a fallback is required.
  const Attribute* Find(const std::string& name);
  int64_t Int(const std::string& name, std::optional<int64_t> fallback = {});
  float Float(const std::string& name, float fallback);
  std::string Text(const std::string& name, const std::string& fallback);
  Ints List(const std::string& name, Ints fallback);
  Type TypeNamed(const std::string& name, std::optional<Type> fallback = {});
  // What was an attribute in early opsets and is an input in later ones.
  std::optional<Ints> ListOrInput(const std::string& name, size_t index);
  Refs RunGraph(const std::string& name, const Refs& inputs);
  // For attributes that do not affect a result in float32.
  void Ignore(std::initializer_list<const char*> names);

  // Lowers the node as the operator `op` on other inputs. That operator sees
  // the node's attributes with `replaced` on top, where null removes one.
  Ref LowerAs(Program& p, const std::string& op, Refs inputs,
              const Attributes& replaced = {});

  // Refuses what was not read.
  void Finish() const;

  // A lowering returns its first output, and puts any others here.
  Refs further_outputs;

 private:
  const OnnxNode& node_;
  std::string op_;
  std::vector<std::string> input_names_;
  int64_t opset_;
  Refs inputs_;
  std::vector<bool> input_read_;
  Attributes attributes_;
  std::set<std::string> attributes_read_;
  GraphRunner run_graph_;
};

// An axis of `rank`, which may count from the end, as an index.
int64_t Axis(int64_t axis, int64_t rank);
Ints Axes(Ints axes, int64_t rank);

// `x` in parts of those sizes along `axis`.
Refs Cut(Program& p, Ref x, int64_t axis, const Ints& sizes);
// Parts of `size` entries, and then the rest.
Ints EvenSizes(int64_t length, int64_t size);

// The domain of ONNX Runtime's own operators, as it starts their names.
inline constexpr char kContrib[] = "com.microsoft.";

using Lowering = Ref (*)(Program&, NodeReader&);
using Operators = std::map<std::string, Lowering>;

const Operators& AllOperators();

// Each is in a file of its own.
void AddElementwiseOperators(Operators& operators);
void AddShapeOperators(Operators& operators);
void AddIndexOperators(Operators& operators);
void AddReductionOperators(Operators& operators);
void AddProductOperators(Operators& operators);
void AddImageOperators(Operators& operators);
void AddRecurrentOperators(Operators& operators);
void AddLoopOperators(Operators& operators);
void AddQuantizedOperators(Operators& operators);
void AddRandomOperators(Operators& operators);
void AddFusedOperators(Operators& operators);

}  // namespace reflexd::onnx_import
