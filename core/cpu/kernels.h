#pragma once

#include <cstdint>
#include <vector>

#include "core/layers/activation_function.h"

namespace reflexd::cpu {

// Weights as the kernels read them. Outputs are cut into strips one SIMD
// vector wide; a strip is its bias vector and then a vector for each input.
struct Strips {
  const float* data = nullptr;
  int64_t count = 0;
  int64_t depth = 0;   // Inputs.
  int64_t stride = 0;  // Floats from one strip to the next.
};

// A recurrent cell's two matrices. Each vector of hidden units has its gates'
// strips side by side.
struct Cell {
  Strips input;
  Strips recurrent;
  int64_t hidden = 0;
};

// The floats of scratch that a cell kernel needs for each row.
inline constexpr int64_t kCellScratch = 2 * 12 * 16;

// The kernels for one instruction set. Buffers are dense, [rows, width], with
// no alignment or padding, and results do not overlap arguments.
//
// The order of each sum depends on its matrix alone, whatever tile computes it,
// and lanes never mix. So a row's bits do not depend on the rest of its batch.
struct Kernels {
  const char* name;
  int lanes;  // Floats in a vector.

  void (*dense)(const Strips& weights, Nonlinearity f, const float* x,
                int64_t rows, int64_t width, float* y);
  void (*activate)(Nonlinearity f, const float* x, int64_t rows, int64_t width,
                   float* y);
  void (*standardize)(const float* mean, const float* scale, const float* x,
                      int64_t rows, int64_t width, float* y);
  void (*bound)(const float* lower, const float* upper, const float* x,
                int64_t rows, int64_t width, float* y);
  // x is [rows, 2 * width].
  void (*squash)(const float* x, int64_t rows, int64_t width, float* y);
  void (*gru)(const Cell& cell, bool fast_tanh, const float* x, const float* h,
              int64_t rows, float* scratch, float* next_h);
  void (*lstm)(const Cell& cell, const float* x, const float* h, const float* c,
               int64_t rows, float* scratch, float* next_h, float* next_c);

  // Copy `width` floats at `offset` of each row. Those that copy results out
  // clear `finite` for a row that holds a NaN or an infinity.
  void (*gather)(float* const* from, int64_t offset, int64_t rows,
                 int64_t width, float* y);
  void (*scatter)(const float* x, int64_t rows, int64_t width, float* const* to,
                  int64_t offset, uint8_t* finite);
  void (*emit)(const float* x, int64_t rows, int64_t width, float* y,
               uint8_t* finite);
};

// Those that this processor can run, fastest first.
const std::vector<const Kernels*>& SupportedKernels();

}  // namespace reflexd::cpu
