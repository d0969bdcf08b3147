#pragma once

#include <map>
#include <memory>

#include "absl/functional/function_ref.h"
#include "core/cuda/assembler.h"
#include "core/cuda/queue.h"

namespace reflexd::cuda {

// Runs primitives on operands in device memory, one launch after another or as
// a recorded graph. The engine is made of it. Used by one thread at a time; all
// results have been through Device::Check.
class Runner {
 public:
  // Both must outlive it.
  static absl::StatusOr<std::unique_ptr<Runner>> Create(Device& device,
                                                        Notices& notices);
  ~Runner();

  // Not zeroed. Wait before letting go of it, and do so before the runner goes.
  absl::StatusOr<Memory> Allocate(int64_t floats);
  absl::Status Write(absl::Span<const float> from, float* to);
  absl::Status Read(const float* from, absl::Span<float> to);
  absl::Status Copy(const float* from, int64_t floats, float* to);
  absl::Status Zero(float* to, int64_t floats);
  absl::Status Wait();

  // Of products and convolutions. Their operands stay fp32 in memory.
  void set_precision(Precision precision) { precision_ = precision; }
  Precision precision() const { return precision_; }
  const CudaOptions& options() const { return device_.options(); }

  absl::Status Run(const ops::Primitive& primitive,
                   const ops::Invocation& call);
  absl::Status Update(const WeightUpdate& update);
  // As Engine::Repeat. A routine is recorded after its second run.
  absl::Status Repeat(const Routine& routine, uint64_t key,
                      absl::FunctionRef<absl::Status()> calls);
  // Drops all recordings, before memory that they may use is freed.
  absl::Status Forget();
  // By cuDNN's fused kernel, from q, k and v.
  absl::Status Attend(const AttentionShape& shape, const ops::Invocation& call);
  // For calls to cuDNN that no instruction stands for.
  absl::Status WithDnn(absl::FunctionRef<absl::Status(Dnn&)> calls);

 private:
  using Assemble = absl::FunctionRef<absl::Status(
      Assembler&, Assembler::Operands in, Assembler::Operands out)>;

  struct Recording {
    int runs = 0;
    CapturedGraph graph;
    bool draws_noise = false;
  };

  Runner(Device& device, Notices& notices)
      : device_(device),
        notices_(notices),
        values_(device, held_),
        aligned_(device, held_) {}

  // Makes calls that enqueue work. Within a capture, which has the device's
  // lock and checks the result, it only makes them.
  absl::Status Submit(bool to_library, absl::FunctionRef<absl::Status()> calls);
  absl::Status Record(Recording& recording,
                      absl::FunctionRef<absl::Status()> calls);
  absl::Status RunInstructions(const ops::Invocation& call, Assemble assemble);
  absl::Status RunAligned(const ops::Primitive& primitive,
                          const ops::Invocation& call);
  absl::Status RunInPlace(const ops::Primitive& primitive,
                          const ops::Invocation& call);

  Device& device_;
  Notices& notices_;
  Precision precision_ = Precision::kFp32;
  ByteCount held_ = 0;
  std::unique_ptr<Queue> queue_;
  Scratch values_;   // Between a primitive's instructions.
  Scratch aligned_;  // Copies of the operands that cuDNN cannot take in place.
  Memory noise_key_;
  std::map<Routine, Recording> recordings_;
  Recording* capturing_ = nullptr;
  int64_t submitted_ = 0;
};

// Floats, rounded up so that what follows is aligned for every library.
constexpr int64_t AlignedSize(int64_t floats) {
  constexpr int64_t kStep = kDeviceAlignment / sizeof(float);
  return (floats + kStep - 1) / kStep * kStep;
}

}  // namespace reflexd::cuda
