#pragma once

#include <memory>

#include "absl/functional/function_ref.h"
#include "core/cuda/assembler.h"
#include "core/cuda/queue.h"

namespace reflexd::cuda {

// Runs primitives one launch after another, on operands in device memory. The
// engine is made of it. Used by one thread at a time; all results have been
// through Device::Check.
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

  absl::Status Run(const ops::Primitive& primitive,
                   const ops::Invocation& call);
  // By cuDNN's fused kernel, from q, k and v.
  absl::Status Attend(const AttentionShape& shape, const ops::Invocation& call);
  // For calls to cuDNN that no instruction stands for.
  absl::Status WithDnn(absl::FunctionRef<absl::Status(Dnn&)> calls);

 private:
  using Assemble = absl::FunctionRef<absl::Status(
      Assembler&, Assembler::Operands in, Assembler::Operands out)>;

  explicit Runner(Device& device)
      : device_(device), values_(device, held_), aligned_(device, held_) {}

  absl::Status RunInstructions(const ops::Invocation& call, Assemble assemble);
  absl::Status RunAligned(const ops::Primitive& primitive,
                          const ops::Invocation& call);
  absl::Status RunInPlace(const ops::Primitive& primitive,
                          const ops::Invocation& call);

  Device& device_;
  Precision precision_ = Precision::kFp32;
  ByteCount held_ = 0;
  std::unique_ptr<Queue> queue_;
  Scratch values_;   // Between a primitive's instructions.
  Scratch aligned_;  // Copies of the operands that cuDNN cannot take in place.
};

// Floats, rounded up so that what follows is aligned for every library.
constexpr int64_t AlignedSize(int64_t floats) {
  constexpr int64_t kStep = kDeviceAlignment / sizeof(float);
  return (floats + kStep - 1) / kStep * kStep;
}

}  // namespace reflexd::cuda
