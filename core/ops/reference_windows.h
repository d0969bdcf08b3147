#pragma once

// The part of the reference that slides windows.

#include "core/ops/primitives.h"

namespace reflexd::ops::reference::windows {

void Run(const Convolution& op, const Call& call);
void Run(const ConvolutionInputGradient& op, const Call& call);
void Run(const ConvolutionWeightGradient& op, const Call& call);
void Run(const Pool& op, const Call& call);
void Run(const PoolGradient& op, const Call& call);

}  // namespace reflexd::ops::reference::windows
