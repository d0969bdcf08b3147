#include "core/cuda/lane.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <optional>
#include <utility>
#include <vector>

#include "core/base/status.h"
#include "core/cuda/launches.h"
#include "core/cuda/lower.h"

namespace reflexd::cuda {
namespace {

int64_t FloatBytes(int64_t count) { return count * int64_t{sizeof(float)}; }

// The parts of a lane's mapped memory, from one side of the bus. Kernels read
// and write them in place, each byte once, which spares a step two copies and
// their launches.
struct Staging {
  Staging() = default;
  // With a null `base`, only `bytes` is of use.
  Staging(void* base, const Plan& plan, int64_t rows) {
    const auto take = [&]<typename T>(T*& part, int64_t count) {
      if (base != nullptr) {
        part = reinterpret_cast<T*>(static_cast<char*>(base) + bytes);
      }
      bytes += (count * int64_t{sizeof(T)} + kDeviceAlignment - 1) /
               kDeviceAlignment * kDeviceAlignment;
    };
    take(live_rows, 1);
    take(from, rows);
    take(to, rows);
    take(wants_state, rows);
    take(finite, rows);
    take(normalizers, std::ssize(plan.normalizers.values));
    take(ports, rows * (StagedInputWords(plan) + plan.noise_size() +
                        plan.output_size()));
    take(state_copies, rows * plan.state_size());
  }

  int* live_rows = nullptr;
  Slot* from = nullptr;
  Slot* to = nullptr;
  uint8_t* wants_state = nullptr;
  uint8_t* finite = nullptr;
  float* normalizers = nullptr;
  float* ports = nullptr;  // The inputs, the draws, and then the outputs.
  float* state_copies = nullptr;
  int64_t bytes = 0;
};

// Buckets are the powers of two.
int BucketOf(int rows) {
  return std::bit_width(static_cast<unsigned>(rows - 1));
}

class CudaLane final : public Lane {
 public:
  explicit CudaLane(ResidentModel& model)
      : model_(model), plan_(*model.plan), device_(model.device) {}

  // A batch that was started and never finished still uses the memory.
  ~CudaLane() override {
    if (queue_ != nullptr) device_.Wait(stream()).IgnoreError();
  }

  absl::Status Initialize() {
    const int capacity = model_.capacity;
    ASSIGN_OR_RETURN(
        Stream own,
        device_.NewStream(Urgency::kServing,
                          static_cast<double>(plan_.work_per_row) * capacity));
    queue_ = std::make_unique<Queue>(device_, model_.held, model_.notices,
                                     std::move(own), model_.dnn_plans);
    ASSIGN_OR_RETURN(mapped_, device_.AllocateMapped(
                                  Staging(nullptr, plan_, capacity).bytes));
    host_ = Staging(mapped_.host.get(), plan_, capacity);
    if (!plan_.normalizers.values.empty()) {
      ASSIGN_OR_RETURN(normalizers_,
                       device_.Allocate(NormalizerBytes(), model_.held));
    }
    const Staging staging(mapped_.device, plan_, capacity);
    const bool stateful = plan_.state_size() > 0;
    args_ = {.live_rows = staging.live_rows,
             .capacity = capacity,
             .ports = staging.ports,
             .normalizers = static_cast<float*>(normalizers_.get()),
             .chunks = model_.slab->chunk_table(),
             .state_size = static_cast<int>(plan_.state_size()),
             .from = stateful ? staging.from : nullptr,
             .to = stateful ? staging.to : nullptr,
             .wants_state = staging.wants_state,
             .state_copies = staging.state_copies,
             .finite = staging.finite};
    RETURN_IF_ERROR(device_.Wait(stream(), SendNormalizers(plan_.normalizers)));
    return model_.segmented ? CaptureBuckets() : absl::OkStatus();
  }

  absl::Status Start(const Batch& batch) override {
    RETURN_IF_ERROR(device_.health());
    batch_ = batch;
    done_ = 0;
    return StartPiece();
  }

  absl::Status Finish() override {
    while (piece_ > 0) {
      RETURN_IF_ERROR(FinishPiece());
      RETURN_IF_ERROR(StartPiece());
    }
    return absl::OkStatus();
  }

 private:
  const Stream& stream() const { return queue_->stream(); }

