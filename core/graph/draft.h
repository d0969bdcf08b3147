#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/graph/builder.h"

namespace reflexd {

// A graph taken apart, to be changed and built again. Values go by their names,
// as in GraphBuilder, and layers may be in any order.
struct GraphDraft {
  struct Input {
    std::string name;
    Shape shape;
    ElementType type = ElementType::kFloat32;
  };
  struct Output {
    std::string name;
    std::string value;
    ElementType type = ElementType::kFloat32;
  };
  struct Memory {
    std::string name;
    std::string next;
    Tensor initial;
  };
  // As in NodeSpec.
  struct Part {
    std::string name;
    LayerPtr layer;
    std::vector<std::string> inputs;
    std::map<std::string, Tensor> parameters;
    std::optional<Initializer> initializer;
    SharedParameters shared;
  };

  static GraphDraft Of(const Graph& graph);

  // The layer whose first output has this name, or null.
  Part* Find(const std::string& name);
  // `wanted`, with a number after it if something has that name.
  std::string FreeName(const std::string& wanted) const;
  // Whatever reads `from`, be it a layer, an output or a state, reads `to`.
  void Redirect(const std::string& from, const std::string& to);

  // It leaves out the layers that no output and no state depends on. All states
  // stay, so that a row of state suits both graphs.
  absl::StatusOr<Graph> Build() const;

  std::vector<Input> inputs;
  std::vector<Output> outputs;
  std::vector<Memory> states;
  std::vector<Part> layers;
  std::map<std::string, std::string> metadata;
};

}  // namespace reflexd
