#pragma once

// Which ports of a file are a cache that grows with each step.

#include <optional>
#include <vector>

#include "core/onnx/decide/ports.h"
#include "core/onnx/terms/program.h"

namespace reflexd::onnx_import {

struct CachePair {
  size_t input = 0;  // Among the file's inputs and outputs.
  size_t output = 0;
  int64_t axis = 0;         // The one that grows.
  const char* reason = "";  // As a StatePair has it.
};

struct CachePorts {
  std::vector<CachePair> pairs;
  // Hugging Face's attention_mask, which has an entry for each token so far.
  std::optional<size_t> mask;
  int64_t new_tokens = 0;  // What a step adds to that mask.

  // The file's inputs for caches of those `lengths`, after `step` steps.
  Refs MakeInputs(Program& program, const Model& model,
                  const std::vector<InputShape>& shapes, const Ints& lengths,
                  int64_t step) const;
};

// A pair is an input with a symbolic axis and an output that is longer on that
// axis. The options, their names or a Concat must also link the two. Those axes
// then no longer count as a guess or as the batch in `shapes`.
CachePorts FindCachePorts(const Model& model, const OnnxOptions& options,
                          std::vector<InputShape>& shapes, Budget budget);

}  // namespace reflexd::onnx_import
