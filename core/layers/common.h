#pragma once

// Pieces that several layers are defined with.

#include <cstdint>
#include <vector>

#include "core/graph/layer.h"
#include "core/ops/emitter.h"

namespace reflexd {

using Shapes = absl::Span<const Shape>;
using Terms = std::vector<ops::Term>;

absl::Status CheckInputCount(Shapes inputs, size_t least, size_t most);

// The length of the last axis of a layer's only input.
absl::StatusOr<int64_t> FeaturesOfOnlyInput(Shapes inputs);

// Refuses a size option, such as `hidden`, that is below 1 or absurdly large.
absl::Status CheckSizeOption(const char* name, int64_t size);

// Refuses more entries than floats can number.
absl::Status CheckIndexable(int64_t count);

// Refuses a value inside a layer that is too large. `what` names it.
absl::Status CheckInnerShape(const char* what, const Shape& shape);

// An axis may count back from the end.
absl::Status CheckAxis(int64_t axis, const Shape& shape);
int AxisOf(int64_t axis, const Shape& shape);

// The shape that all of `inputs` broadcast to.
absl::StatusOr<Shape> Broadcast(Shapes inputs);

// Weights [outputs, ..., inputs] with `taps` entries in between, and the bias
// if there is one.
std::vector<ParameterSpec> LinearParameters(const Shape& weights, bool bias,
                                            int64_t taps = 1);

// x, with elements dropped if the layer is training.
ops::Term Dropped(const ops::Operands& in, const ops::Term& x, double rate);
double ReadDropoutRate(OptionReader& options, const char* name);

// The parameters of a recurrent cell, in the order of its Signature.
enum RecurrentParameter {
  kWeightsInput,   // [gates * hidden, in]
  kWeightsHidden,  // [gates * hidden, hidden]
  kBiasInput,      // [gates * hidden]
  kBiasHidden,     // [gates * hidden]
};

// For a cell whose inputs are x and then the vectors that it carries.
absl::StatusOr<Signature> ResolveRecurrent(Shapes inputs, int64_t hidden,
                                           int gates, int carried);
Terms EmitRecurrent(const ops::Operands& in, const ops::Gates& gates);

}  // namespace reflexd
