#pragma once

// What reflexd-convert knows of a policy and ONNX has no place for. It travels
// in the file's metadata, under the keys that docs/onnx.md lists.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "core/graph/graph.h"
#include "core/onnx/options.h"
#include "core/onnx/read/model.h"

namespace reflexd::onnx_import {

// Borrows the model. A file without annotations changes nothing, and one whose
// annotations do not fit its graph is refused.
class Annotations {
 public:
  explicit Annotations(const Model& model);

  // Whether the import uses an entry up, so that it is no metadata of the
  // graph.
  static bool Consumes(absl::string_view key);

  // Adds what the file declares, so that the import has nothing to guess.
  OnnxOptions Complete(OnnxOptions options) const;

  bool DeclaresState(const std::string& input) const;
  std::optional<Tensor> FirstValue(const std::string& input,
                                   const Shape& shape) const;

  // Tells each Standardize layer how many rows its statistics came from.
  Graph WithCounts(Graph graph) const;

  bool has_example() const { return steps_ > 0; }
  // Whether it was made with the random numbers that its replay will draw.
  bool ExampleHasKeyedNoise() const;
  // A tensor [T, B, ...] for each of `ports`. `side` is "input" or "output".
  std::vector<Tensor> ExampleOf(const Graph& graph,
                                const std::vector<Port>& ports,
                                const char* side) const;

  std::vector<std::string> Notices() const;

 private:
  using Entries = std::map<std::string, absl::string_view>;

  // The entries whose keys start with `prefix`, by the rest of their keys.
  Entries Under(const std::string& prefix) const;
  int64_t Length(const std::string& key) const;
  void CheckWeights() const;
  Tensor ReadTensor(const std::string& key, const Shape& shape) const;

  const Model& model_;
  Entries entries_;
  int64_t steps_ = 0;
  int64_t rows_ = 0;
};

}  // namespace reflexd::onnx_import
