#include "core/cpu/cpu_backend.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <utility>

#include "absl/strings/str_join.h"
#include "core/cpu/ops.h"

namespace reflexd {
namespace cpu {
namespace {

// Rows go through all the ops a block at a time, which keeps their values in
// the cache and a lane's memory independent of the batch.
constexpr int64_t kMaxBlockRows = 64;
constexpr int64_t kMaxBlockFloats = int64_t{1} << 22;

class CpuExecutable final : public Executable {
 public:
  CpuExecutable(std::shared_ptr<const Plan> plan, const Kernels& kernels,
                Program program, std::unique_ptr<HostSlab> slab)
      : plan_(std::move(plan)),
        kernels_(kernels),
        program_(std::move(program)),
        slab_(std::move(slab)) {}

  const Plan& plan() const override { return *plan_; }
  Slab& slab() override { return *slab_; }
  absl::StatusOr<std::unique_ptr<Lane>> NewLane() override;

  int64_t bytes() const override {
    int64_t total = slab_->bytes() + lane_bytes_;
    for (const AlignedBuffer& buffer : program_.weights) {
      total += buffer.bytes();
    }
    return total;
  }

 private:
  friend class CpuLane;

  std::shared_ptr<const Plan> plan_;
  const Kernels& kernels_;
  Program program_;
  std::unique_ptr<HostSlab> slab_;
  std::atomic<int64_t> lane_bytes_ = 0;
};

class CpuLane final : public Lane {
 public:
  CpuLane(CpuExecutable& owner, int64_t block_rows, AlignedBuffer memory)
      : owner_(owner), block_rows_(block_rows), memory_(std::move(memory)) {
    owner_.lane_bytes_ += memory_.bytes();
  }
  ~CpuLane() override { owner_.lane_bytes_ -= memory_.bytes(); }

  absl::Status Start(const Batch& batch) override {
    for (int64_t first = 0; first < batch.rows; first += block_rows_) {
      RunBlock(batch, first, std::min(block_rows_, batch.rows - first));
    }
    return absl::OkStatus();
  }

  absl::Status Finish() override { return absl::OkStatus(); }

 private:
  void RunBlock(const Batch& batch, int64_t first, int64_t rows) {
    const Plan& plan = *owner_.plan_;
    const Kernels& kernels = owner_.kernels_;
    const Frame frame{.rows = rows,
                      .first_row = first,
                      .inputs = batch.inputs,
                      .normalizers = batch.normalizers->values.data(),
                      .arena = memory_.data(),
                      .scratch = memory_.data() + plan.arena_size * rows};
    uint8_t* finite = batch.finite + first;
    for (int64_t row = 0; row < rows; ++row) {
      finite[row] = 1;
      if (plan.states.empty()) continue;
      from_[row] = owner_.slab_->row(batch.from[first + row]);
      to_[row] = owner_.slab_->row(batch.to[first + row]);
    }

    for (const StateOperand& state : plan.states) {
      kernels.gather(from_.data(), state.row_offset, rows, state.current.size,
                     frame.Write(state.current));
    }
    for (const auto& step : owner_.program_.steps) step(frame);
    for (const StateOperand& state : plan.states) {
      kernels.scatter(frame.Read(state.next), rows, state.next.size, to_.data(),
                      state.row_offset, finite);
    }
    float* const* destination = batch.outputs;
    for (const Operand& output : plan.outputs) {
      kernels.emit(frame.Read(output), rows, output.size,
                   *destination++ + first * output.size, finite);
    }
  }

  CpuExecutable& owner_;
  const int64_t block_rows_;
  AlignedBuffer memory_;  // The arena, then the kernels' scratch.
  std::array<float*, kMaxBlockRows> from_{};
  std::array<float*, kMaxBlockRows> to_{};
};

absl::StatusOr<std::unique_ptr<Lane>> CpuExecutable::NewLane() {
  const int64_t row_floats = plan_->arena_size + kCellScratch;
  const int64_t block_rows =
      std::clamp(kMaxBlockFloats / row_floats, int64_t{1}, kMaxBlockRows);
  ASSIGN_OR_RETURN(AlignedBuffer memory,
                   AlignedBuffer::Allocate(block_rows * row_floats));
  return std::make_unique<CpuLane>(*this, block_rows, std::move(memory));
}

class CpuBackend final : public Backend {
 public:
  CpuBackend(const Kernels& kernels, int concurrency)
      : kernels_(kernels), concurrency_(concurrency) {}

  std::string description() const override {
    return absl::StrFormat("cpu (%s)", kernels_.name);
  }
  int concurrency() const override { return concurrency_; }

  absl::StatusOr<std::unique_ptr<Executable>> Compile(
      std::shared_ptr<const Plan> plan,
      const CompileOptions& options) override {
    if (options.precision != Precision::kFp32) {
      return Invalid("the CPU computes in fp32 only; use that, or a GPU");
    }
    ASSIGN_OR_RETURN(Program program, BindOps(*plan, kernels_));
    ASSIGN_OR_RETURN(auto slab, HostSlab::Create(plan->initial_state));
    return std::make_unique<CpuExecutable>(std::move(plan), kernels_,
                                           std::move(program), std::move(slab));
  }

 private:
  const Kernels& kernels_;
  int concurrency_;
};

}  // namespace
}  // namespace cpu

std::vector<std::string> CpuInstructionSets() {
  std::vector<std::string> names;
  for (const cpu::Kernels* kernels : cpu::SupportedKernels()) {
    names.emplace_back(kernels->name);
  }
  return names;
}

absl::StatusOr<std::unique_ptr<Backend>> NewCpuBackend(
    const CpuOptions& options) {
  for (const cpu::Kernels* kernels : cpu::SupportedKernels()) {
    if (options.instruction_set.empty() ||
        options.instruction_set == kernels->name) {
      return std::make_unique<cpu::CpuBackend>(*kernels, options.concurrency);
    }
  }
  return Invalid("this processor cannot run %s kernels; it has %s",
                 Quote(options.instruction_set),
                 absl::StrJoin(CpuInstructionSets(), ", "));
}

}  // namespace reflexd
