#pragma once

// What the CUDA tests share.

#include <memory>
#include <vector>

#include "core/cuda/cuda_backend.h"
#include "tests/cuda/emulator/emulator.h"
#include "tests/cuda/modules.h"
#include "tests/support/graphs.h"
#include "tests/support/testing.h"

namespace reflexd {

// The backend over an emulator that the test can still look at.
struct EmulatedGpu {
  // Small, because a lane runs every bucket as it is made.
  static constexpr int kMaxLaunchRows = 64;

  explicit EmulatedGpu(CudaPath path,
                       const emulator::EmulatorOptions& options = {},
                       int max_launch_rows = kMaxLaunchRows)
      : EmulatedGpu(emulator::WithoutTimeLimits({path, max_launch_rows}),
                    options) {}
  EmulatedGpu(const CudaOptions& backend_options,
              const emulator::EmulatorOptions& options) {
    auto runtime = std::make_unique<emulator::Emulator>(options);
    device = runtime.get();
    backend = cuda::NewCudaBackend(std::move(runtime), backend_options);
  }

  emulator::Emulator* device = nullptr;
  std::unique_ptr<Backend> backend;
};

// The shape of RAPTOR, behind a normalizer.
inline Graph QuadrotorShaped() {
  return Chain({22}, {{"standardize"},
                      DenseLayer(16),
                      ActivationLayer("relu"),
                      GruLayer(16),
                      DenseLayer(4)});
}

// Robots that step a model with one input and one output, each time from and to
// slots that are scattered over the slab.
class Fleet {
 public:
  Fleet(Executable& executable, int64_t rows)
      : normalizers(executable.plan().normalizers),
        from(rows, kInitialSlot),
        output(rows * executable.plan().outputs[0].size),
        finite(rows),
        input_size_(executable.plan().input_size()),
        slots_(3 * rows),
        lane_(Must(executable.NewLane())) {
    Must(executable.slab().Allocate(absl::MakeSpan(slots_)));
    Random random(rows);
    for (int64_t i = 0; i < std::ssize(slots_); ++i) {
      std::swap(slots_[i], slots_[random.Below(i + 1)]);
    }
  }

  absl::Status Start(const float* input) {
    const int64_t rows = std::ssize(from);
    input_ = {input, from.size() * input_size_};
    output_ = output.data();
    to_ = &slots_[steps_ % 2 * rows];
    return lane_->Start({rows, &input_, &output_, from.data(), to_,
                         &normalizers, finite.data(),
                         state_copies.empty() ? nullptr : state_copies.data()});
  }

  absl::Status Finish() {
    RETURN_IF_ERROR(lane_->Finish());
    from.assign(to_, to_ + from.size());
    ++steps_;
    return absl::OkStatus();
  }

  absl::Status Step(const float* input) {
    RETURN_IF_ERROR(Start(input));
    return Finish();
  }

  Normalizers normalizers;
  std::vector<Slot> from;
  std::vector<float> output;
  std::vector<uint8_t> finite;
  std::vector<float*> state_copies;

 private:
  size_t input_size_;
  std::vector<Slot> slots_;
  InputValues input_;
  float* output_ = nullptr;
  const Slot* to_ = nullptr;
  int64_t steps_ = 0;
  std::unique_ptr<Lane> lane_;
};

inline std::unique_ptr<Executable> MustCompile(
    Backend& backend, const Graph& graph,
    Precision precision = Precision::kFp32) {
  return Must(backend.Compile(Must(MakePlan(graph)), {precision}));
}

}  // namespace reflexd
