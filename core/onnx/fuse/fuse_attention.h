#pragma once

#include "core/onnx/terms/program.h"

namespace reflexd::onnx_import {

// The softmax of `scores` over their last axis, in a form that fusion knows. A
// query whose keys are all masked gets zeros, as in PyTorch.
Ref AttentionWeights(Program& p, Ref scores);

}  // namespace reflexd::onnx_import