  absl::Status CaptureBuckets() {
    Runtime& runtime = device_.runtime();
    const int64_t arena_bytes =
        FloatBytes(model_.segmented->host.values_size * model_.capacity);
    ASSIGN_OR_RETURN(arena_, device_.Allocate(arena_bytes, model_.held));
    ASSIGN_OR_RETURN(
        row_infos_, device_.Allocate(model_.capacity * int64_t{sizeof(RowInfo)},
                                     model_.held));
    ASSIGN_OR_RETURN(live_rows_, device_.Allocate(sizeof(int), model_.held));
    args_.arena = static_cast<float*>(arena_.get());
    args_.row_infos = static_cast<RowInfo*>(row_infos_.get());
    args_.live_rows_copy = static_cast<int*>(live_rows_.get());
    // The libraries read the padding rows too.
    RETURN_IF_ERROR(device_.Wait(
        stream(), runtime.Zero(stream().get(), arena_.get(), arena_bytes)));

    *host_.live_rows = 0;  // The runs below are all padding.
    graphs_.resize(BucketOf(model_.capacity) + 1);
    const MutexLock lock(model_.mutex);
    if (model_.buckets.empty()) {
      ASSIGN_OR_RETURN(model_.buckets, CaptureWhileThereIsTime());
      return absl::OkStatus();
    }
    for (const int bucket : model_.buckets) RETURN_IF_ERROR(Capture(bucket));
    return absl::OkStatus();
  }

  // Returns the buckets that it has captured. The largest comes first, so that
  // its workspace serves the others, and then the rest from the smallest up.
  absl::StatusOr<std::vector<int>> CaptureWhileThereIsTime() {
    const int smallest = BucketOf(model_.fused_rows + 1);
    const int largest = BucketOf(model_.capacity);
    if (smallest > largest) return std::vector<int>();
    RETURN_IF_ERROR(Capture(largest));
    std::vector<int> buckets = {largest};
    const auto start = std::chrono::steady_clock::now();
    const std::chrono::duration<double> limit(
        device_.options().capture_seconds);
    for (int bucket = smallest; bucket < largest; ++bucket) {
      if (bucket > smallest &&
          std::chrono::steady_clock::now() - start >= limit) {
        model_.notices.Add(absl::StrFormat(
            "a batch of over %d rows is padded to %d, as graphs for the sizes "
            "between would have taken over %.0f s to build",
            1 << (bucket - 1), model_.capacity, limit.count()));
        break;
      }
      RETURN_IF_ERROR(Capture(bucket));
      buckets.push_back(bucket);
    }
    return buckets;
  }

  absl::Status Capture(int bucket) {
    const auto enqueue = [&] {
      return EnqueueStep(*queue_, *model_.segmented, args_, 1 << bucket);
    };
    RETURN_IF_ERROR(device_.Wait(stream(), device_.Exclusively(enqueue)));
    ASSIGN_OR_RETURN(graphs_[bucket], device_.Capture(stream(), enqueue));
    // The first launch uploads the graph. No robot should wait for that.
    return device_.Wait(stream(), device_.runtime().LaunchGraph(
                                      stream().get(), graphs_[bucket].get()));
  }

  // A batch beyond the lane's capacity runs as pieces, one after another.
  absl::Status StartPiece() {
    piece_ = static_cast<int>(
        std::min<int64_t>(batch_.rows - done_, model_.capacity));
    if (piece_ == 0) return absl::OkStatus();
    float* port = host_.ports;
    for (size_t i = 0; i < plan_.inputs.size(); ++i) {
      if (!Stage(i, port)) {
        return Abandon(Invalid(
            "input %d is uint8; give it whole numbers from 0 to 255", i));
      }
      port += model_.capacity * StagedWords(plan_.inputs[i]);
    }
    for (const ops::Draw& draw : plan_.program.draws) {
      const int64_t size = plan_.program.buffers[draw.buffer].size;
      DrawRows(draw, size, batch_, done_, piece_, port);
      port += model_.capacity * size;
    }
    if (plan_.state_size() > 0) {
      std::copy_n(batch_.from + done_, piece_, host_.from);
      std::copy_n(batch_.to + done_, piece_, host_.to);
      for (int row = 0; row < piece_; ++row)
        host_.wants_state[row] = StateCopy(row) == nullptr ? 0 : 1;
    }
    *host_.live_rows = piece_;

    absl::Status status = SendNormalizers(*batch_.normalizers);
    if (status.ok()) status = LaunchPiece();
    return status.ok() ? status : Abandon(device_.Wait(stream(), status));
  }

