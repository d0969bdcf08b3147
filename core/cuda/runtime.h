#pragma once

// The seam between the backend and NVIDIA's libraries. Each method stands for
// the call that its comment names, with that call's rules. There are two
// implementations: nvidia_runtime.cc, and the tests' emulator.

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "core/cuda/dnn.h"
#include "core/cuda/kernel_args.h"
#include "core/plan/weight_update.h"

namespace reflexd::cuda {

// Opaque, and defined by no one: an implementation casts its own to these.
using StreamHandle = OpaqueStream*;
using GraphHandle = struct OpaqueGraph*;

// Of every allocation, and of what cuBLASLt's heuristics assume of a matrix.
inline constexpr int64_t kDeviceAlignment = 256;

// A stream's priority: the device's highest for serving, its lowest for
// training.
enum class Urgency { kServing, kYielding };

struct DeviceInfo {
  std::string description;
  int multiprocessors = 1;
  int architecture = 80;  // The compute capability, times ten.
};

// Pinned host memory, under its address on each side of the bus.
struct Mapping {
  void* host = nullptr;
  void* device = nullptr;
};

struct KernelLaunch {
  Kernel kernel = Kernel::kFused;
  int blocks = 0;
  int threads = 0;
  int shared_bytes = 0;
  KernelArgs args;
  Instruction op;       // For kSpread.
  WeightUpdate update;  // For kUpdate, instead of the two before it.
};

enum class Epilogue { kNone, kBias, kRelu, kReluBias };

// Column-major: element (i, j) of matrix b is at
// data[i + j * leading + b * batch_stride].
struct Matrix {
  void* data = nullptr;
  DataType type = DataType::kFloat;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t leading = 0;
  int64_t batch_stride = 0;
  // The bytes that the heuristics are told of. That of d holds for the bias.
  int alignment = kDeviceAlignment;
};

// d = epilogue(op(a) op(b)), summed in fp32.
struct MatmulCall {
  Matrix a;
  Matrix b;
  Matrix d;
  int64_t batch = 1;
  bool transpose_a = false;
  bool transpose_b = false;
  bool accumulate = false;  // beta is 1, and C is d.
  bool tf32 = false;
  bool bf16 = false;  // Lets fp32 factors be rounded so. Not with `tf32`.
  Epilogue epilogue = Epilogue::kNone;
  const float* bias = nullptr;  // One for each row of d.
  Workspace workspace;
};

// Thread-safe. A lack of memory is RESOURCE_EXHAUSTED. As in CUDA, an error may
// belong to earlier work, and stays with the thread until ClearError.
class Runtime {
 public:
  virtual ~Runtime() = default;

  virtual const DeviceInfo& info() const = 0;

  // cudaGetLastError.
  virtual void ClearError() = 0;
  // Waits for an idle stream, which fails only once the context is lost.
  virtual absl::Status Probe() = 0;

  // cudaMallocAsync and cudaFreeAsync, complete on return. Unlike cudaMalloc
  // and cudaFree they hold up no other stream, and so wait for none either.
  virtual absl::StatusOr<void*> Allocate(int64_t bytes) = 0;
  virtual void Free(void* address) = 0;
  // cudaHostAlloc and cudaFreeHost. They may wait for the whole device.
  virtual absl::StatusOr<Mapping> AllocateMapped(int64_t bytes) = 0;
  virtual void FreeMapped(Mapping mapping) = 0;

  // cudaStreamCreateWithPriority(cudaStreamNonBlocking), and its companions.
  virtual absl::StatusOr<StreamHandle> CreateStream(Urgency urgency) = 0;
  virtual void DestroyStream(StreamHandle stream) = 0;
  // cudaStreamQuery until the stream is idle, or DEADLINE_EXCEEDED after
  // `seconds`. cudaStreamSynchronize would wait for a hung GPU for ever.
  virtual absl::Status Synchronize(StreamHandle stream, double seconds) = 0;

  // cudaMemcpyAsync, cudaMemsetAsync and cudaLaunchKernel. A copy from or to
  // memory that is not pinned may wait for the stream's earlier work.
  virtual absl::Status CopyToDevice(StreamHandle stream, void* to,
                                    const void* from, int64_t bytes) = 0;
  virtual absl::Status CopyToHost(StreamHandle stream, void* to,
                                  const void* from, int64_t bytes) = 0;
  virtual absl::Status CopyOnDevice(StreamHandle stream, void* to,
                                    const void* from, int64_t bytes) = 0;
  virtual absl::Status Zero(StreamHandle stream, void* address,
                            int64_t bytes) = 0;
  virtual absl::Status Launch(StreamHandle stream,
                              const KernelLaunch& launch) = 0;

  // cublasLtMatmul with the first algorithm that its heuristics offer. Too slow
  // to call for a step. The first call of a kind may load code, and must
  // therefore not be captured. UNIMPLEMENTED if they offer none.
  virtual absl::Status Matmul(StreamHandle stream, const MatmulCall& call) = 0;

  // cudnnCreate and cudnnSetStream, which may wait for the whole device.
  // FAILED_PRECONDITION without cuDNN. It must not outlive its stream.
  virtual absl::StatusOr<std::unique_ptr<Dnn>> OpenDnn(StreamHandle stream) = 0;

  // cudaStreamBeginCapture(cudaStreamCaptureModeThreadLocal).
  virtual absl::Status BeginCapture(StreamHandle stream) = 0;
  // cudaStreamEndCapture and cudaGraphInstantiate. Due even after an error.
  virtual absl::StatusOr<GraphHandle> EndCapture(StreamHandle stream) = 0;
  virtual absl::Status LaunchGraph(StreamHandle stream, GraphHandle graph) = 0;
  virtual void DestroyGraph(GraphHandle graph) = 0;
};

}  // namespace reflexd::cuda
