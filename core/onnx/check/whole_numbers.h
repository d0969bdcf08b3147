#pragma once

#include "core/onnx/terms/program.h"

namespace reflexd::onnx_import {

// Layers compute in floats, which hold whole numbers only up to 2^24 and never
// wrap. This returns outputs for which every integer on the way is what ONNX
// says it is, or else the row fails. It follows the interval of each term, and
// adds a check or a wrap only where one can matter. It refuses a constant that
// a layer would round.
Refs KeepWholeNumbersExact(Program& program, const Refs& outputs);

}  // namespace reflexd::onnx_import
