// Loading cuDNN, and its convolution, pooling and batch norm.

#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "core/base/mutex.h"
#include "core/cuda/cudnn_handle.h"
#include "core/cuda/open_cudnn.h"

namespace reflexd::cuda {
namespace {

using Pass = ConvolutionProblem::Pass;

constexpr float kZero = 0;
constexpr float kOne = 1;

absl::StatusOr<CudnnApi> OpenApi() {
  const std::string suffix = absl::StrCat(".so.", CUDNN_MAJOR);
  ASSIGN_OR_RETURN(const SharedLibrary library,
                   SharedLibrary::Open("libcudnn" + suffix));
  // The library itself would end the process on finding one of these missing.
  for (const char* part : {"graph", "ops", "cnn", "adv"}) {
    RETURN_IF_ERROR(
        library.OpenBeside(absl::StrCat("libcudnn_", part, suffix)));
  }
  CudnnApi api{library};
  if (api.library.missing() == nullptr) return api;
  return absl::NotFoundError(
      absl::StrCat("the installed one lacks ", api.library.missing()));
}

class Tensors : public CudnnDescriptors {
 public:
  using CudnnDescriptors::CudnnDescriptors;

  absl::Status Describe(const TensorDescriptor& from,
                        cudnnTensorDescriptor_t& to) {
    ASSIGN_OR_RETURN(to, CUDNN_NEW(Tensor));
    const auto& [d, s] = from;
    return CUDNN_CALL(SetTensor4dDescriptorEx, to, CUDNN_DATA_FLOAT, d[0], d[1],
                      d[2], d[3], s[0], s[1], s[2], s[3]);
  }

  absl::Status Describe(const ConvolutionProblem& p) {
    RETURN_IF_ERROR(Describe(p.x, x));
    RETURN_IF_ERROR(Describe(p.y, y));
    ASSIGN_OR_RETURN(filter, CUDNN_NEW(Filter));
    RETURN_IF_ERROR(CUDNN_CALL(SetFilter4dDescriptor, filter, CUDNN_DATA_FLOAT,
                               CUDNN_TENSOR_NHWC, p.filter[0], p.filter[1],
                               p.filter[2], p.filter[3]));
    ASSIGN_OR_RETURN(convolution, CUDNN_NEW(Convolution));
    RETURN_IF_ERROR(CUDNN_CALL(SetConvolution2dDescriptor, convolution,
                               p.padding[0], p.padding[1], p.stride[0],
                               p.stride[1], p.dilation[0], p.dilation[1],
                               CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT));
    RETURN_IF_ERROR(
        CUDNN_CALL(SetConvolutionGroupCount, convolution, p.groups));
    return CUDNN_CALL(SetConvolutionMathType, convolution,
                      p.tf32 ? CUDNN_DEFAULT_MATH : CUDNN_FMA_MATH);
  }

  absl::Status Describe(const PoolProblem& p) {
    using enum PoolProblem::Mode;
    RETURN_IF_ERROR(Describe(p.x, x));
    RETURN_IF_ERROR(Describe(p.y, y));
    ASSIGN_OR_RETURN(pooling, CUDNN_NEW(Pooling));
    return CUDNN_CALL(SetPooling2dDescriptor, pooling,
                      p.mode == kMax ? CUDNN_POOLING_MAX_DETERMINISTIC
                      : p.mode == kAverageIncludingPadding
                          ? CUDNN_POOLING_AVERAGE_COUNT_INCLUDE_PADDING
                          : CUDNN_POOLING_AVERAGE_COUNT_EXCLUDE_PADDING,
                      CUDNN_PROPAGATE_NAN, p.window[0], p.window[1],
                      p.padding[0], p.padding[1], p.stride[0], p.stride[1]);
  }

  absl::Status Describe(const BatchNormCall& call) {
    RETURN_IF_ERROR(Describe(call.tensor, x));
    ASSIGN_OR_RETURN(channels, CUDNN_NEW(Tensor));
    return CUDNN_CALL(DeriveBNTensorDescriptor, channels, x,
                      CUDNN_BATCHNORM_SPATIAL);
  }

