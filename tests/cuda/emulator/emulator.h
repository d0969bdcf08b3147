#pragma once

#include <cstdint>
#include <functional>
#include <set>
#include <tuple>

#include "core/base/mutex.h"
#include "core/cuda/runtime.h"
#include "core/devices/cuda_module.h"
#include "tests/cuda/emulator/host_kernels.h"

namespace reflexd::emulator {

struct EmulatorOptions {
  int multiprocessors = 4;
  HostKernels* kernels = RealKernels;
  // Asked before each allocation and each launch, from any thread.
  std::function<bool(int64_t bytes)> out_of_memory;
  std::function<bool()> hardware_fault;
  // Asked before each cuDNN call, with its name and its batch size.
  std::function<absl::Status(absl::string_view call, int batch)> dnn_refusal;
  bool attention_ignores_scale = false;
  // Asked at each wait for work. From then on no work finishes, and a wait
  // runs out at once instead of after its time.
  std::function<bool()> hangs;
  // Whether cuBLASLt's heuristics offer nothing for a product.
  std::function<bool(const cuda::MatmulCall&)> lacks_algorithm;
  bool refuses_captures = false;
  int architecture = 80;
};

struct Counters {
  // What the host has asked to run: a graph is one, like a library's call.
  int64_t Launches() const {
    return kernel_launches + graph_launches + library_calls;
  }

  int64_t allocations = 0;  // Of memory and of streams.
  int64_t live_objects = 0;
  int64_t device_bytes = 0;  // Held now.
  int64_t captures = 0;
  int64_t device_wide_waits = 0;
  int64_t kernel_launches = 0;  // Outside of graphs.
  int64_t graph_launches = 0;
  int64_t library_calls = 0;  // That enqueue work outside of graphs.
  int64_t copies = 0;         // And memsets, outside of graphs.
  int64_t waits = 0;          // For a stream that has work.
  int64_t endless_waits = 0;  // Calls that would never return from a hung GPU.
  int64_t dnn_handles = 0;
  int64_t dnn_plans = 0;  // One for each problem in each handle.
  int64_t weights_loaded = 0;
  int64_t kernels_run = 0;
  int64_t products_run = 0;
  // By cuDNN, in either direction.
  int64_t convolutions_run = 0;
  int64_t pools_run = 0;
  int64_t norms_run = 0;
  int64_t attentions_run = 0;
  int64_t recurrences_run = 0;
  int64_t bytes_to_device = 0;
  int64_t bytes_to_host = 0;
  bool error_pending = false;  // Until ClearError.
};

// So that no test depends on how slow the emulator or a sanitizer is.
inline CudaOptions WithoutTimeLimits(CudaOptions options) {
  options.hang_seconds = options.capture_seconds = 3600;
  return options;
}

// A GPU on the host, as strict as CUDA's documentation allows. Enqueued work
// runs only when its stream is waited for, on the waiting thread, and reads its
// memory then. A fault in it fails every later call, as a lost context does.
class Emulator final : public cuda::Runtime {
 public:
  explicit Emulator(EmulatorOptions options = {});

  Counters counters() const;

  const cuda::DeviceInfo& info() const override { return info_; }
  void ClearError() override;
  absl::Status Probe() override;
  absl::StatusOr<void*> Allocate(int64_t bytes) override;
  void Free(void* address) override;
  absl::StatusOr<cuda::Mapping> AllocateMapped(int64_t bytes) override;
  void FreeMapped(cuda::Mapping mapping) override;
  absl::StatusOr<cuda::StreamHandle> CreateStream(
      cuda::Urgency urgency) override;
  void DestroyStream(cuda::StreamHandle stream) override;
  absl::Status Synchronize(cuda::StreamHandle stream, double seconds) override;
  absl::Status CopyToDevice(cuda::StreamHandle stream, void* to,
                            const void* from, int64_t bytes) override;
  absl::Status CopyToHost(cuda::StreamHandle stream, void* to, const void* from,
                          int64_t bytes) override;
  absl::Status CopyOnDevice(cuda::StreamHandle stream, void* to,
                            const void* from, int64_t bytes) override;
  absl::Status Zero(cuda::StreamHandle stream, void* address,
                    int64_t bytes) override;
  absl::Status Launch(cuda::StreamHandle stream,
                      const cuda::KernelLaunch& launch) override;
  absl::Status Matmul(cuda::StreamHandle stream,
                      const cuda::MatmulCall& call) override;
  absl::StatusOr<std::unique_ptr<cuda::Dnn>> OpenDnn(
      cuda::StreamHandle stream) override;
  absl::Status BeginCapture(cuda::StreamHandle stream) override;
  absl::StatusOr<cuda::GraphHandle> EndCapture(
      cuda::StreamHandle stream) override;
  absl::Status LaunchGraph(cuda::StreamHandle stream,
                           cuda::GraphHandle graph) override;
  void DestroyGraph(cuda::GraphHandle graph) override;

 private:
  friend class EmulatedDnn;

  using Work = std::function<absl::Status()>;
  using ProductKind = std::tuple<int64_t, int64_t, int64_t, int64_t,
                                 cuda::DataType, bool, cuda::Epilogue>;
  struct Stream;
  struct Graph;

  // Notes an error, and spoils the calling thread's capture.
  absl::Status Fail(absl::Status error);
  void LoseContext(const absl::Status& cause);
  absl::Status Alive();
  // For calls that a capturing thread may not make.
  absl::Status AliveAndNotCapturing();
  void WaitForDevice();
  absl::Status Enqueue(cuda::StreamHandle stream, Work work);
  absl::Status Copy(cuda::StreamHandle stream, const void* device, void* host,
                    int64_t bytes, bool to_device);
  absl::Status RunKernel(const cuda::KernelLaunch& launch, bool backwards);
  // Counts a call unless it goes into a graph.
  void CountDirect(int64_t Counters::*counter);
  bool Hung();
  void Count(int64_t Counters::*counter, int64_t amount = 1);

  // The stream that this thread is capturing.
  static thread_local Stream* capturing_;

  const EmulatorOptions options_;
  const cuda::DeviceInfo info_;
  mutable Mutex mutex_;
  Counters counters_ ABSL_GUARDED_BY(mutex_);
  absl::Status lost_ ABSL_GUARDED_BY(mutex_);
  bool hung_ ABSL_GUARDED_BY(mutex_) = false;
  int open_captures_ ABSL_GUARDED_BY(mutex_) = 0;
  std::set<ProductKind> loaded_products_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace reflexd::emulator
