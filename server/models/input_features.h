#pragma once

#include <cstdint>
#include <vector>

#include "core/layers/standardizers.h"
#include "core/plan/plan.h"

namespace reflexd {

// A normalizer's feature that is one element of an input, times `gain`, plus
// `offset`.
struct InputFeature {
  uint32_t node = 0;
  uint32_t feature = 0;
  uint32_t port = 0;
  uint32_t element = 0;
  double gain = 1;
  double offset = 0;
};

// It leaves out what comes from a state or from several elements, such as a
// last action or projected gravity. Slow, unless each layer reads a port
// directly.
absl::StatusOr<std::vector<InputFeature>> FindInputFeatures(
    const Plan& plan, absl::Span<const Standardizer> standardizers);

}  // namespace reflexd
