#pragma once

#include <optional>

#include "core/onnx/import.h"
#include "core/onnx/read/model.h"

namespace reflexd::onnx_import {

// Reads the model as the program of one row, and makes layers of it.
//
// `start` is the second model of a K-Scale archive. It takes nothing and gives
// the first value of the input "carry", whose next is `model`'s second output.
OnnxImport Convert(const Model& model, const std::optional<Model>& start,
                   OnnxOptions options, Budget& budget);

}  // namespace reflexd::onnx_import