  cudnnTensorDescriptor_t x = nullptr;
  cudnnTensorDescriptor_t y = nullptr;
  cudnnTensorDescriptor_t channels = nullptr;
  cudnnFilterDescriptor_t filter = nullptr;
  cudnnConvolutionDescriptor_t convolution = nullptr;
  cudnnPoolingDescriptor_t pooling = nullptr;
};

// `ask` fills in a ranking. `direct` are the algorithms without a transform.
template <typename Result, typename Ask>
absl::StatusOr<std::vector<ConvolutionAlgorithm>> Ranked(
    std::initializer_list<int> direct, Ask ask) {
  constexpr int kRoom = 16;  // Each algorithm may come with two kinds of math.
  Result results[kRoom] = {};
  int count = 0;
  RETURN_IF_ERROR(ask(kRoom, &count, results));
  std::vector<ConvolutionAlgorithm> usable;
  for (int i = 0; i < count; ++i) {
    const int id = results[i].algo;
    if (results[i].status != CUDNN_STATUS_SUCCESS) continue;
    usable.push_back({id, results[i].determinism == CUDNN_DETERMINISTIC,
                      std::ranges::count(direct, id) == 0});
  }
  return usable;
}

}  // namespace

absl::StatusOr<const CudnnApi*> CudnnApi::Load() {
  static Mutex mutex;
  static std::optional<CudnnApi> loaded;  // Guarded by the mutex until set.
  const MutexLock lock(mutex);
  if (loaded) return &*loaded;
  const absl::StatusOr<CudnnApi> api = OpenApi();
  if (api.ok()) return &loaded.emplace(*api);
  return absl::FailedPreconditionError(absl::StrFormat(
      "this model needs cuDNN (%s); install cuDNN %d for CUDA %d from NVIDIA "
      "or from pip, or put its folder in LD_LIBRARY_PATH",
      api.status().message(), CUDNN_MAJOR, CUDART_VERSION / 1000));
}

absl::Status CudnnApi::Check(const char* name, cudnnStatus_t status) const {
  if (status == CUDNN_STATUS_SUCCESS) return absl::OkStatus();
  absl::StatusCode code = absl::StatusCode::kInternal;
  if (CUDNN_STATUS_CATEGORY(status) == CUDNN_STATUS_NOT_SUPPORTED) {
    code = absl::StatusCode::kUnimplemented;
  } else if (status == CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED) {
    code = absl::StatusCode::kResourceExhausted;
  }
  return {code, absl::StrCat(name, ": ", GetErrorString(status))};
}

absl::StatusOr<std::unique_ptr<Dnn>> OpenCudnn(cudaStream_t stream) {
  ASSIGN_OR_RETURN(const CudnnApi* api, CudnnApi::Load());
  cudnnHandle_t handle = nullptr;
  RETURN_IF_ERROR(api->Check("cudnnCreate", api->Create(&handle)));
  auto dnn = std::make_unique<CudnnHandle>(*api, handle);
  RETURN_IF_ERROR(api->Check("cudnnSetStream", api->SetStream(handle, stream)));
  return dnn;
}

CudnnHandle::~CudnnHandle() {
  attention_plans_.clear();
  api_.Destroy(handle_);
}

absl::Status CudnnHandle::SetStream(OpaqueStream* stream) {
  return CUDNN_CALL(SetStream, handle_, reinterpret_cast<cudaStream_t>(stream));
}

absl::StatusOr<std::vector<ConvolutionAlgorithm>> CudnnHandle::Algorithms(
    const ConvolutionProblem& problem) {
  Tensors t(api_);
  RETURN_IF_ERROR(t.Describe(problem));
  if (problem.pass == Pass::kForward) {
    return Ranked<cudnnConvolutionFwdAlgoPerf_t>(
        {CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM,
         CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM,
         CUDNN_CONVOLUTION_FWD_ALGO_GEMM},
        [&](auto... results) {
          return CUDNN_CALL(GetConvolutionForwardAlgorithm_v7, handle_, t.x,
                            t.filter, t.convolution, t.y, results...);
        });
  }
  if (problem.pass == Pass::kBackwardData) {
    return Ranked<cudnnConvolutionBwdDataAlgoPerf_t>(
        {CUDNN_CONVOLUTION_BWD_DATA_ALGO_0, CUDNN_CONVOLUTION_BWD_DATA_ALGO_1},
        [&](auto... results) {
          return CUDNN_CALL(GetConvolutionBackwardDataAlgorithm_v7, handle_,
                            t.filter, t.y, t.convolution, t.x, results...);
        });
  }
  return Ranked<cudnnConvolutionBwdFilterAlgoPerf_t>(
      {CUDNN_CONVOLUTION_BWD_FILTER_ALGO_0, CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1,
       CUDNN_CONVOLUTION_BWD_FILTER_ALGO_3},
      [&](auto... results) {
        return CUDNN_CALL(GetConvolutionBackwardFilterAlgorithm_v7, handle_,
                          t.x, t.y, t.convolution, t.filter, results...);
      });
}

absl::StatusOr<int64_t> CudnnHandle::WorkspaceBytes(
    const ConvolutionProblem& problem, int algorithm) {
  Tensors t(api_);
  RETURN_IF_ERROR(t.Describe(problem));
  size_t bytes = 0;
  if (problem.pass == Pass::kForward) {
    RETURN_IF_ERROR(CUDNN_CALL(GetConvolutionForwardWorkspaceSize, handle_, t.x,
                               t.filter, t.convolution, t.y,
                               cudnnConvolutionFwdAlgo_t(algorithm), &bytes));
  } else if (problem.pass == Pass::kBackwardData) {
    RETURN_IF_ERROR(CUDNN_CALL(
        GetConvolutionBackwardDataWorkspaceSize, handle_, t.filter, t.y,
        t.convolution, t.x, cudnnConvolutionBwdDataAlgo_t(algorithm), &bytes));
  } else {
    RETURN_IF_ERROR(CUDNN_CALL(GetConvolutionBackwardFilterWorkspaceSize,
                               handle_, t.x, t.y, t.convolution, t.filter,
                               cudnnConvolutionBwdFilterAlgo_t(algorithm),
                               &bytes));
  }
  return static_cast<int64_t>(bytes);
}

absl::Status CudnnHandle::Convolve(const ConvolutionProblem& problem,
                                   int algorithm, const ConvolutionData& data,
                                   Workspace workspace) {
  Tensors t(api_);
  RETURN_IF_ERROR(t.Describe(problem));
  const float* beta = data.accumulate ? &kOne : &kZero;
  const auto [room, bytes] = workspace;
  if (problem.pass == Pass::kForward) {
    return CUDNN_CALL(ConvolutionForward, handle_, &kOne, t.x, data.x, t.filter,
                      data.filter, t.convolution,
                      cudnnConvolutionFwdAlgo_t(algorithm), room, bytes, beta,
                      t.y, data.y);
  }
  if (problem.pass == Pass::kBackwardData) {
    return CUDNN_CALL(ConvolutionBackwardData, handle_, &kOne, t.filter,
                      data.filter, t.y, data.y, t.convolution,
                      cudnnConvolutionBwdDataAlgo_t(algorithm), room, bytes,
                      beta, t.x, data.x);
  }
  return CUDNN_CALL(ConvolutionBackwardFilter, handle_, &kOne, t.x, data.x, t.y,
                    data.y, t.convolution,
                    cudnnConvolutionBwdFilterAlgo_t(algorithm), room, bytes,
                    beta, t.filter, data.filter);
}

absl::Status CudnnHandle::Pool(const PoolProblem& problem, float* x, float* y) {
  Tensors t(api_);
  RETURN_IF_ERROR(t.Describe(problem));
  if (!problem.backward) {
    return CUDNN_CALL(PoolingForward, handle_, t.pooling, &kOne, t.x, x, &kZero,
                      t.y, y);
  }
  // An average needs neither of the forward tensors, so the gradients stand in.
  return CUDNN_CALL(PoolingBackward, handle_, t.pooling, &kOne, t.y, y, t.y, y,
                    t.x, x, &kZero, t.x, x);
}

absl::Status CudnnHandle::BatchNormForward(const BatchNormCall& call) {
  Tensors t(api_);
  RETURN_IF_ERROR(t.Describe(call));
  return CUDNN_CALL(
      BatchNormalizationForwardTraining, handle_, CUDNN_BATCHNORM_SPATIAL,
      &kOne, &kZero, t.x, call.x, t.x, call.y, t.channels, call.scale,
      call.bias, call.average_factor, call.running_mean, call.running_variance,
      call.epsilon, call.mean, call.inverse_deviation);
}

absl::Status CudnnHandle::BatchNormBackward(const BatchNormCall& call) {
  Tensors t(api_);
  RETURN_IF_ERROR(t.Describe(call));
  return CUDNN_CALL(BatchNormalizationBackward, handle_,
                    CUDNN_BATCHNORM_SPATIAL, &kOne, &kZero, &kOne, &kOne, t.x,
                    call.x, t.x, call.dy, t.x, call.dx, t.channels, call.scale,
                    call.dscale, call.dbias, call.epsilon, call.mean,
                    call.inverse_deviation);
}

}  // namespace reflexd::cuda
