#include "core/cuda/nvidia_runtime.h"

#include <cuda_runtime_api.h>

#include <chrono>
#include <thread>
#include <utility>

#include "core/base/mutex.h"
#include "core/base/status.h"
#include "core/cuda/cublas_lt.h"
#include "core/cuda/kernels.h"
#include "core/cuda/open_cudnn.h"

namespace reflexd::cuda {
namespace {

// Every thread starts with this one current, so none has to select it.
constexpr int kDevice = 0;
constexpr int kOldestArchitecture = 75;
// A wait spins for this long, since waking takes longer than a small step, and
// then sleeps between looks.
constexpr std::chrono::milliseconds kSpinTime(20);
constexpr std::chrono::microseconds kSleepTime(200);

absl::Status Check(const char* call, cudaError_t error) {
  if (error == cudaSuccess) return absl::OkStatus();
  return {error == cudaErrorMemoryAllocation
              ? absl::StatusCode::kResourceExhausted
              : absl::StatusCode::kInternal,
          absl::StrFormat("%s: %s (%s)", call, cudaGetErrorString(error),
                          cudaGetErrorName(error))};
}

#define CALL(function, ...) Check(#function, function(__VA_ARGS__))

// For releasing: the next step reports a lost context.
void Ignore(cudaError_t error) {
  if (error != cudaSuccess) cudaGetLastError();
}

cudaStream_t Native(StreamHandle stream) {
  return reinterpret_cast<cudaStream_t>(stream);
}
cudaGraphExec_t Native(GraphHandle graph) {
  return reinterpret_cast<cudaGraphExec_t>(graph);
}

absl::Status FindDevice() {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) {
    return absl::UnavailableError(
        "no NVIDIA driver was found (libcuda.so.1); install one, and start a "
        "container with --gpus all");
  }
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error == cudaErrorNoDevice || error == cudaErrorStubLibrary ||
      (error == cudaSuccess && count == 0)) {
    return absl::UnavailableError(
        "the NVIDIA driver shows no GPU; check nvidia-smi and "
        "CUDA_VISIBLE_DEVICES");
  }
  if (error == cudaErrorInsufficientDriver) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the NVIDIA driver is for CUDA %d.%d, and this build needs CUDA %d; "
        "update the driver, or build with an older toolkit",
        driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000));
  }
  if (error == cudaErrorSystemDriverMismatch ||
      error == cudaErrorCompatNotSupportedOnDevice) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the NVIDIA driver's library does not match its kernel module (%s); "
        "reboot after a driver's update, and keep CUDA's compat folder out of "
        "LD_LIBRARY_PATH",
        cudaGetErrorName(error)));
  }
  return Check("cudaGetDeviceCount", error);
}

class NvidiaRuntime final : public Runtime {
 public:
  ~NvidiaRuntime() override {
    if (memory_stream_ != nullptr) Ignore(cudaStreamDestroy(memory_stream_));
  }

  absl::Status Initialize() {
    RETURN_IF_ERROR(FindDevice());
    cudaDeviceProp device{};
    RETURN_IF_ERROR(CALL(cudaGetDeviceProperties, &device, kDevice));
    info_ = {absl::StrFormat("cuda:%d (%s)", kDevice, device.name),
             device.multiProcessorCount, 10 * device.major + device.minor};
    if (info_.architecture < kOldestArchitecture ||
        device.canMapHostMemory == 0) {
      return absl::FailedPreconditionError(absl::StrFormat(
          "%s has compute capability %d.%d; the backend needs %d.%d or later, "
          "with mapped host memory",
          info_.description, device.major, device.minor,
          kOldestArchitecture / 10, kOldestArchitecture % 10));
    }
    has_pools_ = device.memoryPoolsSupported != 0;
    // Waking a sleeping thread takes longer than a small step.
    Ignore(cudaSetDeviceFlags(cudaDeviceScheduleSpin | cudaDeviceMapHost));
    RETURN_IF_ERROR(CALL(cudaSetDevice, kDevice));
    // CUDA loads a kernel at its first use, which would otherwise be a step.
    for (const Kernel kernel :
         {Kernel::kFused, Kernel::kSegment, Kernel::kSpread, Kernel::kUpdate}) {
      cudaFuncAttributes attributes{};
      RETURN_IF_ERROR(Within(
          absl::StrFormat("loading the kernels for sm_%d%d", device.major,
                          device.minor),
          CALL(cudaFuncGetAttributes, &attributes, KernelAddress(kernel))));
    }
    return CALL(cudaStreamCreateWithFlags, &memory_stream_,
                cudaStreamNonBlocking);
  }

  const DeviceInfo& info() const override { return info_; }
  void ClearError() override { cudaGetLastError(); }
  absl::Status Probe() override {
    return CALL(cudaStreamSynchronize, memory_stream_);
  }

  absl::StatusOr<void*> Allocate(int64_t bytes) override {
    void* address = nullptr;
    RETURN_IF_ERROR(has_pools_
                        ? CALL(cudaMallocAsync, &address, bytes, memory_stream_)
                        : CALL(cudaMalloc, &address, bytes));
    RETURN_IF_ERROR(CALL(cudaStreamSynchronize, memory_stream_));
    return address;
  }

  void Free(void* address) override {
    Ignore(has_pools_ ? cudaFreeAsync(address, memory_stream_)
                      : cudaFree(address));
    // This is also when the pool hands unused memory back to the driver.
    Ignore(cudaStreamSynchronize(memory_stream_));
  }

