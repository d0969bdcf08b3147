#include "core/cpu/convolution.h"

#include <algorithm>

#include "core/cpu/products.h"
#include "core/plan/plan.h"

namespace reflexd::cpu {
namespace {

// The windows of this many pixels stay in the cache while all panels pass.
constexpr int64_t kBlockPixels = 216;

bool ReadsPadding(const ops::Window& w) {
  return w.before > 0 || w.reach() > w.in;
}

}  // namespace

absl::StatusOr<PackedConvolution> PackedConvolution::WithoutWeights(
    const ops::Convolution& op, const Kernels& kernels) {
  PackedConvolution packed;
  packed.op_ = op;
  packed.depthwise_ =
      op.groups > 1 && op.groups == op.channels && op.groups == op.filters;
  packed.padded_ = ReadsPadding(op.height) || ReadsPadding(op.width);
  packed.height_ = packed.padded_ ? op.height.reach() : op.height.in;
  packed.width_ = packed.padded_ ? op.width.reach() : op.width.in;
  RETURN_IF_ERROR(
      Within("a convolution's input with its padding",
             CheckedElementCount({packed.height_, packed.width_, op.channels},
                                 kMaxArenaSize)
                 .status()));

  const bool adjacent = op.groups == 1 && op.width.dilation == 1;
  packed.segment_length_ =
      op.channels / op.groups * (adjacent ? op.width.kernel : 1);
  for (int64_t u = 0; u < op.height.kernel; ++u) {
    for (int64_t v = 0; v < (adjacent ? 1 : op.width.kernel); ++v) {
      packed.segments_.push_back(
          (u * op.height.dilation * packed.width_ + v * op.width.dilation) *
          op.channels);
    }
  }
  packed.group_size_ =
      op.depth() *
      (packed.depthwise_ ? 1 : RoundUp(op.filters / op.groups, kernels.lanes));
  return packed;
}

absl::Status PackedConvolution::Allocate() {
  ASSIGN_OR_RETURN(AlignedBuffer memory,
                   AlignedBuffer::Allocate(op_.groups * group_size_));
  packed_ = std::make_shared<AlignedBuffer>(std::move(memory));
  return absl::OkStatus();
}

absl::StatusOr<PackedConvolution> PackedConvolution::Create(
    const ops::Convolution& op, const Kernels& kernels) {
  ASSIGN_OR_RETURN(PackedConvolution packed, WithoutWeights(op, kernels));
  RETURN_IF_ERROR(packed.Allocate());
  return packed;
}

absl::StatusOr<PackedConvolution> PackedConvolution::OfConstant(
    const ops::Convolution& op, const Kernels& kernels, const float* weights,
    const PackedConvolution* twin) {
  ASSIGN_OR_RETURN(PackedConvolution packed, WithoutWeights(op, kernels));
  if (twin != nullptr) {
    packed.packed_ = twin->packed_;
  } else {
    RETURN_IF_ERROR(packed.Allocate());
    packed.SetWeights(kernels, weights);
  }
  return packed;
}

void PackedConvolution::SetWeights(const Kernels& kernels,
                                   const float* weights) {
  const int64_t depth = op_.depth();
  if (depthwise_) {
    return kernels.transpose(weights, depth, op_.filters, depth,
                             packed_->data(), op_.filters);
  }
  const int64_t filters = op_.filters / op_.groups;
  for (int64_t group = 0; group < op_.groups; ++group) {
    for (int64_t j = 0; j < filters; j += kernels.panel_width) {
      PackPanel(kernels, {weights + (group * filters + j) * depth, depth, true},
                depth, std::min<int64_t>(kernels.panel_width, filters - j),
                packed_->data() + group * group_size_ + j * depth);
    }
  }
}

void PackedConvolution::PadLine(const ops::Argument& x, int64_t line,
                                float* images) const {
  const int64_t channels = op_.channels;
  float* to = images + line * width_ * channels;
  float* const end = to + width_ * channels;
  const int64_t source = line % height_ - op_.height.before;
  const int64_t cells = std::min(op_.width.in, width_ - op_.width.before);
  if (source >= 0 && source < op_.height.in && cells > 0) {
    to = std::fill_n(to, op_.width.before * channels, 0.0F);
    to = std::copy_n(x.row(line / height_) + source * op_.width.in * channels,
                     cells * channels, to);
  }
  std::fill(to, end, 0.0F);
}

void PackedConvolution::FindWindows(const float* images, int64_t first,
                                    int64_t count,
                                    const float** windows) const {
  int64_t j = first % op_.width.out;
  int64_t i = first / op_.width.out % op_.height.out;
  images += first / op_.width.out / op_.height.out * image_size();
  for (int64_t pixel = 0; pixel < count; ++pixel) {
    windows[pixel] =
        images +
        (i * op_.height.stride * width_ + j * op_.width.stride) * op_.channels;
    if (++j < op_.width.out) continue;
    j = 0;
    if (++i < op_.height.out) continue;
    i = 0;
    images += image_size();
  }
}

void PackedConvolution::RunPanels(const Kernels& kernels,
                                  const Operands& operands, int64_t first,
                                  int64_t count, int64_t first_panel,
                                  int64_t end_panel) const {
  const int64_t filters = op_.filters / op_.groups;
  const int64_t step = kernels.panel_width;
  const int64_t panels = PiecesOf(filters, step);
  const float* windows[kBlockPixels];
  for (int64_t panel = first_panel; panel < end_panel; ++panel) {
    const int64_t group = panel / panels;
    const int64_t j = panel % panels * step;
    if (panel == first_panel || j == 0) {
      FindWindows(operands.images + group * (op_.channels / op_.groups), first,
                  count, windows);
    }
    const int64_t filter = group * filters + j;
    const int64_t at = first * op_.filters + filter;
    kernels.multiply_panel(
        {.lines = windows,
         .line_count = count,
         .segments = segments_,
         .segment_length = segment_length_,
         .panel = packed_->data() + group * group_size_ + j * op_.depth(),
         .width = std::min(step, filters - j),
         .y = operands.y + at,
         .y_stride = op_.filters,
         .bias = op_.bias ? operands.bias + filter : nullptr,
         .addend = op_.residual ? operands.residual + at : nullptr,
         .f = op_.f,
         .prefetch_next = j + 2 * step <= filters});
  }
}

void PackedConvolution::RunDepthwise(const Kernels& kernels,
                                     const Operands& operands, int64_t first,
                                     int64_t count) const {
  const float* windows[kBlockPixels];
  FindWindows(operands.images, first, count, windows);
  for (int64_t pixel = 0; pixel < count; ++pixel) {
    const int64_t at = (first + pixel) * op_.filters;
    kernels.depthwise({windows[pixel], segments_, packed_->data(), op_.channels,
                       operands.bias,
                       op_.residual ? operands.residual + at : nullptr,
                       operands.y + at});
  }
  if (op_.f.function == Function::kIdentity) return;
  float* y = operands.y + first * op_.filters;
  kernels.map(op_.f, {y, 0, 1, count * op_.filters, {{y}}});
}

void PackedConvolution::Run(const ops::Invocation& call, const Context& context,
                            float* scratch) const {
  if (padded_) {
    context.Split(call.rows * height_, width_ * op_.channels * kWorkPerElement,
                  [&](int64_t first, int64_t end) {
                    for (; first < end; ++first)
                      PadLine(call.inputs[0], first, scratch);
                  });
  }
  const Operands operands{padded_ ? scratch : call.inputs[0].data,
                          op_.bias ? call.inputs[2].data : nullptr,
                          op_.residual ? call.inputs.back().data : nullptr,
                          call.outputs[0].data};
  const int64_t pixels = call.rows * op_.height.out * op_.width.out;
  const int64_t block =
      RoundUp(PiecesOf(pixels, PiecesOf(pixels, kBlockPixels)), 6);
  const int64_t panels =
      depthwise_ ? 1
                 : op_.groups * PiecesOf(op_.filters / op_.groups,
                                         context.kernels.panel_width);
  const int64_t work = block * op_.depth() * op_.filters / panels;
  // An item is one panel for one block of pixels.
  context.Split(PiecesOf(pixels, block) * panels, work,
                [&](int64_t item, int64_t end) {
                  while (item < end) {
                    const int64_t first = item / panels * block;
                    const int64_t count = std::min(block, pixels - first);
                    const int64_t panel = item % panels;
                    const int64_t taken = std::min(panels - panel, end - item);
                    if (depthwise_) {
                      RunDepthwise(context.kernels, operands, first, count);
                    } else {
                      RunPanels(context.kernels, operands, first, count, panel,
                                panel + taken);
                    }
                    item += taken;
                  }
                });
}

}  // namespace reflexd::cpu
