// cuDNN's recurrent networks.

#include "core/cuda/cudnn_handle.h"

namespace reflexd::cuda {
namespace {

// Since cuDNN 8.9.1 the descriptors' lengths are enough.
constexpr const int32_t* kNoDeviceLengths = nullptr;

class Rnn : public CudnnDescriptors {
 public:
  using CudnnDescriptors::CudnnDescriptors;

  absl::Status Describe(cudnnHandle_t handle, const RnnProblem& p) {
    ASSIGN_OR_RETURN(x, Sequence(p, p.input));
    ASSIGN_OR_RETURN(y, Sequence(p, p.hidden));
    ASSIGN_OR_RETURN(state, CUDNN_NEW(Tensor));
    const int dims[] = {1, p.batch, p.hidden};
    const int strides[] = {p.batch * p.hidden, p.hidden, 1};
    RETURN_IF_ERROR(CUDNN_CALL(SetTensorNdDescriptor, state, CUDNN_DATA_FLOAT,
                               3, dims, strides));
    ASSIGN_OR_RETURN(const auto no_dropout, CUDNN_NEW(Dropout));
    RETURN_IF_ERROR(
        CUDNN_CALL(SetDropoutDescriptor, no_dropout, handle, 0, nullptr, 0, 0));
    ASSIGN_OR_RETURN(cell, CUDNN_NEW(RNN));
    return CUDNN_CALL(SetRNNDescriptor_v8, cell, CUDNN_RNN_ALGO_STANDARD,
                      p.lstm ? CUDNN_LSTM : CUDNN_GRU, CUDNN_RNN_DOUBLE_BIAS,
                      CUDNN_UNIDIRECTIONAL, CUDNN_LINEAR_INPUT,
                      CUDNN_DATA_FLOAT, CUDNN_DATA_FLOAT,
                      p.tf32 ? CUDNN_DEFAULT_MATH : CUDNN_FMA_MATH, p.input,
                      p.hidden,
                      /*projSize=*/p.hidden, /*numLayers=*/1, no_dropout,
                      CUDNN_RNN_PADDED_IO_DISABLED);
  }

  cudnnRNNDescriptor_t cell = nullptr;
  cudnnRNNDataDescriptor_t x = nullptr;
  cudnnRNNDataDescriptor_t y = nullptr;
  cudnnTensorDescriptor_t state = nullptr;

 private:
  absl::StatusOr<cudnnRNNDataDescriptor_t> Sequence(const RnnProblem& p,
                                                    int width) {
    ASSIGN_OR_RETURN(const auto made, CUDNN_NEW(RNNData));
    const std::vector<int> lengths(p.batch, p.steps);
    RETURN_IF_ERROR(CUDNN_CALL(SetRNNDataDescriptor, made, CUDNN_DATA_FLOAT,
                               CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_PACKED, p.steps,
                               p.batch, width, lengths.data(), nullptr));
    return made;
  }
};

}  // namespace

absl::StatusOr<RnnSizes> CudnnHandle::SizesOf(const RnnProblem& problem) {
  Rnn rnn(api_);
  RETURN_IF_ERROR(rnn.Describe(handle_, problem));
  size_t weights = 0;
  size_t workspace = 0;
  RETURN_IF_ERROR(
      CUDNN_CALL(GetRNNWeightSpaceSize, handle_, rnn.cell, &weights));
  size_t reserve = 0;
  RETURN_IF_ERROR(CUDNN_CALL(GetRNNTempSpaceSizes, handle_, rnn.cell,
                             CUDNN_FWD_MODE_TRAINING, rnn.x, &workspace,
                             &reserve));
  return RnnSizes{static_cast<int64_t>(weights),
                  static_cast<int64_t>(workspace),
                  static_cast<int64_t>(reserve)};
}

absl::StatusOr<std::vector<RnnGate>> CudnnHandle::GatesOf(
    const RnnProblem& problem, Workspace weights) {
  Rnn rnn(api_);
  RETURN_IF_ERROR(rnn.Describe(handle_, problem));
  ASSIGN_OR_RETURN(const auto matrix_shape, rnn.CUDNN_NEW(Tensor));
  ASSIGN_OR_RETURN(const auto bias_shape, rnn.CUDNN_NEW(Tensor));
  std::vector<RnnGate> gates;
  for (int id = 0; id < (problem.lstm ? 8 : 6); ++id) {
    void* matrix = nullptr;
    void* bias = nullptr;
    RETURN_IF_ERROR(CUDNN_CALL(GetRNNWeightParams, handle_, rnn.cell,
                               /*pseudoLayer=*/0, weights.bytes,
                               weights.address, id, matrix_shape, &matrix,
                               bias_shape, &bias));
    gates.push_back({static_cast<float*>(matrix), static_cast<float*>(bias)});
  }
  return gates;
}

absl::Status CudnnHandle::RnnForward(const RnnProblem& problem,
                                     const RnnData& data) {
  Rnn rnn(api_);
  RETURN_IF_ERROR(rnn.Describe(handle_, problem));
  const auto& [x, y, weights, workspace, reserve] = data;
  return CUDNN_CALL(RNNForward, handle_, rnn.cell, CUDNN_FWD_MODE_TRAINING,
                    kNoDeviceLengths, rnn.x, x.sequence, rnn.y, y.sequence,
                    rnn.state, x.h, y.h, rnn.state, x.c, y.c, weights.bytes,
                    weights.address, workspace.bytes, workspace.address,
                    reserve.bytes, reserve.address);
}

absl::Status CudnnHandle::RnnBackward(const RnnProblem& problem,
                                      const RnnData& data, const RnnSide& dy,
                                      const RnnSide& dx, void* dweights) {
  Rnn rnn(api_);
  RETURN_IF_ERROR(rnn.Describe(handle_, problem));
  const auto& [x, y, weights, workspace, reserve] = data;
  RETURN_IF_ERROR(CUDNN_CALL(
      RNNBackwardData_v8, handle_, rnn.cell, kNoDeviceLengths, rnn.y,
      y.sequence, dy.sequence, rnn.x, dx.sequence, rnn.state, x.h, dy.h, dx.h,
      rnn.state, x.c, dy.c, dx.c, weights.bytes, weights.address,
      workspace.bytes, workspace.address, reserve.bytes, reserve.address));
  return CUDNN_CALL(RNNBackwardWeights_v8, handle_, rnn.cell,
                    CUDNN_WGRAD_MODE_ADD, kNoDeviceLengths, rnn.x, x.sequence,
                    rnn.state, x.h, rnn.y, y.sequence, weights.bytes, dweights,
                    workspace.bytes, workspace.address, reserve.bytes,
                    reserve.address);
}

}  // namespace reflexd::cuda
