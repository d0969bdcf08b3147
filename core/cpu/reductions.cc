// The operations that sum or compare along an axis.

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/cpu/operations.h"

namespace reflexd::cpu {
namespace {

// One [length, inner] to [inner].
void ReduceBlock(const Kernels& kernels, const ops::Reduce& op, const float* x,
                 float* y) {
  using enum ops::Reduce::Method;
  if (op.method == kSum || op.method == kMean) {
    std::fill_n(y, op.inner, 0.0F);
    kernels.add_lines(x, op.length, op.inner, y);
    if (op.method == kSum) return;
    const auto length = static_cast<float>(op.length);
    return kernels.map({Function::kDivide},
                       {y, 0, 1, op.inner, {{y}, {&length, 0, 0}}});
  }
  kernels.extreme_of_lines(op.method == kMax || op.method == kArgMax, x,
                           op.length, op.inner, y);
  if (op.method == kMax || op.method == kMin) return;
  for (int64_t j = 0; j < op.inner; ++j) {
    if (std::isnan(y[j])) continue;
    int64_t i = 0;
    while (i + 1 < op.length && x[i * op.inner + j] != y[j]) ++i;
    y[j] = static_cast<float>(i);
  }
}

// Calls run(op, offset) with `op` cut down to some of the call's lines.
template <typename Op, typename RunLines>
void SplitLines(const Op& op, const ops::Invocation& call,
                const Context& context, RunLines run) {
  context.Split(call.rows * op.lines, 2 * op.width * kWorkPerElement,
                [&](int64_t first, int64_t end) {
                  Op part = op;
                  part.lines = end - first;
                  run(part, first * op.width);
                });
}

}  // namespace

void Run(const ops::Reduce& op, const ops::Invocation& call,
         const Context& context) {
  const int64_t block = op.length * op.inner;
  context.Split(call.rows * op.outer, block * kWorkPerElement / 2,
                [&](int64_t first, int64_t end) {
                  for (int64_t i = first; i < end; ++i) {
                    ReduceBlock(context.kernels, op,
                                call.inputs[0].data + i * block,
                                call.outputs[0].data + i * op.inner);
                  }
                });
}

void Run(const ops::SumRows& op, const ops::Invocation& call,
         const Context& context) {
  context.kernels.add_lines(call.inputs[0].data, call.rows * op.lines, op.width,
                            call.outputs[0].data);
}

void Run(const ops::Softmax& op, const ops::Invocation& call,
         const Context& context) {
  SplitLines(op, call, context, [&](const ops::Softmax& part, int64_t at) {
    context.kernels.softmax(part, call.inputs[0].data + at,
                            call.outputs[0].data + at);
  });
}

void Run(const ops::LayerNorm& op, const ops::Invocation& call,
         const Context& context) {
  SplitLines(op, call, context, [&](const ops::LayerNorm& part, int64_t at) {
    context.kernels.layer_norm(part, call.inputs[0].data + at,
                               call.inputs[1].data, call.inputs[2].data,
                               call.outputs[0].data + at);
  });
}

void Run(const ops::LayerNormGradient& op, const ops::Invocation& call,
         const Context& context) {
  SplitLines(op.of, call, context, [&](const ops::LayerNorm& part, int64_t at) {
    context.kernels.layer_norm_gradient(
        part, call.inputs[0].data + at, call.inputs[1].data,
        call.inputs[2].data + at, call.outputs[0].data + at,
        call.outputs.size() > 1 ? call.outputs[1].data + at : nullptr);
  });
}

void Run(const ops::BatchNorm& op, const ops::Invocation& call,
         const Context& context) {
  float* mean = call.outputs[1].data;
  float* scale = call.outputs[2].data;
  const Centered x{call.inputs[0].data, mean, call.rows * op.lines, op.width};
  const auto count = static_cast<double>(x.lines);
  ReduceBlock(context.kernels,
              {ops::Reduce::Method::kMean, 1, x.lines, op.width}, x.x, mean);
  std::vector<float> squares(op.width);
  context.kernels.add_centered_products(x, nullptr, squares.data());

  std::vector<float> gain(op.width);
  const auto blend = [&](float& running, double seen) {
    running = static_cast<float>(running + op.momentum * (seen - running));
  };
  for (int64_t i = 0; i < op.width; ++i) {
    scale[i] =
        static_cast<float>(1 / std::sqrt(squares[i] / count + op.epsilon));
    gain[i] = scale[i] * call.inputs[1].data[i];
    blend(call.outputs[3].data[i], mean[i]);
    blend(call.outputs[4].data[i], squares[i] / (count - 1));
  }
  context.kernels.rescale(x, gain.data(), call.inputs[2].data, nullptr, nullptr,
                          call.outputs[0].data);
}

void Run(const ops::BatchNormGradient& op, const ops::Invocation& call,
         const Context& context) {
  const int64_t width = op.of.width;
  const Centered x{call.inputs[0].data, call.inputs[2].data,
                   call.rows * op.of.lines, width};
  const float* dy = call.inputs[4].data;
  // These two start as sums over dy, and become the factors that dx needs.
  std::vector<float> shift(width);
  std::vector<float> gain(width);
  context.kernels.add_lines(dy, x.lines, width, shift.data());
  context.kernels.add_centered_products(x, dy, gain.data());

  std::vector<float> dy_gain(width);
  for (int64_t i = 0; i < width; ++i) {
    const float scale = call.inputs[3].data[i];
    const float dgamma = gain[i] * scale;
    call.outputs[1].data[i] += dgamma;
    call.outputs[2].data[i] += shift[i];
    dy_gain[i] = scale * call.inputs[1].data[i];
    const float share = -dy_gain[i] / static_cast<float>(x.lines);
    shift[i] *= share;
    gain[i] = dgamma * scale * share;
  }
  context.kernels.rescale(x, gain.data(), shift.data(), dy, dy_gain.data(),
                          call.outputs[0].data);
}

}  // namespace reflexd::cpu
