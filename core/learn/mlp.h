#pragma once

// Builds the layers that a learner adds to a draft. Each function takes a free
// name near `name`, and returns the name of its result.

#include <cstdint>
#include <map>
#include <numbers>
#include <string>
#include <vector>

#include "core/base/random.h"
#include "core/graph/draft.h"

namespace reflexd::learn {

// A [rows, columns] matrix whose rows or columns, whichever are fewer, are
// orthogonal and of length `gain`.
Tensor OrthogonalMatrix(int64_t rows, int64_t columns, double gain,
                        Random& random);

// A layer as a description file would give it. The type and the options must be
// valid.
std::string AddLayer(GraphDraft& draft, const std::string& name,
                     absl::string_view type, const Options& options,
                     std::vector<std::string> inputs,
                     std::map<std::string, Tensor> parameters = {});

Options ShapeOptions(const Shape& shape);
Options SliceOptions(int64_t start, int64_t count);

// Puts the median in place of a Noise layer of `graph`, as a plain step does.
void ReplaceByMedian(const Graph& graph, const Node& noise, GraphDraft& draft);
// Removes the metadata that describe how another trainer explored.
void ForgetTrainersNoise(GraphDraft& draft);

struct MlpSpec {
  int64_t inputs = 0;
  std::vector<int64_t> hidden;
  int64_t outputs = 0;  // 0 to end with the last hidden layer's activation.
  std::string activation = "tanh";
  bool layer_norm = false;  // Before each activation, with no weights.
  double hidden_gain = std::numbers::sqrt2;
  double output_gain = 1;
  uint64_t seed = 0;  // The weights depend on this and on `name`.
};

// Its weights are orthogonal, and its biases zero.
std::string AddMlp(GraphDraft& draft, const std::string& name,
                   std::string input, const MlpSpec& spec);

}  // namespace reflexd::learn
