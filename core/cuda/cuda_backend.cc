#include "core/cuda/cuda_backend.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "core/base/status.h"
#include "core/cuda/engine.h"
#include "core/cuda/lane.h"
#include "core/cuda/launches.h"
#include "core/cuda/lower.h"
#include "core/cuda/spare_lane.h"

namespace reflexd::cuda {
namespace {

// The limits are in multiply-adds for one row, and come from counting, not from
// timing. The fused kernel reads every weight once for every four rows. On a
// small policy that costs less than a second launch at any batch size. On a
// medium one it does while each row has a multiprocessor to itself.
constexpr int64_t kSmallWork = 16 * 1024;
constexpr int64_t kMediumWork = 512 * 1024;

constexpr int kSmallThreads = 128;
constexpr int kSegmentThreads = 256;

// The rows of `size` floats that a lane has room for in about `floats`. A model
// with images may have more, so that it can still be batched.
int64_t RowsWithin(int64_t floats, int64_t size) {
  constexpr int64_t kSmallBatch = 32;
  return std::max(floats / size, std::min(kSmallBatch, 8 * floats / size));
}

constexpr int64_t kStagingFloats = int64_t{4} << 20;
constexpr int64_t kArenaFloats = int64_t{16} << 20;

int CapacityFor(int64_t rows) {
  return static_cast<int>(
      std::bit_floor(static_cast<uint64_t>(std::max<int64_t>(rows, 1))));
}

class CudaExecutable final : public Executable {
 public:
  CudaExecutable(Device& device, std::shared_ptr<const Plan> plan,
                 std::shared_ptr<DnnPlans> dnn_plans,
                 std::shared_ptr<DeviceSlab> slab)
      : model_{device, std::move(plan), std::move(dnn_plans),
               SlabShare(std::move(slab))} {}

  absl::Status Load(Precision precision) {
    const CudaOptions& options = model_.device.options();
    const Plan& plan = *model_.plan;
    const bool small = plan.work_per_row <= kSmallWork;
    const bool forced = options.path == CudaPath::kFused;
    if (forced ||
        (options.path == CudaPath::kAuto && plan.work_per_row <= kMediumWork)) {
      RETURN_IF_ERROR(
          LoadFused(precision, small ? kSmallThreads : kMaxBlockThreads));
    }
    if (forced && !model_.fused) {
      return Invalid(
          "the fused kernel takes only fp32 models whose working memory fits "
          "in %d bytes a row",
          kMaxSharedBytes);
    }
    const int64_t rows = std::min<int64_t>(
        options.max_launch_rows,
        RowsWithin(kStagingFloats, StagedInputWords(plan) + plan.noise_size() +
                                       plan.output_size() + plan.state_size()));
    if (model_.fused && (small || forced)) {
      model_.fused_rows = model_.capacity = CapacityFor(rows);
      return absl::OkStatus();
    }
    if (model_.fused) {
      model_.fused_rows = model_.device.runtime().info().multiprocessors;
    }
    return precision == Precision::kBf16 ? LoadWithAttention(rows)
                                         : LoadSegmented(precision, rows);
  }

  const Plan& plan() const override { return *model_.plan; }
  Slab& slab() override { return *model_.slab; }
  int64_t bytes() const override { return model_.held + model_.slab.bytes(); }
  std::string notices() const override { return model_.notices.Text(); }
  absl::StatusOr<std::unique_ptr<Lane>> NewLane() override {
    RETURN_IF_ERROR(model_.device.health());
    std::unique_ptr<Lane> lane = spare_.Take();
    if (lane == nullptr) {
      ASSIGN_OR_RETURN(lane, NewCudaLane(model_));
    }
    return spare_.Lend(std::move(lane));
  }

