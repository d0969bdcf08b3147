#pragma once

// Pieces that several layers are defined with.

#include <cstdint>
#include <vector>

#include "core/graph/layer.h"

namespace reflexd {

// The length of the last axis of a layer's only input.
absl::StatusOr<int64_t> FeaturesOfOnlyInput(absl::Span<const Shape> inputs);

// Refuses a size option, such as `hidden`, that is below 1 or absurdly large.
absl::Status CheckSizeOption(const char* name, int64_t size);

// weights x + bias in double precision, for `weights` [out, x.size()]. An
// empty `bias` is zero.
std::vector<double> Affine(absl::Span<const float> weights,
                           absl::Span<const float> bias,
                           absl::Span<const float> x);

// The parameters of a recurrent cell, in the order of its Signature.
enum RecurrentParameter {
  kWeightsInput,   // [gates * hidden, in]
  kWeightsHidden,  // [gates * hidden, hidden]
  kBiasInput,      // [gates * hidden]
  kBiasHidden,     // [gates * hidden]
};

// The Signature of a cell whose inputs are x and then `carried` vectors.
absl::StatusOr<Signature> ResolveRecurrent(absl::Span<const Shape> inputs,
                                           int64_t hidden, int gates,
                                           int carried);

}  // namespace reflexd
