#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>

#include "core/cuda/device.h"
#include "core/cuda/notices.h"
#include "core/cuda/scratch.h"
#include "core/plan/backend.h"

namespace reflexd::cuda {

// A stream, with what the libraries need to work on it. Used by one thread at a
// time. A library call may load code or allocate the first time that it is
// made, so it belongs under Device::Exclusively or Device::Capture.
class Queue {
 public:
  // All three must outlive it.
  static absl::StatusOr<std::unique_ptr<Queue>> Create(
      Device& device, ByteCount& held, Notices& notices,
      Urgency urgency = Urgency::kServing);

  Runtime& runtime() const { return device_.runtime(); }
  const Stream& stream() const { return stream_; }
  Scratch& workspace() { return workspace_; }
  // Loads cuDNN at the first call.
  absl::StatusOr<Dnn*> dnn();

  // A kGrid or kLibrary instruction, for `args.rows` rows. The result is not
  // yet checked by the device.
  absl::Status Enqueue(const Instruction& op, Precision precision,
                       const KernelArgs& args);

 private:
  struct Choice {
    int algorithm = 0;
    int64_t workspace_bytes = 0;
  };

  Queue(Device& device, ByteCount& held, Notices& notices)
      : device_(device), notices_(notices), workspace_(device, held) {}

  absl::Status Spread(const Instruction& op, const KernelArgs& args);
  absl::Status Multiply(const Instruction& op, Precision rounding,
                        const KernelArgs& args);
  absl::Status Convolve(const Instruction& op, bool tf32,
                        const KernelArgs& args);
  absl::StatusOr<Choice> Choose(const ConvolutionProblem& problem);
  absl::Status Pool(const Instruction& op, const KernelArgs& args);
  absl::Status Attend(const Instruction& op, const KernelArgs& args);

  Device& device_;
  Notices& notices_;
  Stream stream_;
  Owned<Dnn> dnn_;
  Scratch workspace_;
  // Empty where cuDNN has declined, like the pools in the set.
  std::map<ConvolutionProblem, std::optional<Choice>> choices_;
  std::set<PoolProblem> declined_pools_;
};

// One instruction for `args.rows` rows, over the whole GPU.
KernelLaunch SpreadLaunch(const Instruction& op, const KernelArgs& args,
                          const DeviceInfo& device);

// Packed [n, h, w, c].
TensorDescriptor Nhwc(int64_t n, int64_t h, int64_t w, int64_t c);

}  // namespace reflexd::cuda
