#pragma once

#include <functional>

#include "core/onnx/cache/padding.h"
#include "core/onnx/trace/trace.h"

namespace reflexd::onnx_import {

// A node whose inputs or outputs change shape as the cache grows.
struct GrowingNode {
  const SurveyedNode& surveyed;
  const NodeLowering& lower;
  size_t input_count = 0;
  // Gives an input, or no term for an absent one. Some inputs are only shapes,
  // so none is made before it is needed.
  std::function<Padded(size_t index)> input;
  std::vector<StepLengths> outputs;
  int64_t steps = 0;
};

// The node's padded outputs, whose used places depend on none of the inputs'
// unused ones. Refuses an operator for which it cannot ensure that.
Refs LowerPadded(Program& program, Padding& padding, const GrowingNode& node);

}  // namespace reflexd::onnx_import