 private:
  // Does nothing for a model that the fused kernel cannot run. Other precisions
  // are asked for to get tensor cores, which only the libraries use.
  absl::Status LoadFused(Precision precision, int threads) {
    if (precision != Precision::kFp32) return absl::OkStatus();
    ASSIGN_OR_RETURN(Program program,
                     Lower(*model_.plan, {Kernel::kFused, precision, threads}));
    if (RowsInSharedMemory(program) == 0) return absl::OkStatus();
    ASSIGN_OR_RETURN(model_.fused, Upload(std::move(program)));
    return absl::OkStatus();
  }

  absl::Status LoadSegmented(Precision precision, int64_t most_rows,
                             absl::Span<const AttentionMatch> attention = {}) {
    model_.segmented.reset();
    ASSIGN_OR_RETURN(
        Program program,
        Lower(*model_.plan, {Kernel::kSegment, precision, kSegmentThreads},
              attention));
    model_.capacity = CapacityFor(
        std::min(most_rows, RowsWithin(kArenaFloats, program.values_size)));
    ASSIGN_OR_RETURN(model_.segmented, Upload(std::move(program)));
    return absl::OkStatus();
  }

  absl::Status LoadWithAttention(int64_t most_rows) {
    ASSIGN_OR_RETURN(
        const std::vector<AttentionMatch> attention,
        FusableAttention(model_.plan->program, model_.device, model_.notices));
    RETURN_IF_ERROR(LoadSegmented(Precision::kBf16, most_rows, attention));
    if (attention.empty()) return absl::OkStatus();
    // Only a lane shows whether cuDNN takes every bucket.
    const absl::Status status = NewLane().status();
    if (!absl::IsUnimplemented(status)) return status;
    model_.notices.Add(UnfusedAttention(status.message()));
    return LoadSegmented(Precision::kBf16, most_rows);
  }

  absl::StatusOr<ResidentProgram> Upload(Program program) {
    return ResidentProgram::Upload(std::move(program), model_.device,
                                   model_.held);
  }

  ResidentModel model_;
  SpareLane spare_;
};

class CudaBackend final : public Backend {
 public:
  CudaBackend(std::unique_ptr<Runtime> runtime, const CudaOptions& options)
      : device_(std::move(runtime), options) {}

  std::string description() const override {
    return device_.runtime().info().description;
  }
  // One batch is staged while another runs.
  int concurrency() const override { return 2; }
  absl::Status health() const override { return device_.Inspect(); }

  absl::StatusOr<std::unique_ptr<Executable>> Compile(
      std::shared_ptr<const Plan> plan,
      const CompileOptions& options) override {
    RETURN_IF_ERROR(health());
    ASSIGN_OR_RETURN(auto slab,
                     SlabShare<DeviceSlab>::Find(*plan, options, [&] {
                       return DeviceSlab::Create(device_, plan->initial_state);
                     }));
    if (&slab->device() != &device_)
      return Invalid("models on two GPUs cannot share sessions");
    auto executable = std::make_unique<CudaExecutable>(
        device_, std::move(plan), SharedDnnPlans(), std::move(slab));
    RETURN_IF_ERROR(executable->Load(options.precision));
    return executable;
  }

  absl::StatusOr<std::unique_ptr<Engine>> NewEngine() override {
    return NewCudaEngine(device_);
  }

 private:
  // They last as long as any model does.
  std::shared_ptr<DnnPlans> SharedDnnPlans() {
    const MutexLock lock(mutex_);
    std::shared_ptr<DnnPlans> plans = dnn_plans_.lock();
    if (plans == nullptr) {
      dnn_plans_ = plans =
          std::make_shared<DnnPlans>(device_, Urgency::kServing);
    }
    return plans;
  }

  mutable Device device_;  // Asking for its health may find that it hangs.
  Mutex mutex_;
  std::weak_ptr<DnnPlans> dnn_plans_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::unique_ptr<Backend> NewCudaBackend(std::unique_ptr<Runtime> runtime,
                                        const CudaOptions& options) {
  return std::make_unique<CudaBackend>(std::move(runtime), options);
}

}  // namespace reflexd::cuda
