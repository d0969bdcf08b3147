#pragma once

// The seam's cuDNN half. Each struct stands for descriptors, and each method
// for the calls that its comment names, with their rules. Data is float unless
// it says otherwise. There are two implementations: cudnn*.cc, and the tests'
// emulator.

#include <array>
#include <compare>
#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"

namespace reflexd::cuda {

struct OpaqueStream;

// Of every address that cuDNN is given.
inline constexpr int64_t kDnnAlignment = 16;

// Device memory that a library call may overwrite.
struct Workspace {
  void* address = nullptr;
  int64_t bytes = 0;
};

// cudnnSetTensor4dDescriptorEx. Both are in the order N, C, H, W, whatever the
// order in memory.
struct TensorDescriptor {
  std::array<int, 4> dims = {};
  std::array<int, 4> strides = {};

  auto operator<=>(const TensorDescriptor&) const = default;
};

using Pair = std::array<int, 2>;  // Height, width.

// A cross-correlation.
struct ConvolutionProblem {
  enum class Pass { kForward, kBackwardData, kBackwardFilter };

  Pass pass = Pass::kForward;  // It writes y, x or the filter.
  TensorDescriptor x;
  // cudnnSetFilter4dDescriptor(CUDNN_TENSOR_NHWC): K, C in one group, R, S.
  std::array<int, 4> filter = {};
  TensorDescriptor y;
  Pair padding = {};
  Pair stride = {};
  Pair dilation = {};
  int groups = 1;
  bool tf32 = false;  // CUDNN_DEFAULT_MATH, and otherwise CUDNN_FMA_MATH.

  auto operator<=>(const ConvolutionProblem&) const = default;
};

struct ConvolutionAlgorithm {
  int id = 0;
  bool deterministic = false;
  bool transforms = false;  // FFT or Winograd, which round more coarsely.
};

struct ConvolutionData {
  float* x = nullptr;
  float* filter = nullptr;
  float* y = nullptr;
  bool accumulate = false;  // beta is 1 instead of 0.
};

// With CUDNN_PROPAGATE_NAN.
struct PoolProblem {
  enum class Mode { kMax, kAverageExcludingPadding, kAverageIncludingPadding };

  bool backward = false;  // For an average only. It writes x from y.
  Mode mode = Mode::kMax;
  TensorDescriptor x;
  TensorDescriptor y;
  Pair window = {};
  Pair padding = {};
  Pair stride = {};

  auto operator<=>(const PoolProblem&) const = default;
};

// CUDNN_BATCHNORM_SPATIAL. All but x, y, dx and dy are [C].
struct BatchNormCall {
  TensorDescriptor tensor;
  double epsilon = 0;
  const float* x = nullptr;
  const float* scale = nullptr;
  float* mean = nullptr;  // Forward writes these two, and backward reads them.
  float* inverse_deviation = nullptr;

  // Forward.
  const float* bias = nullptr;
  float* y = nullptr;
  double average_factor = 0;
  float* running_mean = nullptr;
  float* running_variance = nullptr;

  // Backward. The last two are added to.
  const float* dy = nullptr;
  float* dx = nullptr;
  float* dscale = nullptr;
  float* dbias = nullptr;
};

// Packed bf16: q and the result [batch, heads, queries, width], and k and v
// [batch, heads, keys, width].
struct AttentionProblem {
  int batch = 1;
  int heads = 1;
  int queries = 1;
  int keys = 1;
  int width = 1;

  auto operator<=>(const AttentionProblem&) const = default;
};

struct AttentionData {
  void* q = nullptr;
  void* k = nullptr;
  void* v = nullptr;
  void* result = nullptr;
  float scale = 1;
};

// One layer in one direction, with two biases. The sequences
// are packed time-major, and all of one length.
struct RnnProblem {
  bool lstm = false;  // Or a GRU.
  int steps = 1;
  int batch = 1;
  int input = 1;
  int hidden = 1;
  bool tf32 = false;  // CUDNN_DEFAULT_MATH, and otherwise CUDNN_FMA_MATH.

