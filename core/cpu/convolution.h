#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "core/base/aligned_buffer.h"
#include "core/cpu/context.h"

namespace reflexd::cpu {

// A direct convolution: the panel kernel reads each window where it lies, in a
// copy of the image with its padding. Run is thread-safe.
class PackedConvolution {
 public:
  static absl::StatusOr<PackedConvolution> Create(const ops::Convolution& op,
                                                  const Kernels& kernels);

  // For weights that never change. It shares the packed copy of `twin`, which
  // is null or has these weights and as many groups.
  static absl::StatusOr<PackedConvolution> OfConstant(
      const ops::Convolution& op, const Kernels& kernels, const float* weights,
      const PackedConvolution* twin);

  // For one that Create made.
  void SetWeights(const Kernels& kernels, const float* weights);

  // The floats of scratch that Run needs for each row.
  int64_t scratch_per_row() const { return padded_ ? image_size() : 0; }
  // Of the packed copy.
  int64_t bytes() const { return packed_->bytes(); }

  // It reads the weights that were set, not the call's.
  void Run(const ops::Invocation& call, const Context& context,
           float* scratch) const;

 private:
  // The operands, with the images padded.
  struct Operands {
    const float* images;
    const float* bias;
    const float* residual;
    float* y;
  };

  PackedConvolution() = default;
  static absl::StatusOr<PackedConvolution> WithoutWeights(
      const ops::Convolution& op, const Kernels& kernels);
  absl::Status Allocate();

  int64_t image_size() const { return height_ * width_ * op_.channels; }
  void PadLine(const ops::Argument& x, int64_t line, float* images) const;
  // Finds the windows of `count` pixels, which are numbered through all rows.
  void FindWindows(const float* images, int64_t first, int64_t count,
                   const float** windows) const;
  void RunPanels(const Kernels& kernels, const Operands& operands,
                 int64_t first, int64_t count, int64_t first_panel,
                 int64_t end_panel) const;
  void RunDepthwise(const Kernels& kernels, const Operands& operands,
                    int64_t first, int64_t count) const;

  ops::Convolution op_;
  bool depthwise_ = false;
  bool padded_ = false;
  int64_t height_ = 0;  // Of an image with its padding.
  int64_t width_ = 0;
  std::vector<int64_t> segments_;
  int64_t segment_length_ = 0;
  int64_t group_size_ = 0;  // The floats in one group's panels.
  std::shared_ptr<AlignedBuffer> packed_;
};

}  // namespace reflexd::cpu
