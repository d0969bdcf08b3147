#pragma once

// The part of the reference that slides windows.

#include "core/ops/primitives.h"

namespace reflexd::ops::reference::windows {

void Run(const Convolution& op, const Invocation& call);
void Run(const ConvolutionInputGradient& op, const Invocation& call);
void Run(const ConvolutionWeightGradient& op, const Invocation& call);
void Run(const Pool& op, const Invocation& call);
void Run(const PoolGradient& op, const Invocation& call);

}  // namespace reflexd::ops::reference::windows
