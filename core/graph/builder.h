#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/graph/graph.h"
#include "core/graph/loops.h"

namespace reflexd {

inline constexpr int64_t kMaxNodes = 100'000;
inline constexpr int64_t kMaxPorts =
    256;  // Of inputs, outputs and states each.
inline constexpr int64_t kMaxNodeInputs = 1024;
inline constexpr int64_t kMaxNameBytes = 256;
inline constexpr int64_t kMaxValueSize = int64_t{1} << 26;  // In one row.
inline constexpr int64_t kMaxStateSize = int64_t{1} << 20;  // In one session.
inline constexpr int64_t kMaxParameterCount = int64_t{1} << 29;

// How to fill the parameters that a node is not given. A tensor depends only
// on the seed and on its node's and its own name.
struct Initializer {
  enum class Scheme {
    kUniform,  // PyTorch's default for each layer.
    kGlorot,   // Glorot's bound for weights, zero for biases.
  };
  Scheme scheme = Scheme::kUniform;
  uint64_t seed = 0;
};

// By the parameter's name. Layers that are given one tensor are tied: it is
// held, stored and trained once.
using SharedParameters = std::map<std::string, std::shared_ptr<const Tensor>>;

struct NodeSpec {
  std::string name;
  LayerPtr layer;
  // A recurrent layer that is given only its first input gets a state for each
  // value that it carries. The state for `h` is named "<node>.h" and starts at
  // the parameter "initial_h", or at zero without one.
  std::vector<ValueId> inputs;
  std::map<std::string, Tensor> parameters;
  // Without one, a missing parameter is an error.
  std::optional<Initializer> initializer;
  SharedParameters shared;  // For those that `parameters` lacks.
};

// Assembles a Graph, checking each part as it arrives. Errors name the layer
// and the cause; after one, discard the builder.
//
// Inputs, states and node outputs share one set of names. A node's first
// output has the node's name, and further ones are "<node>:1" and so on.
class GraphBuilder {
 public:
  absl::StatusOr<ValueId> AddInput(const std::string& name, Shape shape,
                                   ElementType type = ElementType::kFloat32);
  // Returns the node's first output. The others follow it in numbering.
  absl::StatusOr<ValueId> AddNode(NodeSpec spec);
  absl::Status AddOutput(const std::string& name, ValueId value,
                         ElementType type = ElementType::kFloat32);

  // Returns the state's value at the start of a step. SetNextState must follow.
  absl::StatusOr<ValueId> AddState(const std::string& name, Tensor initial);
  absl::Status SetNextState(ValueId state, ValueId next);

  absl::Status SetMetadata(const std::string& key, std::string value);

  absl::StatusOr<ValueId> Find(const std::string& name) const;
  const std::vector<Node>& nodes() const { return graph_.nodes(); }
  const Shape& shape(ValueId value) const { return graph_.shape(value); }

  absl::StatusOr<Graph> Build() &&;

 private:
  absl::StatusOr<ValueId> AddValue(const std::string& name, Shape shape);
  absl::StatusOr<ValueId> AddCheckedNode(NodeSpec& spec);
  absl::StatusOr<std::vector<ValueId>> AddCarriedStates(NodeSpec& spec);
  absl::StatusOr<Parameter> TakeParameter(NodeSpec& spec,
                                          const ParameterSpec& wanted);
  absl::StatusOr<Parameter> TakeShared(const NodeSpec& spec,
                                       const ParameterSpec& wanted);
  absl::Status CountParameter(const Shape& shape);
  absl::Status CheckKnown(ValueId value) const;

  Graph graph_;
  LoopChecker loops_;
  std::map<std::string, ValueId> by_name_;
  int64_t parameter_count_ = 0;
  std::map<const Tensor*, ParameterSpec> first_uses_;
};

}  // namespace reflexd
