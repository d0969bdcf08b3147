#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "core/base/aligned_buffer.h"
#include "core/cpu/context.h"

namespace reflexd::cpu {

// A 3 by 3 convolution that computes squares of 4 by 4 outputs with a quarter
// of the products, from packed weights of four times the size. Run is
// thread-safe.
class WinogradConvolution {
 public:
  // The answer does not depend on the processor or on the batch.
  static bool Suits(const ops::Convolution& op);
  // The floats of its packed weights.
  static int64_t PackedSize(const ops::Convolution& op);

  // It shares the packed copy of `twin`, which is null or has these weights.
  static absl::StatusOr<WinogradConvolution> OfConstant(
      const ops::Convolution& op, const Kernels& kernels, const float* weights,
      const WinogradConvolution* twin);

  // The floats of scratch that Run needs for each row.
  int64_t scratch_per_row() const;
  int64_t bytes() const { return packed_->bytes(); }

  // It reads the packed weights, not the call's.
  void Run(const ops::Invocation& call, const Context& context,
           float* scratch) const;

 private:
  // Where a square's first output lies. Squares are numbered through all rows.
  struct Corner {
    int64_t row;
    int64_t i;
    int64_t j;
  };

  explicit WinogradConvolution(const ops::Convolution& op);

  Corner CornerOf(int64_t square) const;
  void SquareToPoints(const Kernels& kernels, const ops::Argument& x,
                      int64_t square, float* points) const;
  // One panel of filters, for `count` squares from `first` on.
  void RunPanel(const Kernels& kernels, const ops::Invocation& call,
                const float* points, int64_t first, int64_t count,
                int64_t filter) const;
  // Each thread takes whole blocks, whose points then stay in its own cache.
  void RunBlockByBlock(const ops::Invocation& call, const Context& context,
                       float* scratch) const;
  // For too few blocks: the threads share the points, and then the panels.
  void RunBandByBand(const ops::Invocation& call, const Context& context,
                     float* scratch) const;

  ops::Convolution op_;
  int64_t down_;  // An image's squares.
  int64_t across_;
  // A block of squares goes through a panel together. Its points are
  // [points, squares, channels], with gaps that keep cache sets apart.
  int64_t block_;
  int64_t square_stride_;
  int64_t point_stride_;
  int64_t band_;  // The blocks whose points are in the scratch at once.
  std::vector<float> zeros_;
  std::shared_ptr<const AlignedBuffer>
      packed_;  // [panels, points, channels, width]
};

}  // namespace reflexd::cpu
