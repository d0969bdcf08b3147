#pragma once

#include <string>
#include <vector>

#include "core/onnx/options.h"
#include "core/onnx/terms/term.h"

namespace reflexd::onnx_import {

struct NamedTerm {
  std::string name;
  Ref term = nullptr;
  // How often the file lists it as a port. A state that the option hidden-state
  // carries has an unlisted output, with the name of its input.
  int64_t listed = 1;
};

Refs TermsOf(const std::vector<NamedTerm>& ports);
void SetTerms(std::vector<NamedTerm>& ports, const Refs& terms);

struct StatePair {
  size_t input = 0;
  size_t output = 0;
  const char* reason = "";  // Ends the sentence "They are paired ...".
  bool served = false;  // Whether the output is a result too, and so a port.
};

struct States {
  bool HasInput(size_t input) const;

  std::vector<StatePair> pairs;
  bool recurrent = false;  // Whether a recurrent cell has one of them.
  // About ports that may be state, and were left for the user to decide.
  std::vector<std::string> notices;
};

// Finds the inputs that are outputs of the step before: those in the options,
// then by name, then by structure, and never by shape alone. When in doubt it
// leaves a port, which a request cannot overlook, and one input always stays a
// port. The terms are as traced, before fusion.
States PairStates(const std::vector<NamedTerm>& inputs,
                  const std::vector<NamedTerm>& outputs,
                  const OnnxOptions& options);

}  // namespace reflexd::onnx_import