  // Copies this piece's rows of an input. Returns whether they suit its type.
  bool Stage(size_t index, float* port) const {
    const PlannedPort& input = plan_.inputs[index];
    const InputValues values =
        batch_.inputs[index].subspan(done_ * input.size, piece_ * input.size);
    if (!input.uint8) {
      values.CopyTo(port);
      return true;
    }
    for (int row = 0; row < piece_; ++row, port += StagedWords(input)) {
      if (!values.row(row, input.size)
               .CopyAsBytesTo(reinterpret_cast<uint8_t*>(port)))
        return false;
    }
    return true;
  }

  absl::Status LaunchPiece() {
    Runtime& runtime = device_.runtime();
    if (piece_ > model_.fused_rows) {
      int bucket = BucketOf(piece_);
      while (graphs_[bucket] == nullptr) ++bucket;
      return runtime.LaunchGraph(stream().get(), graphs_[bucket].get());
    }
    return runtime.Launch(stream().get(),
                          FusedLaunch(*model_.fused, args_, piece_, device_));
  }

  absl::Status FinishPiece() {
    if (absl::Status status = device_.Wait(stream()); !status.ok()) {
      return Abandon(std::move(status));
    }
    const float* port =
        host_.ports +
        model_.capacity * (StagedInputWords(plan_) + plan_.noise_size());
    for (size_t i = 0; i < plan_.outputs.size(); ++i) {
      const int64_t size = plan_.outputs[i].size;
      std::copy_n(port, piece_ * size, batch_.outputs[i] + done_ * size);
      port += model_.capacity * size;
    }
    const int64_t state_size = plan_.state_size();
    for (int row = 0; row < piece_; ++row) {
      if (float* copy = StateCopy(row))
        std::copy_n(host_.state_copies + row * state_size, state_size, copy);
    }
    std::copy_n(host_.finite, piece_, batch_.finite + done_);
    done_ += piece_;
    return absl::OkStatus();
  }

  // Where the caller wants the next state of a row of this piece, if at all.
  float* StateCopy(int row) const {
    return batch_.state_copies == nullptr ? nullptr
                                          : batch_.state_copies[done_ + row];
  }

  absl::Status Abandon(absl::Status error) {
    piece_ = 0;
    normalizers_id_.reset();  // Their copy may be what failed.
    return error;
  }

  int64_t NormalizerBytes() const {
    return FloatBytes(std::ssize(plan_.normalizers.values));
  }

  absl::Status SendNormalizers(const Normalizers& normalizers) {
    if (normalizers_ == nullptr || normalizers_id_ == normalizers.id) {
      return absl::OkStatus();
    }
    normalizers_id_ = normalizers.id;
    std::copy_n(normalizers.values.data(), plan_.normalizers.values.size(),
                host_.normalizers);
    return device_.runtime().CopyToDevice(stream().get(), normalizers_.get(),
                                          host_.normalizers, NormalizerBytes());
  }

  ResidentModel& model_;
  const Plan& plan_;
  Device& device_;
  std::unique_ptr<Queue> queue_;
  MappedMemory mapped_;
  Staging host_;
  Memory normalizers_;
  std::optional<uint64_t> normalizers_id_;  // Of the values in normalizers_.
  Memory arena_;
  Memory row_infos_;
  Memory live_rows_;
  KernelArgs args_;
  std::vector<CapturedGraph> graphs_;  // By bucket; null where there is none.

  Batch batch_;
  int64_t done_ = 0;  // Rows of batch_ whose results have been handed back.
  int piece_ = 0;     // Rows on the device now.
};

}  // namespace

absl::StatusOr<std::unique_ptr<Lane>> NewCudaLane(ResidentModel& model) {
  auto lane = std::make_unique<CudaLane>(model);
  RETURN_IF_ERROR(lane->Initialize());
  return lane;
}

}  // namespace reflexd::cuda
