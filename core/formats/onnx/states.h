#pragma once

#include <string>
#include <vector>

#include "core/formats/onnx/options.h"
#include "core/formats/onnx/term.h"

namespace reflexd::onnx_import {

struct NamedTerm {
  std::string name;
  Ref term = nullptr;
};

struct StatePair {
  size_t input = 0;
  size_t output = 0;
  const char* reason = "";  // Ends the sentence "They are paired ...".
};

// Finds the inputs that are outputs of the step before: those in the options,
// then by name, then by structure, and never by shape alone. One input always
// stays a port. The terms have been fused.
std::vector<StatePair> PairStates(const std::vector<NamedTerm>& inputs,
                                  const std::vector<NamedTerm>& outputs,
                                  const OnnxOptions& options);

// The inputs that recurrent cells among these terms start from.
Refs RecurrentInputs(const Refs& outputs);

// The two operands of each spelled-out LSTM cell that has an input among them,
// and does not show which is its h.
std::vector<std::pair<Ref, Ref>> InterchangeableInputs(const Refs& outputs);

}  // namespace reflexd::onnx_import
