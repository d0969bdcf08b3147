#pragma once

#include <cstdint>

#include "core/cpu/context.h"

namespace reflexd::cpu {

// A matrix where it lies. Element (i, j) is at i * stride + j, or if it is
// transposed at j * stride + i.
struct MatrixView {
  const float* data;
  int64_t stride;
  bool transposed = false;

  MatrixView From(int64_t i, int64_t j) const {
    return {data + (transposed ? j * stride + i : i * stride + j), stride,
            transposed};
  }
};

// y [m, n] = f(a [m, k] b [k, n] + bias), of matrices that are not packed.
struct MatrixProduct {
  int64_t m;
  int64_t k;
  int64_t n;
  MatrixView a;
  MatrixView b;
  float* y;
  int64_t y_stride;
  bool accumulate = false;  // Whether it adds to what y holds.
  const float* bias = nullptr;
  Nonlinearity f;
};

// The number of threads does not change the result. Each needs 320 KiB of
// stack.
void Multiply(const MatrixProduct& product, const Context& context);

// Writes b [depth, width] as PanelProduct::panel wants it.
void PackPanel(const Kernels& kernels, MatrixView b, int64_t depth,
               int64_t width, float* panel);

}  // namespace reflexd::cpu
