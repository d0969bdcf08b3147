#pragma once

#include <map>
#include <string>

#include "core/onnx/emit/layer_builder.h"

namespace reflexd::onnx_import {

// Adds the layers that compute `outputs`. The terms of `input_names` are in the
// layer builder already. Each layer works in the layout that its input has,
// where it can, so an image stays channels-last from its first convolution on.
void Emit(Program& program, LayerBuilder& layer_builder, const Refs& outputs,
          const std::map<Ref, std::string>& input_names, bool always_draws);

}  // namespace reflexd::onnx_import
