#pragma once

#include "core/onnx/terms/program.h"

namespace reflexd::onnx_import {

struct OneRow {
  Refs inputs;
  Refs outputs;
  // If set, the first term at which rows meet or can no longer be told apart,
  // and the above are empty.
  Ref obstacle = nullptr;
};

// Follows the batch through terms whose `inputs` have `rows` rows, 2 or more,
// on `batch_axes`. If each row stays by itself and all are treated alike,
// returns the same computation for a batch of one.
OneRow KeepOneRow(Program& program, const Refs& inputs, const Ints& batch_axes,
                  int64_t rows, const Refs& outputs);

}  // namespace reflexd::onnx_import
