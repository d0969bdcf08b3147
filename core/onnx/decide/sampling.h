#pragma once

#include <string>

#include "core/onnx/decide/states.h"
#include "core/onnx/terms/program.h"

namespace reflexd::onnx_import {

struct Sampling {
  Refs outputs;
  // Whether plain steps draw too. They do unless the file's noise does nothing
  // but perturb its actions.
  bool always = false;
  std::string notice;  // Empty if it draws nothing.
};

// Decides when the outputs' noise is drawn, and makes a kSample of each
// distribution that is one. The terms are as traced, before fusion.
Sampling DecideOnSampling(Program& program,
                          const std::vector<NamedTerm>& outputs,
                          const States& states);

}  // namespace reflexd::onnx_import
