#pragma once

#include <memory>
#include <utility>

#include "core/cuda/dnn_plans.h"
#include "core/cuda/notices.h"
#include "core/cuda/scratch.h"
#include "core/plan/backend.h"

namespace reflexd::cuda {

// A stream, with what the libraries need to work on it. Used by one thread at a
// time. A library call may load code or allocate the first time that it is
// made, so it belongs under Device::Exclusively, and later under that or
// Device::Capture.
class Queue {
 public:
  // The first three must outlive it.
  Queue(Device& device, ByteCount& held, Notices& notices, Stream stream,
        std::shared_ptr<DnnPlans> plans)
      : device_(device),
        notices_(notices),
        stream_(std::move(stream)),
        plans_(std::move(plans)),
        workspace_(device, held) {}
  ~Queue();

  const Device& device() const { return device_; }
  Runtime& runtime() const { return device_.runtime(); }
  const Stream& stream() const { return stream_; }
  Scratch& workspace() { return workspace_; }
  // Loads cuDNN at the first call.
  absl::StatusOr<Dnn*> dnn();

  // A kGrid or kLibrary instruction, for `args.rows` rows. The result is not
  // yet checked by the device.
  absl::Status Enqueue(const Instruction& op, Precision precision,
                       const KernelArgs& args);
  absl::Status Update(const WeightUpdate& update);

 private:
  absl::Status Spread(const Instruction& op, const KernelArgs& args);
  absl::Status Multiply(const Instruction& op, Precision rounding,
                        const KernelArgs& args);
  absl::Status Convolve(const Instruction& op, bool tf32,
                        const KernelArgs& args);
  absl::Status Pool(const Instruction& op, const KernelArgs& args);
  absl::Status Attend(const Instruction& op, const KernelArgs& args);

  Device& device_;
  Notices& notices_;
  const Stream stream_;
  const std::shared_ptr<DnnPlans> plans_;
  bool used_dnn_ = false;
  Scratch workspace_;
};

// One instruction for `args.rows` rows, over the whole GPU.
KernelLaunch SpreadLaunch(const Instruction& op, const KernelArgs& args,
                          const DeviceInfo& device);

// Packed [n, h, w, c].
TensorDescriptor Nhwc(int64_t n, int64_t h, int64_t w, int64_t c);

}  // namespace reflexd::cuda
