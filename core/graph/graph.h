#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/graph/element_type.h"
#include "core/graph/layer.h"
#include "core/graph/tensor.h"

namespace reflexd {

// An index into Graph::values().
using ValueId = int;

inline constexpr ValueId kNoLoop = -1;

// What flows along an edge, for one row.
struct Value {
  std::string name;
  Shape shape;
  // If it has a value in each turn of a loop, that loop's first output.
  ValueId loop = kNoLoop;
};

struct Port {
  std::string name;
  ValueId value = 0;
  ElementType type = ElementType::kFloat32;
};

struct Parameter {
  std::string name;
  bool trained = true;
  std::shared_ptr<const Tensor> tensor;
};

struct Node {
  std::string name;
  LayerPtr layer;
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;
  std::vector<Parameter> parameters;  // In the order of the Signature.

  absl::Span<const float> parameter(int index) const {
    return parameters[index].tensor->values;
  }
  int64_t ParameterCount() const;
};

// A value that is read at the start of a step and written at its end.
struct State {
  ValueId current = 0;
  ValueId next = 0;
  std::shared_ptr<const Tensor> initial;
};

// A model, whatever format it came in. GraphBuilder makes one, so it has been
// checked: shapes chain, weights are finite and nodes are in running order.
// Immutable. Copies share their weights.
class Graph {
 public:
  const std::vector<Value>& values() const { return values_; }
  const std::vector<Port>& inputs() const { return inputs_; }
  const std::vector<Port>& outputs() const { return outputs_; }
  const std::vector<State>& states() const { return states_; }
  const std::vector<Node>& nodes() const { return nodes_; }
  // Text from the source file. Only what metadata.h names is acted on.
  const std::map<std::string, std::string>& metadata() const {
    return metadata_;
  }

  const Shape& shape(ValueId value) const { return values_[value].shape; }
  int64_t size(ValueId value) const { return ElementCount(shape(value)); }

  // A copy whose node number `index` has another layer of the same type and
  // shapes, and other values for its parameters.
  absl::StatusOr<Graph> WithNode(size_t index, LayerPtr layer,
                                 std::vector<std::vector<float>> values) const;

  // A copy with other weights. `nodes` and `states` are copies of its own in
  // which only the values of tensors differ.
  absl::StatusOr<Graph> WithValues(std::vector<Node> nodes,
                                   std::vector<State> states) const;

  // The numbers in all parameters and buffers.
  int64_t ParameterCount() const;
  // The numbers that one session holds.
  int64_t StateSize() const;

 private:
  friend class GraphBuilder;
  Graph() = default;

  std::vector<Value> values_;
  std::vector<Port> inputs_;
  std::vector<Port> outputs_;
  std::vector<State> states_;
  std::vector<Node> nodes_;
  std::map<std::string, std::string> metadata_;
};

}  // namespace reflexd
