#pragma once

#include <string>
#include <vector>

#include "core/formats/onnx/model.h"
#include "core/formats/onnx/program.h"

namespace reflexd::onnx_import {

// Why a node has no result.
struct Problem {
  bool unknown_operator = false;
  std::string text;  // That operator's quoted name, or else a sentence.
  auto operator<=>(const Problem&) const = default;
};

struct TracedOutput {
  Ref term = nullptr;    // Null if it has problems.
  Ref random = nullptr;  // A kRandom that it depends on.
  std::vector<Problem> problems;
};

// Turns the model's outputs into terms of `inputs`, with its functions inlined.
// It goes on after a node that fails, so that all causes can be told at once,
// and only those that an output needs.
std::vector<TracedOutput> Trace(const Model& model, const Refs& inputs,
                                Program& program);

}  // namespace reflexd::onnx_import
