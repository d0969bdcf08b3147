#pragma once

// The random numbers of a step. They are drawn on the host, from the step's key
// alone, so every device, replica and replay gets the same ones.

#include <cstdint>

#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace reflexd::ops {

enum class NoiseKind {
  kNormal,
  kUniform,  // Within (0, 1).
  kGumbel,   // Added to logits, it makes their largest a sample.
};

// These three define what recordings replay, so they never change.
uint64_t StepKey(uint64_t key, absl::string_view session, uint64_t step);
// A layer's noise depends on its name, and not on its place in the graph.
uint64_t NoiseStream(absl::string_view layer);
void DrawNoise(NoiseKind kind, uint64_t step_key, uint64_t stream,
               absl::Span<float> values);

}  // namespace reflexd::ops
