#include "core/cuda/engine.h"

#include <utility>
#include <vector>

#include "core/base/status.h"
#include "core/cuda/recurrence.h"

namespace reflexd::cuda {
namespace {

class CudaEngine final : public Engine {
 public:
  // Work that was never waited for still uses the memory.
  ~CudaEngine() override {
    if (runner_ != nullptr) runner_->Wait().IgnoreError();
  }

  absl::Status Initialize(Device& device) {
    ASSIGN_OR_RETURN(runner_, Runner::Create(device, notices_));
    return absl::OkStatus();
  }

  absl::Status SetPrecision(Precision precision) override {
    if (precision == Precision::kFp16)
      return Invalid("gradients are too small for fp16; use bf16");
    runner_->set_precision(precision);
    return absl::OkStatus();
  }

  absl::StatusOr<float*> Allocate(int64_t floats) override {
    ASSIGN_OR_RETURN(Memory memory, runner_->Allocate(floats));
    auto* address =
        static_cast<float*>(memory_.emplace_back(std::move(memory)).get());
    RETURN_IF_ERROR(Zero(address, floats));
    return address;
  }

  absl::Status Write(absl::Span<const float> from, float* to) override {
    return runner_->Write(from, to);
  }
  absl::Status Read(const float* from, absl::Span<float> to) override {
    return runner_->Read(from, to);
  }
  absl::Status Copy(const float* from, int64_t floats, float* to) override {
    return runner_->Copy(from, floats, to);
  }
  absl::Status Zero(float* to, int64_t floats) override {
    return runner_->Zero(to, floats);
  }

  absl::Status Run(const ops::Primitive& primitive,
                   const ops::Invocation& call) override {
    return runner_->Run(primitive, call);
  }

  absl::Status Update(const WeightUpdate& update) override {
    return runner_->Update(update);
  }
  absl::Status Repeat(const Routine& routine, uint64_t key,
                      absl::FunctionRef<absl::Status()> calls) override {
    return runner_->Repeat(routine, key, calls);
  }

  std::unique_ptr<Recurrence> NewRecurrence(const ops::Cell& cell) override {
    return NewCudnnRecurrence(cell, *runner_, notices_);
  }

  std::string notices() const override { return notices_.Text(); }

 private:
  Notices notices_;
  std::unique_ptr<Runner> runner_;
  std::vector<Memory> memory_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Engine>> NewCudaEngine(Device& device) {
  auto engine = std::make_unique<CudaEngine>();
  RETURN_IF_ERROR(engine->Initialize(device));
  return engine;
}

}  // namespace reflexd::cuda
