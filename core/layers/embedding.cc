// Layers that look entries up by number.

#include <cmath>

#include "core/layers/family.h"

namespace reflexd {
namespace {

using ops::Term;

struct EmbeddingLookup : Layer {
  static constexpr char kType[] = "embedding_lookup";
  enum Positional { kNone, kInterleaved, kHalves };
  int64_t vocabulary;
  int64_t dim;
  int64_t padding_id;
  bool zero_padding_output;
  bool scale;
  size_t positional;

  explicit EmbeddingLookup(OptionReader& options)
      : vocabulary(options.Integer("vocabulary")),
        dim(options.Integer("dim")),
        padding_id(options.Integer("padding_id", -1)),
        zero_padding_output(options.Bool("zero_padding_output", false)),
        scale(options.Bool("scale", false)),
        positional(options.Choice("positional",
                                  {"none", "interleaved", "halves"}, kNone)) {
    options.Require(!options.given().contains("padding_id") ||
                        (padding_id >= 0 && padding_id < vocabulary),
                    "padding_id", "an id of the vocabulary");
    options.Require(!zero_padding_output || padding_id >= 0,
                    "zero_padding_output", "given with a 'padding_id'");
    options.Require(positional == kNone || dim % 2 == 0, "dim",
                    "even for a positional encoding");
  }

  absl::StatusOr<Signature> Resolve(Shapes inputs) const override {
    RETURN_IF_ERROR(CheckInputCount(inputs, 1, 1));
    RETURN_IF_ERROR(CheckSizeOption("vocabulary", vocabulary));
    RETURN_IF_ERROR(CheckIndexable(vocabulary));
    RETURN_IF_ERROR(CheckSizeOption("dim", dim));
    Shape shape = inputs[0];
    shape.push_back(dim);
    return Signature{{shape},
                     {{.name = "weights",
                       .shape = {vocabulary, dim},
                       .normal = true,
                       .zero_row = padding_id}}};
  }

  Tensor Positions(int64_t length) const {
    Tensor table = Tensor::Filled({length, dim}, 0);
    const int64_t half = dim / 2;
    for (int64_t i = 0; i < half; ++i) {
      const double period =
          std::pow(1e4, static_cast<double>(i) / static_cast<double>(half));
      const int64_t sine = positional == kHalves ? i : 2 * i;
      const int64_t cosine = sine + (positional == kHalves ? half : 1);
      for (int64_t t = 0; t < length; ++t) {
        const double angle = static_cast<double>(t) / period;
        table.values[t * dim + sine] = static_cast<float>(std::sin(angle));
        table.values[t * dim + cosine] = static_cast<float>(std::cos(angle));
      }
    }
    return table;
  }

  Terms Emit(const ops::Operands& in) const override {
    const Term& ids = in.inputs[0];
    Term y = Take(in.parameters[0], 0, ids, {.padding_id = padding_id});
    if (scale) y = y * std::sqrt(static_cast<double>(dim));
    if (positional != kNone) {
      y = Reshape(y + in.emitter.Constant(Positions(ids.width())), y.shape);
    }
    if (!zero_padding_output) return {y};
    Shape column = y.shape;
    column.back() = 1;
    const Term padding = ops::Apply(
        Function::kEqual,
        {Reshape(ids, column), Scalar(y, static_cast<double>(padding_id))});
    return {Select(padding, Scalar(y, 0), y)};
  }
};

struct Gather : Layer {
  static constexpr char kType[] = "gather";
  int64_t axis;

  explicit Gather(OptionReader& options) : axis(options.Integer("axis", 0)) {}

  absl::StatusOr<Signature> Resolve(Shapes inputs) const override {
    RETURN_IF_ERROR(CheckInputCount(inputs, 2, 2));
    RETURN_IF_ERROR(CheckAxis(axis, inputs[0]));
    Shape shape = inputs[0];
    const auto along = shape.begin() + AxisOf(axis, shape);
    RETURN_IF_ERROR(CheckIndexable(*along));
    shape.insert(shape.erase(along), inputs[1].begin(), inputs[1].end());
    return Signature{{shape}};
  }

  Terms Emit(const ops::Operands& in) const override {
    const Term& data = in.inputs[0];
    return {Take(data, AxisOf(axis, data.shape), in.inputs[1], {.wrap = true})};
  }
};

}  // namespace

std::vector<LayerEntry> EmbeddingLayers() {
  return Entries<EmbeddingLookup, Gather>();
}

}  // namespace reflexd
