#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/onnx/read/model.h"
#include "core/onnx/terms/program.h"
#include "core/onnx/trace/node_reader.h"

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

// Gives a node's outputs for those inputs.
struct NodeLowering {
  int64_t opset = 0;
  const Attributes& attributes;  // With those of a function's caller filled in.
  std::function<Refs(const Refs& inputs)> lower;

  Refs operator()(const Refs& inputs) const { return lower(inputs); }
};
// Stands between the trace and each operator's lowering.
using Interceptor = std::function<Refs(const OnnxNode& node, const Refs& inputs,
                                       const NodeLowering& lower)>;

// Turns the model's outputs into terms of `inputs`, with its functions inlined.
// It goes on after a node that fails, so that all causes can be told at once,
// and only those that an output needs.
std::vector<TracedOutput> Trace(const Model& model, const Refs& inputs,
                                Program& program,
                                const Interceptor& intercept = nullptr);

}  // namespace reflexd::onnx_import
