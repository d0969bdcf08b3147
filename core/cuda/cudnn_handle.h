#pragma once

// What cudnn*.cc share.

#include <cudnn.h>

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "core/base/status.h"
#include "core/cuda/dnn.h"
#include "core/cuda/shared_library.h"

// The first release whose attention as one operation NVIDIA's own frontend
// uses.
#define REFLEXD_CUDNN_WITH_ATTENTION 91301

namespace reflexd::cuda {

// Each function has the type that NVIDIA's header declares for it.
struct CudnnApi {
  // Kept once it has succeeded.
  static absl::StatusOr<const CudnnApi*> Load();

  absl::Status Check(const char* name, cudnnStatus_t status) const;

  SharedLibrary library;

#define REFLEXD_IMPORT(name)    \
  decltype(&cudnn##name) name = \
      library.Find<decltype(&cudnn##name)>("cudnn" #name)
#define REFLEXD_IMPORT_KIND(kind)           \
  REFLEXD_IMPORT(Create##kind##Descriptor); \
  REFLEXD_IMPORT(Destroy##kind##Descriptor)
  REFLEXD_IMPORT(Create);
  REFLEXD_IMPORT(Destroy);
  REFLEXD_IMPORT(GetErrorString);
  REFLEXD_IMPORT(GetVersion);
  REFLEXD_IMPORT(SetStream);
  REFLEXD_IMPORT_KIND(Tensor);
  REFLEXD_IMPORT(SetTensor4dDescriptorEx);
  REFLEXD_IMPORT(SetTensorNdDescriptor);

  REFLEXD_IMPORT_KIND(Filter);
  REFLEXD_IMPORT_KIND(Convolution);
  REFLEXD_IMPORT(SetFilter4dDescriptor);
  REFLEXD_IMPORT(SetConvolution2dDescriptor);
  REFLEXD_IMPORT(SetConvolutionGroupCount);
  REFLEXD_IMPORT(SetConvolutionMathType);
  REFLEXD_IMPORT(GetConvolutionForwardAlgorithm_v7);
  REFLEXD_IMPORT(GetConvolutionBackwardDataAlgorithm_v7);
  REFLEXD_IMPORT(GetConvolutionBackwardFilterAlgorithm_v7);
  REFLEXD_IMPORT(GetConvolutionForwardWorkspaceSize);
  REFLEXD_IMPORT(GetConvolutionBackwardDataWorkspaceSize);
  REFLEXD_IMPORT(GetConvolutionBackwardFilterWorkspaceSize);
  REFLEXD_IMPORT(ConvolutionForward);
  REFLEXD_IMPORT(ConvolutionBackwardData);
  REFLEXD_IMPORT(ConvolutionBackwardFilter);

  REFLEXD_IMPORT_KIND(Pooling);
  REFLEXD_IMPORT(SetPooling2dDescriptor);
  REFLEXD_IMPORT(PoolingForward);
  REFLEXD_IMPORT(PoolingBackward);
  REFLEXD_IMPORT(DeriveBNTensorDescriptor);
  REFLEXD_IMPORT(BatchNormalizationForwardTraining);
  REFLEXD_IMPORT(BatchNormalizationBackward);

  REFLEXD_IMPORT(BackendCreateDescriptor);
  REFLEXD_IMPORT(BackendDestroyDescriptor);
  REFLEXD_IMPORT(BackendSetAttribute);
  REFLEXD_IMPORT(BackendGetAttribute);
  REFLEXD_IMPORT(BackendFinalize);
  REFLEXD_IMPORT(BackendExecute);

  REFLEXD_IMPORT_KIND(Dropout);
  REFLEXD_IMPORT_KIND(RNN);
  REFLEXD_IMPORT_KIND(RNNData);
  REFLEXD_IMPORT(SetDropoutDescriptor);
  REFLEXD_IMPORT(SetRNNDescriptor_v8);
  REFLEXD_IMPORT(SetRNNDataDescriptor);
  REFLEXD_IMPORT(GetRNNWeightSpaceSize);
  REFLEXD_IMPORT(GetRNNTempSpaceSizes);
  REFLEXD_IMPORT(GetRNNWeightParams);
  REFLEXD_IMPORT(RNNForward);
  REFLEXD_IMPORT(RNNBackwardData_v8);
  REFLEXD_IMPORT(RNNBackwardWeights_v8);
#undef REFLEXD_IMPORT_KIND
#undef REFLEXD_IMPORT
};

// Both need an `api_` in scope.
#define CUDNN_CALL(name, ...) api_.Check("cudnn" #name, api_.name(__VA_ARGS__))
#define CUDNN_NEW(kind) \
  New(api_.Create##kind##Descriptor, api_.Destroy##kind##Descriptor)

// Makes descriptors, and destroys them in reverse order when it goes. They live
// on the host; enqueued or captured work does not use them.
class CudnnDescriptors {
 public:
  explicit CudnnDescriptors(const CudnnApi& api) : api_(api) {}
  CudnnDescriptors(const CudnnDescriptors&) = delete;
  CudnnDescriptors& operator=(const CudnnDescriptors&) = delete;
  ~CudnnDescriptors() {
    for (; !undo_.empty(); undo_.pop_back()) undo_.back()();
  }

  template <typename T>
  absl::StatusOr<T> New(cudnnStatus_t (*create)(T*),
                        cudnnStatus_t (*destroy)(T)) {
    T made = nullptr;
    RETURN_IF_ERROR(api_.Check("making a cuDNN descriptor", create(&made)));
    undo_.emplace_back([=] { destroy(made); });
    return made;
  }

  absl::StatusOr<cudnnBackendDescriptor_t> New(
      cudnnBackendDescriptorType_t type) {
    cudnnBackendDescriptor_t made = nullptr;
    RETURN_IF_ERROR(CUDNN_CALL(BackendCreateDescriptor, type, &made));
    undo_.emplace_back([this, made] { api_.BackendDestroyDescriptor(made); });
    return made;
  }

 protected:
  const CudnnApi& api_;

 private:
  std::vector<std::function<void()>> undo_;
};

class CudnnHandle final : public Dnn {
 public:
  // Takes over `handle`.
  CudnnHandle(const CudnnApi& api, cudnnHandle_t handle)
      : api_(api), handle_(handle) {}
  ~CudnnHandle() override;

  absl::Status SetStream(OpaqueStream* stream) override;
  absl::StatusOr<std::vector<ConvolutionAlgorithm>> Algorithms(
      const ConvolutionProblem& problem) override;
  absl::StatusOr<int64_t> WorkspaceBytes(const ConvolutionProblem& problem,
                                         int algorithm) override;
  absl::Status Convolve(const ConvolutionProblem& problem, int algorithm,
                        const ConvolutionData& data,
                        Workspace workspace) override;
  absl::Status Pool(const PoolProblem& problem, float* x, float* y) override;
  absl::Status BatchNormForward(const BatchNormCall& call) override;
  absl::Status BatchNormBackward(const BatchNormCall& call) override;
  absl::StatusOr<int64_t> PlanAttention(
      const AttentionProblem& problem) override;
  absl::Status Attend(const AttentionProblem& problem,
                      const AttentionData& data, Workspace workspace) override;
  absl::StatusOr<RnnSizes> SizesOf(const RnnProblem& problem) override;
  absl::StatusOr<std::vector<RnnGate>> GatesOf(const RnnProblem& problem,
                                               Workspace weights) override;
  absl::Status RnnForward(const RnnProblem& problem,
                          const RnnData& data) override;
  absl::Status RnnBackward(const RnnProblem& problem, const RnnData& data,
                           const RnnSide& dy, const RnnSide& dx,
                           void* dweights) override;

 private:
  struct AttentionPlan;

  const CudnnApi& api_;
  const cudnnHandle_t handle_;
  std::map<AttentionProblem, std::shared_ptr<AttentionPlan>> attention_plans_;
};

}  // namespace reflexd::cuda