  auto operator<=>(const RnnProblem&) const = default;
};

// In bytes.
struct RnnSizes {
  int64_t weights = 0;
  int64_t workspace = 0;
  int64_t reserve = 0;
};

// Where one gate's parameters lie in a weight space.
struct RnnGate {
  float* matrix = nullptr;  // [hidden, input or hidden]
  float* bias = nullptr;
};

// A tensor of the sequence and its two states, or their gradients. A null state
// is zero, or is not wanted. A GRU has no c.
struct RnnSide {
  float* sequence = nullptr;
  float* h = nullptr;
  float* c = nullptr;
};

struct RnnData {
  RnnSide x;
  RnnSide y;
  Workspace weights;
  Workspace workspace;
  Workspace reserve;
};

// A cuDNN handle, bound to one stream at a time. Used by one thread at a time.
//
// CUDNN_STATUS_NOT_SUPPORTED is UNIMPLEMENTED. The first call for a problem may
// load code, and must not be captured. Destroying it waits for the device.
class Dnn {
 public:
  virtual ~Dnn() = default;

  // cudnnSetStream.
  virtual absl::Status SetStream(OpaqueStream* stream) = 0;

  // cudnnGetConvolution*Algorithm_v7: those that it reports usable, best first.
  virtual absl::StatusOr<std::vector<ConvolutionAlgorithm>> Algorithms(
      const ConvolutionProblem& problem) = 0;
  // cudnnGetConvolution*WorkspaceSize.
  virtual absl::StatusOr<int64_t> WorkspaceBytes(
      const ConvolutionProblem& problem, int algorithm) = 0;
  // cudnnConvolutionForward, BackwardData or BackwardFilter.
  virtual absl::Status Convolve(const ConvolutionProblem& problem,
                                int algorithm, const ConvolutionData& data,
                                Workspace workspace) = 0;

  // cudnnPoolingForward or cudnnPoolingBackward.
  virtual absl::Status Pool(const PoolProblem& problem, float* x, float* y) = 0;

  // cudnnBatchNormalizationForwardTraining and cudnnBatchNormalizationBackward.
  virtual absl::Status BatchNormForward(const BatchNormCall& call) = 0;
  virtual absl::Status BatchNormBackward(const BatchNormCall& call) = 0;

  // Keeps an execution plan for CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR,
  // and returns the bytes of its workspace.
  virtual absl::StatusOr<int64_t> PlanAttention(
      const AttentionProblem& problem) = 0;
  // cudnnBackendExecute, for a problem that has been planned.
  virtual absl::Status Attend(const AttentionProblem& problem,
                              const AttentionData& data,
                              Workspace workspace) = 0;

  // cudnnGetRNNWeightSpaceSize and cudnnGetRNNTempSpaceSizes.
  virtual absl::StatusOr<RnnSizes> SizesOf(const RnnProblem& problem) = 0;
  // cudnnGetRNNWeightParams for each linLayerID: the input's gates, and then
  // the state's, each as r, z, n or i, f, g, o.
  virtual absl::StatusOr<std::vector<RnnGate>> GatesOf(
      const RnnProblem& problem, Workspace weights) = 0;
  // cudnnRNNForward, in CUDNN_FWD_MODE_TRAINING.
  virtual absl::Status RnnForward(const RnnProblem& problem,
                                  const RnnData& data) = 0;
  // cudnnRNNBackwardData_v8 and cudnnRNNBackwardWeights_v8, which adds to
  // `dweights`. They use up the reserve of one forward call with this `data`.
  virtual absl::Status RnnBackward(const RnnProblem& problem,
                                   const RnnData& data, const RnnSide& dy,
                                   const RnnSide& dx, void* dweights) = 0;
};

}  // namespace reflexd::cuda
