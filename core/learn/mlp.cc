#include "core/learn/mlp.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "core/base/give_way.h"
#include "core/layers/activation.h"
#include "core/layers/combination.h"
#include "core/layers/registry.h"
#include "core/learn/graph_queries.h"

namespace reflexd::learn {

Tensor OrthogonalMatrix(int64_t rows, int64_t columns, double gain,
                        Random& random) {
  const int64_t count = std::min(rows, columns);
  const int64_t length = std::max(rows, columns);
  // Gram and Schmidt's method takes cubic time. Further lines are orthogonal in
  // blocks of this many, and long random lines are nearly so anyway.
  constexpr int64_t kBlock = 256;
  std::vector<double> lines(std::min(count, kBlock) * length);
  Tensor matrix = Tensor::Filled({rows, columns}, 0);
  for (int64_t i = 0; i < count; ++i) {
    GiveWay();
    double* const line = &lines[i % kBlock * length];
    std::generate_n(line, length, [&] { return random.Normal(); });
    for (const double* other = lines.data(); other < line; other += length) {
      const double share = std::inner_product(line, line + length, other, 0.0);
      for (int64_t k = 0; k < length; ++k) line[k] -= share * other[k];
    }
    const double norm = std::max(
        std::sqrt(std::inner_product(line, line + length, line, 0.0)), 1e-30);
    for (int64_t k = 0; k < length; ++k) {
      line[k] /= norm;
      matrix.values[rows <= columns ? i * columns + k : k * columns + i] =
          static_cast<float>(gain * line[k]);
    }
  }
  return matrix;
}

std::string AddLayer(GraphDraft& draft, const std::string& name,
                     absl::string_view type, const Options& options,
                     std::vector<std::string> inputs,
                     std::map<std::string, Tensor> parameters) {
  draft.layers.push_back({draft.FreeName(name),
                          MakeLayer(type, options).value(), std::move(inputs),
                          std::move(parameters), Initializer{}});
  return draft.layers.back().name;
}

Options ShapeOptions(const Shape& shape) {
  return {{"shape", std::vector<double>(shape.begin(), shape.end())}};
}

Options SliceOptions(int64_t start, int64_t count) {
  return {{"start", static_cast<double>(start)},
          {"count", static_cast<double>(count)}};
}

void ReplaceByMedian(const Graph& graph, const Node& noise, GraphDraft& draft) {
  const Shape& shape = graph.shape(noise.outputs[0]);
  const float median = TextOption(noise, "distribution") == "normal" ? 0 : 0.5F;
  *draft.Find(noise.name) = {noise.name,
                             MakeLayer("constant", ShapeOptions(shape)).value(),
                             {},
                             {{"value", Tensor::Filled(shape, median)}}};
}

void ForgetTrainersNoise(GraphDraft& draft) {
  draft.metadata.erase("reflexd.noise");
  draft.metadata.erase("reflexd.attachment.noise");
}

std::string AddMlp(GraphDraft& draft, const std::string& name,
                   std::string input, const MlpSpec& spec) {
  Random random(spec.seed, name);
  int64_t width = spec.inputs;
  const auto dense = [&](const std::string& layer, int64_t out, double gain) {
    input = AddLayer(draft, layer, Combination::kType,
                     {{"out", static_cast<double>(out)}}, {input},
                     {{"weights", OrthogonalMatrix(out, width, gain, random)},
                      {"bias", Tensor::Filled({out}, 0)}});
    width = out;
  };
  for (size_t i = 0; i < spec.hidden.size(); ++i) {
    const std::string layer = absl::StrCat(name, "_", i);
    dense(layer, spec.hidden[i], spec.hidden_gain);
    if (spec.layer_norm) {
      input = AddLayer(draft, layer + "_norm", "layer_norm",
                       {{"affine", false}}, {input});
    }
    input = AddLayer(draft, layer + "_activation", Activation::kType,
                     {{"function", spec.activation}}, {input});
  }
  if (spec.outputs > 0) dense(name + "_out", spec.outputs, spec.output_gain);
  return input;
}

}  // namespace reflexd::learn
