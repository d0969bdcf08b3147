#pragma once

#include "core/onnx/terms/term.h"

namespace reflexd::onnx_import {

// The value of a checked recipe whose inputs are all constant: whole numbers
// exactly, in int64, and the rest in float. Null for what is left to the
// layers, such as a convolution.
std::shared_ptr<const Values> Fold(const Recipe& recipe, Budget& budget);

}  // namespace reflexd::onnx_import