  absl::StatusOr<Mapping> AllocateMapped(int64_t bytes) override {
    Mapping mapping;
    RETURN_IF_ERROR(
        CALL(cudaHostAlloc, &mapping.host, bytes, cudaHostAllocMapped));
    const absl::Status status =
        CALL(cudaHostGetDevicePointer, &mapping.device, mapping.host, 0);
    if (status.ok()) return mapping;
    FreeMapped(mapping);
    return status;
  }

  void FreeMapped(Mapping mapping) override {
    Ignore(cudaFreeHost(mapping.host));
  }

  absl::StatusOr<StreamHandle> CreateStream(Urgency urgency) override {
    int least = 0;
    int greatest = 0;
    RETURN_IF_ERROR(CALL(cudaDeviceGetStreamPriorityRange, &least, &greatest));
    cudaStream_t stream = nullptr;
    RETURN_IF_ERROR(CALL(cudaStreamCreateWithPriority, &stream,
                         cudaStreamNonBlocking,
                         urgency == Urgency::kServing ? greatest : least));
    return reinterpret_cast<StreamHandle>(stream);
  }

  void DestroyStream(StreamHandle stream) override {
    Ignore(cudaStreamDestroy(Native(stream)));
  }

  absl::Status Synchronize(StreamHandle stream, double seconds) override {
    const auto start = std::chrono::steady_clock::now();
    // The clock is read before each look, so that a thread that was stopped for
    // long does not take that for a hang.
    for (std::chrono::duration<double> waited{};;
         waited = std::chrono::steady_clock::now() - start) {
      const cudaError_t state = cudaStreamQuery(Native(stream));
      if (state != cudaErrorNotReady) return Check("cudaStreamQuery", state);
      cudaGetLastError();
      if (waited.count() > seconds) {
        return absl::DeadlineExceededError("the stream is still busy");
      }
      if (waited > kSpinTime) std::this_thread::sleep_for(kSleepTime);
    }
  }

  absl::Status CopyToDevice(StreamHandle stream, void* to, const void* from,
                            int64_t bytes) override {
    return CALL(cudaMemcpyAsync, to, from, bytes, cudaMemcpyHostToDevice,
                Native(stream));
  }

  absl::Status CopyToHost(StreamHandle stream, void* to, const void* from,
                          int64_t bytes) override {
    return CALL(cudaMemcpyAsync, to, from, bytes, cudaMemcpyDeviceToHost,
                Native(stream));
  }

  absl::Status CopyOnDevice(StreamHandle stream, void* to, const void* from,
                            int64_t bytes) override {
    return CALL(cudaMemcpyAsync, to, from, bytes, cudaMemcpyDeviceToDevice,
                Native(stream));
  }

  absl::Status Zero(StreamHandle stream, void* address,
                    int64_t bytes) override {
    return CALL(cudaMemsetAsync, address, 0, bytes, Native(stream));
  }

  absl::Status Launch(StreamHandle stream,
                      const KernelLaunch& launch) override {
    void* arguments[] = {const_cast<KernelArgs*>(&launch.args),
                         const_cast<Instruction*>(&launch.op)};
    if (launch.kernel == Kernel::kUpdate) {
      arguments[0] = const_cast<WeightUpdate*>(&launch.update);
    }
    return CALL(cudaLaunchKernel, KernelAddress(launch.kernel),
                dim3(launch.blocks), dim3(launch.threads), arguments,
                launch.shared_bytes, Native(stream));
  }

  absl::Status Matmul(StreamHandle stream, const MatmulCall& call) override {
    ASSIGN_OR_RETURN(const CublasLt* library, LoadCublasLt());
    return library->Matmul(Native(stream), call);
  }

  absl::StatusOr<std::unique_ptr<Dnn>> OpenDnn(StreamHandle stream) override {
    // cuDNN uses it too, and does not look in as many places.
    RETURN_IF_ERROR(LoadCublasLt().status());
    return OpenCudnn(Native(stream));
  }

  absl::Status BeginCapture(StreamHandle stream) override {
    return CALL(cudaStreamBeginCapture, Native(stream),
                cudaStreamCaptureModeThreadLocal);
  }

  absl::StatusOr<GraphHandle> EndCapture(StreamHandle stream) override {
    cudaGraph_t graph = nullptr;
    RETURN_IF_ERROR(CALL(cudaStreamEndCapture, Native(stream), &graph));
    cudaGraphExec_t instance = nullptr;
    const absl::Status status =
        CALL(cudaGraphInstantiateWithFlags, &instance, graph, 0);
    Ignore(cudaGraphDestroy(graph));
    RETURN_IF_ERROR(status);
    return reinterpret_cast<GraphHandle>(instance);
  }

  absl::Status LaunchGraph(StreamHandle stream, GraphHandle graph) override {
    return CALL(cudaGraphLaunch, Native(graph), Native(stream));
  }

  void DestroyGraph(GraphHandle graph) override {
    Ignore(cudaGraphExecDestroy(Native(graph)));
  }

 private:
  absl::StatusOr<const CublasLt*> LoadCublasLt() {
    const MutexLock lock(mutex_);
    if (cublas_lt_ == nullptr) {
      ASSIGN_OR_RETURN(cublas_lt_, CublasLt::Load());
    }
    return cublas_lt_.get();
  }

  DeviceInfo info_;
  bool has_pools_ = false;
  cudaStream_t memory_stream_ = nullptr;  // Allocates and frees; runs nothing.
  Mutex mutex_;
  std::unique_ptr<CublasLt> cublas_lt_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::StatusOr<std::unique_ptr<Runtime>> OpenNvidiaRuntime() {
  auto runtime = std::make_unique<NvidiaRuntime>();
  RETURN_IF_ERROR(runtime->Initialize());
  return runtime;
}

}  // namespace reflexd::cuda
