#pragma once

// The primitives on the CPU: each cuts its call into kernel calls. Those that
// serving uses allocate nothing.

#include "core/cpu/context.h"

namespace reflexd::cpu {

// strided.cc
void Run(const ops::Map& op, const ops::Invocation& call,
         const Context& context);
void Run(const ops::Rearrange& op, const ops::Invocation& call,
         const Context& context);

// products.cc
void Run(const ops::Dense& op, const ops::Invocation& call,
         const Context& context);
void Run(const ops::DenseWeightGradient& op, const ops::Invocation& call,
         const Context& context);
void Run(const ops::MatMul& op, const ops::Invocation& call,
         const Context& context);

// reductions.cc
void Run(const ops::Reduce& op, const ops::Invocation& call,
         const Context& context);
void Run(const ops::SumRows& op, const ops::Invocation& call,
         const Context& context);
void Run(const ops::Softmax& op, const ops::Invocation& call,
         const Context& context);
void Run(const ops::LayerNorm& op, const ops::Invocation& call,
         const Context& context);
void Run(const ops::LayerNormGradient& op, const ops::Invocation& call,
         const Context& context);
void Run(const ops::BatchNorm& op, const ops::Invocation& call,
         const Context& context);
void Run(const ops::BatchNormGradient& op, const ops::Invocation& call,
         const Context& context);

// selections.cc
void Run(const ops::Pool& op, const ops::Invocation& call,
         const Context& context);
void Run(const ops::PoolGradient& op, const ops::Invocation& call,
         const Context& context);
void Run(const ops::Lookup& op, const ops::Invocation& call,
         const Context& context);
void Run(const ops::Collect& op, const ops::Invocation& call,
         const Context& context);
void Run(const ops::LookupGradient& op, const ops::Invocation& call,
         const Context& context);

// convolution_gradients.cc
void Run(const ops::ConvolutionInputGradient& op, const ops::Invocation& call,
         const Context& context);
void Run(const ops::ConvolutionWeightGradient& op, const ops::Invocation& call,
         const Context& context);

}  // namespace reflexd::cpu
