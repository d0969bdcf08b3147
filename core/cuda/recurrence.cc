#include "core/cuda/recurrence.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "core/base/status.h"

namespace reflexd::cuda {
namespace {

constexpr int64_t kMostRnnSteps = 65535;  // cuDNN's limit.

class CudnnRecurrence final : public Recurrence {
 public:
  CudnnRecurrence(const ops::Cell& cell, Runner& runner, Notices& notices)
      : cell_(cell), runner_(runner), notices_(notices) {}

  // Work that was never waited for still uses the memory.
  ~CudnnRecurrence() override { runner_.Wait().IgnoreError(); }

  absl::StatusOr<bool> Forward(const Pass& pass) override {
    const int64_t widest =
        std::max(cell_.depth, cell_.gates.count() * cell_.gates.hidden);
    if (pass.steps < runner_.options().least_rnn_steps ||
        pass.steps > kMostRnnSteps ||
        pass.steps * pass.rows > kMaxOperandSize / widest) {
      return false;
    }
    const absl::Status status = Run(pass);
    if (status.ok()) return true;
    // Declined, not installed, or short of memory.
    if (!absl::IsUnimplemented(status) && !absl::IsFailedPrecondition(status) &&
        !absl::IsResourceExhausted(status)) {
      return status;
    }
    notices_.Add(
        absl::StrFormat("a long sequence runs step by step, without cuDNN (%s)",
                        status.message()));
    return false;
  }

  absl::Status Backward(float* dy, const Inputs& gradients,
                        const Parameters& totals) override {
    RETURN_IF_ERROR(runner_.Zero(dweights_, FloatsIn(data_.weights.bytes)));
    RETURN_IF_ERROR(runner_.WithDnn([&](Dnn& dnn) {
      float* dx = gradients.x == nullptr ? unwanted_dx_ : gradients.x;
      return dnn.RnnBackward(problem_, data_, {dy},
                             {dx, gradients.h, gradients.c}, dweights_);
    }));
    return ForEachPart(
        dweights_, totals, [&](float* theirs, float* ours, int64_t size) {
          return runner_.Run(ops::SumRows{1, size},
                             {1, {{theirs, size}}, {{ours, size, true}}});
        });
  }

 private:
  using Visitor =
      absl::FunctionRef<absl::Status(float* theirs, float* ours, int64_t size)>;

  static int64_t FloatsIn(int64_t bytes) {
    return (bytes + int64_t{sizeof(float)} - 1) / int64_t{sizeof(float)};
  }

  absl::Status Run(const Pass& pass) {
    problem_ = {cell_.gates.kind == ops::Gates::Kind::kLstm,
                static_cast<int>(pass.steps),
                static_cast<int>(pass.rows),
                static_cast<int>(cell_.depth),
                static_cast<int>(cell_.gates.hidden),
                runner_.precision() != Precision::kFp32};
    RETURN_IF_ERROR(MakeRoom());
    RETURN_IF_ERROR(ForEachPart(data_.weights.address, pass.parameters,
                                [&](float* theirs, float* ours, int64_t size) {
                                  return runner_.Copy(ours, size, theirs);
                                }));
    data_.x = {pass.inputs.x, pass.inputs.h, pass.inputs.c};
    data_.y = {pass.y, nullptr, problem_.lstm ? last_c_ : nullptr};
    RETURN_IF_ERROR(runner_.WithDnn(
        [&](Dnn& dnn) { return dnn.RnnForward(problem_, data_); }));
    if (!problem_.lstm) return absl::OkStatus();
    return runner_.Copy(last_c_, pass.rows * problem_.hidden, pass.last_c);
  }

  // Lays out one block for the problem, and grows it if it must.
  absl::Status MakeRoom() {
    RnnSizes bytes;
    RETURN_IF_ERROR(runner_.WithDnn([&](Dnn& dnn) -> absl::Status {
      ASSIGN_OR_RETURN(bytes, dnn.SizesOf(problem_));
      return absl::OkStatus();
    }));
    const int64_t rows = problem_.batch;
    float* spaces[3] = {};
    const std::pair<float*&, int64_t> parts[] = {
        {spaces[0], FloatsIn(bytes.weights)},
        {spaces[1], FloatsIn(bytes.workspace)},
        {spaces[2], FloatsIn(bytes.reserve)},
        {dweights_, FloatsIn(bytes.weights)},
        {last_c_, rows * problem_.hidden},
        {unwanted_dx_, problem_.steps * rows * problem_.input}};
    int64_t floats = 0;
    for (const auto& part : parts) floats += AlignedSize(part.second);
    if (floats > floats_) {
      RETURN_IF_ERROR(runner_.Forget());
      memory_.reset();
      floats_ = 0;
      ASSIGN_OR_RETURN(memory_, runner_.Allocate(floats));
      floats_ = floats;
    }
    auto* next = static_cast<float*>(memory_.get());
    for (const auto& [address, size] : parts) {
      address = std::exchange(next, next + AlignedSize(size));
    }
    data_.weights = {spaces[0], bytes.weights};
    data_.workspace = {spaces[1], bytes.workspace};
    data_.reserve = {spaces[2], bytes.reserve};
    // The weight space may have padding, which cuDNN's products may read.
    return runner_.Zero(spaces[0], FloatsIn(bytes.weights));
  }

  // Visits each gate's matrix and bias in a weight space, with its place in
  // those of `ours` that are not null.
  absl::Status ForEachPart(void* space, const Parameters& ours, Visitor visit) {
    std::vector<RnnGate> gates;
    RETURN_IF_ERROR(runner_.WithDnn([&](Dnn& dnn) -> absl::Status {
      ASSIGN_OR_RETURN(gates,
                       dnn.GatesOf(problem_, {space, data_.weights.bytes}));
      return absl::OkStatus();
    }));
    const Routine routine{space, {problem_.steps, problem_.batch}};
    return runner_.Repeat(routine, 0,
                          [&] { return VisitGates(gates, ours, visit); });
  }

  absl::Status VisitGates(absl::Span<const RnnGate> gates,
                          const Parameters& ours, Visitor visit) const {
    const int count = cell_.gates.count();
    const int64_t hidden = cell_.gates.hidden;
    for (int id = 0; id < 2 * count; ++id) {
      const int side = id / count;
      const int64_t size = hidden * (side == 0 ? cell_.depth : hidden);
      if (float* weights = ours[side]) {
        RETURN_IF_ERROR(
            visit(gates[id].matrix, weights + id % count * size, size));
      }
      if (float* bias = ours[2 + side]) {
        RETURN_IF_ERROR(
            visit(gates[id].bias, bias + id % count * hidden, hidden));
      }
    }
    return absl::OkStatus();
  }

  const ops::Cell cell_;
  Runner& runner_;
  Notices& notices_;
  Memory memory_;
  int64_t floats_ = 0;

  // Of the last pass.
  RnnProblem problem_;
  RnnData data_;
  float* dweights_ = nullptr;
  float* last_c_ = nullptr;  // Aligned, as the caller's need not be.
  float* unwanted_dx_ = nullptr;
};

}  // namespace

std::unique_ptr<Recurrence> NewCudnnRecurrence(const ops::Cell& cell,
                                               Runner& runner,
                                               Notices& notices) {
  if (cell.gates.kind == ops::Gates::Kind::kFastGru) return nullptr;
  return std::make_unique<CudnnRecurrence>(cell, runner, notices);
}

}  // namespace reflexd::cuda
