#pragma once

#include <functional>
#include <set>
#include <variant>

#include "tests/cuda/emulator/emulator.h"
#include "tests/cuda/emulator/operands.h"

namespace reflexd::emulator {

// cuDNN on the host, by its documented rules. What cuDNN would call a bad
// parameter is INTERNAL. So is a layout that it does not support, since the
// backend would otherwise hide that mistake behind a kernel of its own.
class EmulatedDnn final : public cuda::Dnn {
 public:
  EmulatedDnn(Emulator& device, cuda::StreamHandle stream);
  ~EmulatedDnn() override;

  absl::Status SetStream(cuda::StreamHandle stream) override {
    stream_ = stream;
    return absl::OkStatus();
  }

  // In dnn_convolution.cc.
  absl::StatusOr<std::vector<cuda::ConvolutionAlgorithm>> Algorithms(
      const cuda::ConvolutionProblem& problem) override;
  absl::StatusOr<int64_t> WorkspaceBytes(
      const cuda::ConvolutionProblem& problem, int algorithm) override;
  absl::Status Convolve(const cuda::ConvolutionProblem& problem, int algorithm,
                        const cuda::ConvolutionData& data,
                        cuda::Workspace workspace) override;

  // In dnn_pool.cc.
  absl::Status Pool(const cuda::PoolProblem& problem, float* x,
                    float* y) override;

  // In dnn_norm.cc.
  absl::Status BatchNormForward(const cuda::BatchNormCall& call) override;
  absl::Status BatchNormBackward(const cuda::BatchNormCall& call) override;

  // In dnn_attention.cc.
  absl::StatusOr<int64_t> PlanAttention(
      const cuda::AttentionProblem& problem) override;
  absl::Status Attend(const cuda::AttentionProblem& problem,
                      const cuda::AttentionData& data,
                      cuda::Workspace workspace) override;

  // In dnn_rnn.cc.
  absl::StatusOr<cuda::RnnSizes> SizesOf(
      const cuda::RnnProblem& problem) override;
  absl::StatusOr<std::vector<cuda::RnnGate>> GatesOf(
      const cuda::RnnProblem& problem, cuda::Workspace weights) override;
  absl::Status RnnForward(const cuda::RnnProblem& problem,
                          const cuda::RnnData& data) override;
  absl::Status RnnBackward(const cuda::RnnProblem& problem,
                           const cuda::RnnData& data, const cuda::RnnSide& dy,
                           const cuda::RnnSide& dx, void* dweights) override;

 private:
  using Problem = std::variant<cuda::ConvolutionProblem, cuda::PoolProblem,
                               cuda::TensorDescriptor, cuda::AttentionProblem,
                               cuda::RnnProblem>;

  struct Job {
    Problem problem;
    int64_t Counters::*counter = nullptr;
    std::vector<Use> uses;
    cuda::Workspace workspace;  // Left full of NaN.
    int64_t workspace_needed = 0;
  };

  // Starts every call: refuses it for `fault`, unless that is null, or as the
  // emulator's options say.
  absl::Status Admit(const char* call, int batch, const char* fault);
  // Loads code, the first time for each problem.
  absl::Status Load(const Problem& problem);
  // Checks the memory now and when `work` runs.
  absl::Status Submit(const char* call, Job job,
                      std::function<absl::Status()> work);

  Emulator& device_;
  cuda::StreamHandle stream_;
  std::set<Problem> loaded_;
};

// A 4-D tensor's sizes, whatever its layout.
struct Image {
  explicit Image(const cuda::TensorDescriptor& tensor)
      : n(tensor.dims[0]),
        c(tensor.dims[1]),
        h(tensor.dims[2]),
        w(tensor.dims[3]),
        strides(tensor.strides) {}

  // Where the channels of a pixel start.
  int64_t At(int64_t image, int64_t y, int64_t x) const {
    return image * strides[0] + y * strides[2] + x * strides[3];
  }
  // The floats from its first element to its last.
  int64_t extent() const { return At(n - 1, h - 1, w - 1) + c; }
  // Why cuDNN would not take it as packed NHWC, or null.
  const char* Fault() const;

  int64_t n;
  int64_t c;
  int64_t h;
  int64_t w;
  std::array<int, 4> strides;
};

}  // namespace reflexd::emulator
