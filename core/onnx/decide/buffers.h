#pragma once

// Recognizes state that is stored and not computed: histories and caches.

#include "core/onnx/terms/term.h"

namespace reflexd::onnx_import {

// Whether `output` is `input` with a frame added at one end and dropped at the
// other, whichever operators do that.
bool IsShiftedHistory(Ref input, Ref output);

// Whether `output` is `input` with new values at a place that the model
// computes, as in a ring buffer.
bool IsWrittenCache(Ref input, Ref output);

}  // namespace reflexd::onnx_import
