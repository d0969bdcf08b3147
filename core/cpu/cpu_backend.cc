#include "core/cpu/cpu_backend.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <utility>

#include "absl/strings/str_join.h"
#include "core/base/give_way.h"
#include "core/cpu/block_inputs.h"
#include "core/cpu/cpu_engine.h"
#include "core/cpu/steps.h"
#include "core/plan/slab_share.h"

namespace reflexd {
namespace cpu {
namespace {

// Rows go through all the ops a block at a time, which keeps their values in
// the cache and a lane's memory independent of the batch.
constexpr int64_t kMaxBlockRows = 64;
constexpr int64_t kMaxBlockFloats = int64_t{1} << 22;

// Below about 300 us of work, threads are better spent on other requests. In a
// model of milliseconds the helpers are awake anyway, and take smaller ops too.
int64_t SharedWorkIn(const Plan& plan) {
  return int64_t{1} << (plan.work_per_row >= int64_t{1} << 27 ? 20 : 24);
}

absl::StatusOr<Storage> StorageFor(Precision precision) {
  if (precision == Precision::kFp32) return Storage::kFp32;
  if (precision == Precision::kBf16) return Storage::kBf16;
  if (precision == Precision::kFp16) return Storage::kFp16;
  return Invalid("the CPU has no tf32; use fp32, fp16 or bf16, or a GPU");
}

class CpuExecutable final : public Executable {
 public:
  CpuExecutable(std::shared_ptr<const Plan> plan, const Context& context,
                Steps steps, std::shared_ptr<HostSlab> slab)
      : plan_(std::move(plan)),
        context_(context),
        steps_(std::move(steps)),
        slab_(std::move(slab)) {}

  const Plan& plan() const override { return *plan_; }
  Slab& slab() override { return *slab_; }
  absl::StatusOr<std::unique_ptr<Lane>> NewLane() override;

  int64_t bytes() const override {
    return slab_.bytes() + lane_bytes_ + steps_.bytes;
  }

 private:
  friend class CpuLane;

  std::shared_ptr<const Plan> plan_;
  const Context context_;
  Steps steps_;
  SlabShare<HostSlab> slab_;
  std::atomic<int64_t> lane_bytes_ = 0;
};

// Any port may be sent bytes, but only a uint8 port is likely to be.
int64_t RowsToWiden(const Plan& plan, int64_t block_rows) {
  if (std::ranges::none_of(plan.inputs, &PlannedPort::uint8)) return 1;
  return std::min(block_rows, kMaxBlockFloats / (plan.input_size() + 1));
}

class CpuLane final : public Lane {
 public:
  CpuLane(CpuExecutable& owner, int64_t block_rows, AlignedBuffer memory)
      : owner_(owner),
        block_rows_(block_rows),
        memory_(std::move(memory)),
        arguments_(owner.steps_.most_arguments),
        inputs_(*owner.plan_, RowsToWiden(*owner.plan_, block_rows)) {
    owner_.lane_bytes_ += memory_.bytes() + inputs_.bytes();
  }
  ~CpuLane() override {
    owner_.lane_bytes_ -= memory_.bytes() + inputs_.bytes();
  }

  absl::Status Start(const Batch& batch) override {
    const int64_t rows = inputs_.MostRows(batch, block_rows_);
    for (int64_t first = 0; first < batch.rows; first += rows) {
      RunBlock(batch, first, std::min(rows, batch.rows - first));
    }
    CopyWantedStates(*owner_.slab_, batch);
    return absl::OkStatus();
  }

  absl::Status Finish() override { return absl::OkStatus(); }

