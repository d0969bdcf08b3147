#pragma once

#include <cstdint>
#include <vector>

#include "core/cpu/context.h"

namespace reflexd::cpu {

// A convolution of large weights over a short sequence, as a sampler's U-Net
// has. It reads the call's own weights, so they are held only once, and it is
// the input that it packs. Run is thread-safe.
class UnpackedConvolution {
 public:
  // The answer does not depend on the processor or on the batch.
  static bool Suits(const ops::Convolution& op);

  explicit UnpackedConvolution(const ops::Convolution& op);

  // The floats of scratch that Run needs for each row.
  int64_t scratch_per_row() const;

  void Run(const ops::Invocation& call, const Context& context,
           float* scratch) const;

 private:
  // Zeros for a cell of the padding.
  const float* Cell(const float* x, int64_t place) const;
  // Writes a line, which is numbered through all rows, as UnpackedProduct::x
  // wants it among `lines` others.
  void PackLine(const Kernels& kernels, const ops::Argument& x, int64_t line,
                int64_t lines, float* to) const;

  ops::Convolution op_;
  bool winograd_;
  int64_t outputs_;  // Of a line.
  int64_t depth_;
  int64_t line_size_;  // Packed.
  std::vector<float> zeros_;
};

}  // namespace reflexd::cpu