 private:
  void RunBlock(const Batch& batch, int64_t first, int64_t rows) {
    const Plan& plan = *owner_.plan_;
    const ops::Program& program = plan.program;
    const Kernels& kernels = owner_.context_.kernels;
    const Frame frame{
        .context = owner_.context_,
        .rows = rows,
        .inputs = inputs_.Read(batch, first, rows, owner_.context_),
        .normalizers = batch.normalizers->values.data(),
        .arena = memory_.data(),
        .scratch = memory_.data() + plan.arena_size * rows,
        .arguments = arguments_.data()};
    uint8_t* finite = batch.finite + first;
    for (int64_t row = 0; row < rows; ++row) {
      finite[row] = 1;
      if (program.states.empty()) continue;
      from_[row] = owner_.slab_->row(batch.from[first + row]);
      to_[row] = owner_.slab_->row(batch.to[first + row]);
    }

    int64_t offset = 0;
    for (const ops::Carry& state : program.states) {
      const ops::Buffer& current = program.buffers[state.current];
      kernels.gather(from_.data(), offset, rows, current.size,
                     frame.Write(current));
      offset += current.size;
    }
    for (const ops::Draw& draw : program.draws) {
      const ops::Buffer& noise = program.buffers[draw.buffer];
      DrawRows(draw, noise.size, batch, first, rows, frame.Write(noise));
    }
    ops::ForEachOpRun(owner_.steps_.stretches, [&](size_t op) {
      GiveWay();
      owner_.steps_.in_order[op](frame);
    });
    offset = 0;
    for (const ops::Carry& state : program.states) {
      const ops::Buffer& next = program.buffers[state.next];
      kernels.scatter(frame.Read(next), rows, next.size, to_.data(), offset,
                      finite);
      offset += next.size;
    }
    float* const* destination = batch.outputs;
    for (const ops::BufferId id : program.outputs) {
      const ops::Buffer& output = program.buffers[id];
      kernels.emit(frame.Read(output), rows, output.size,
                   *destination++ + first * output.size, finite);
    }
    for (const ops::BufferId id : program.guards) {
      const ops::Buffer& guard = program.buffers[id];
      kernels.emit(frame.Read(guard), rows, guard.size, frame.Write(guard),
                   finite);
    }
  }

  CpuExecutable& owner_;
  const int64_t block_rows_;
  AlignedBuffer memory_;  // The arena, then the kernels' scratch.
  std::vector<ops::Argument> arguments_;
  BlockInputs inputs_;
  std::array<float*, kMaxBlockRows> from_{};
  std::array<float*, kMaxBlockRows> to_{};
};

absl::StatusOr<std::unique_ptr<Lane>> CpuExecutable::NewLane() {
  const int64_t row_floats = plan_->arena_size + steps_.scratch_per_row + 1;
  const int64_t block_rows =
      std::clamp(kMaxBlockFloats / row_floats, int64_t{1}, kMaxBlockRows);
  ASSIGN_OR_RETURN(AlignedBuffer memory,
                   AlignedBuffer::Allocate(block_rows * row_floats));
  return std::make_unique<CpuLane>(*this, block_rows, std::move(memory));
}

class CpuBackend final : public Backend {
 public:
  CpuBackend(const Kernels& kernels, const CpuOptions& options)
      : kernels_(kernels),
        concurrency_(options.concurrency),
        parallel_for_(options.threads, options.helper_priority) {}

  std::string description() const override {
    return absl::StrFormat("cpu (%s)", kernels_.name);
  }
  int concurrency() const override { return concurrency_; }

  absl::StatusOr<std::unique_ptr<Executable>> Compile(
      std::shared_ptr<const Plan> plan,
      const CompileOptions& options) override {
    ASSIGN_OR_RETURN(const Storage storage, StorageFor(options.precision));
    ASSIGN_OR_RETURN(Steps steps, Steps::Bind(*plan, kernels_, storage));
    ASSIGN_OR_RETURN(auto slab, SlabShare<HostSlab>::Find(*plan, options, [&] {
                       return HostSlab::Create(plan->initial_state);
                     }));
    const Context context{kernels_, parallel_for_, SharedWorkIn(*plan)};
    return std::make_unique<CpuExecutable>(std::move(plan), context,
                                           std::move(steps), std::move(slab));
  }

  absl::StatusOr<std::unique_ptr<Engine>> NewEngine() override {
    return NewCpuEngine(kernels_, parallel_for_.threads());
  }

 private:
  const Kernels& kernels_;
  int concurrency_;
  ParallelFor parallel_for_;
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
      return std::make_unique<cpu::CpuBackend>(*kernels, options);
    }
  }
  return Invalid("this processor cannot run %s kernels; it has %s",
                 Quote(options.instruction_set),
                 absl::StrJoin(CpuInstructionSets(), ", "));
}

}  // namespace reflexd
