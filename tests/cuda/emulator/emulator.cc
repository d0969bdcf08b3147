#include "tests/cuda/emulator/emulator.h"

#include <cstring>
#include <memory>
#include <utility>
#include <vector>

#include "core/base/status.h"
#include "tests/cuda/emulator/address_space.h"
#include "tests/cuda/emulator/dnn.h"
#include "tests/cuda/emulator/grid.h"
#include "tests/cuda/emulator/matmul.h"

namespace reflexd::emulator {

using cuda::GraphHandle;
using cuda::StreamHandle;

struct Emulator::Graph {
  std::vector<Work> work;
};

struct Emulator::Stream {
  static Stream& Of(StreamHandle handle) {
    return *reinterpret_cast<Stream*>(handle);
  }

  Mutex mutex;  // Held while its work runs.
  std::vector<Work> pending ABSL_GUARDED_BY(mutex);
  std::unique_ptr<Graph> capture ABSL_GUARDED_BY(mutex);
  bool capture_spoiled = false;  // Only the capturing thread uses it.
};

thread_local Emulator::Stream* Emulator::capturing_ = nullptr;

Emulator::Emulator(EmulatorOptions options)
    : options_(std::move(options)),
      info_{"cuda:0 (emulated on the CPU)", options_.multiprocessors,
            options_.architecture} {}

Counters Emulator::counters() const {
  const MutexLock lock(mutex_);
  return counters_;
}

void Emulator::Count(int64_t Counters::*counter, int64_t amount) {
  const MutexLock lock(mutex_);
  counters_.*counter += amount;
}

void Emulator::CountDirect(int64_t Counters::*counter) {
  if (capturing_ == nullptr) Count(counter);
}

bool Emulator::Hung() {
  const bool now = options_.hangs && options_.hangs();
  const MutexLock lock(mutex_);
  return hung_ |= now;
}

absl::Status Emulator::Fail(absl::Status error) {
  if (capturing_ != nullptr) capturing_->capture_spoiled = true;
  const MutexLock lock(mutex_);
  counters_.error_pending = true;
  return error;
}

void Emulator::LoseContext(const absl::Status& cause) {
  const MutexLock lock(mutex_);
  lost_.Update(cause);
}

absl::Status Emulator::Alive() {
  const absl::Status lost = [&] {
    const MutexLock lock(mutex_);
    return lost_;
  }();
  return lost.ok() ? lost : Fail(lost);
}

absl::Status Emulator::AliveAndNotCapturing() {
  if (capturing_ == nullptr) return Alive();
  return Fail(absl::InternalError("the call is not permitted while capturing"));
}

void Emulator::WaitForDevice() {
  const MutexLock lock(mutex_);
  ++counters_.device_wide_waits;
  if (hung_) ++counters_.endless_waits;
  if (open_captures_ > 0) {
    lost_.Update(absl::InternalError("the device is waited for in a capture"));
  }
}

void Emulator::ClearError() {
  const MutexLock lock(mutex_);
  counters_.error_pending = false;
}

absl::Status Emulator::Probe() { return AliveAndNotCapturing(); }

absl::StatusOr<void*> Emulator::Allocate(int64_t bytes) {
  RETURN_IF_ERROR(AliveAndNotCapturing());
  if (bytes < 1) return Fail(absl::InternalError("an allocation is empty"));
  if (options_.out_of_memory && options_.out_of_memory(bytes)) {
    return Fail(absl::ResourceExhaustedError("out of memory"));
  }
  Count(&Counters::allocations);
  Count(&Counters::live_objects);
  Count(&Counters::device_bytes, bytes);
  return NewRegion(Space::kDevice, bytes);
}

void Emulator::Free(void* address) {
  const Place place = Locate(address, 1);
  if (place.region == nullptr || place.offset != 0 || capturing_ != nullptr) {
    return LoseContext(absl::InternalError("a free is invalid"));
  }
  Count(&Counters::live_objects, -1);
  Count(&Counters::device_bytes, -place.region->bytes);
  DeleteRegion(address);
}

absl::StatusOr<cuda::Mapping> Emulator::AllocateMapped(int64_t bytes) {
  RETURN_IF_ERROR(AliveAndNotCapturing());
  if (options_.out_of_memory && options_.out_of_memory(bytes)) {
    return Fail(absl::ResourceExhaustedError("out of memory"));
  }
  WaitForDevice();
  Count(&Counters::allocations);
  Count(&Counters::live_objects);
  void* device = NewRegion(Space::kMapped, bytes);
  return cuda::Mapping{Locate(device, bytes).data(), device};
}

void Emulator::FreeMapped(cuda::Mapping mapping) {
  WaitForDevice();
  Count(&Counters::live_objects, -1);
  DeleteRegion(mapping.device);
}

absl::StatusOr<StreamHandle> Emulator::CreateStream(cuda::Urgency /*urgency*/) {
  RETURN_IF_ERROR(AliveAndNotCapturing());
  Count(&Counters::allocations);
  Count(&Counters::live_objects);
  return reinterpret_cast<StreamHandle>(new Stream);
}

void Emulator::DestroyStream(StreamHandle stream) {
  Synchronize(stream, 0).IgnoreError();  // Its work still runs.
  Count(&Counters::live_objects, -1);
  delete &Stream::Of(stream);
}

absl::Status Emulator::Synchronize(StreamHandle handle, double /*seconds*/) {
  RETURN_IF_ERROR(AliveAndNotCapturing());
  Stream& stream = Stream::Of(handle);
  const MutexLock lock(stream.mutex);
  if (stream.capture != nullptr) {
    return Fail(absl::InternalError("a capturing stream is waited for"));
  }
  if (stream.pending.empty()) return absl::OkStatus();
  Count(&Counters::waits);
  if (Hung()) return absl::DeadlineExceededError("the stream is still busy");
  for (const Work& work : std::exchange(stream.pending, {})) {
    LoseContext(work());
    RETURN_IF_ERROR(Alive());
  }
  return absl::OkStatus();
}

absl::Status Emulator::Enqueue(StreamHandle handle, Work work) {
  RETURN_IF_ERROR(Alive());
  Stream& stream = Stream::Of(handle);
  const MutexLock lock(stream.mutex);
  (stream.capture != nullptr ? stream.capture->work : stream.pending)
      .push_back(std::move(work));
  return absl::OkStatus();
}

absl::Status Emulator::Copy(StreamHandle stream, const void* device, void* host,
                            int64_t bytes, bool to_device) {
  if (Locate(device, bytes).region == nullptr || IsDeviceAddress(host)) {
    return Fail(absl::InternalError("a copy has an invalid argument"));
  }
  CountDirect(&Counters::copies);
  // Memory that is not pinned makes the call wait for the stream.
  if (!to_device) {
    Stream& busy = Stream::Of(stream);
    const MutexLock lock(busy.mutex);
    if (!busy.pending.empty() && Hung()) Count(&Counters::endless_waits);
  }
  return Enqueue(stream, [=, this] {
    const Place place = Locate(device, bytes);
    if (place.region == nullptr) {
      return absl::InternalError("a copy's memory was freed before it ran");
    }
    std::memcpy(to_device ? place.data() : host,
                to_device ? host : place.data(), bytes);
    Count(to_device ? &Counters::bytes_to_device : &Counters::bytes_to_host,
          bytes);
    return absl::OkStatus();
  });
}

absl::Status Emulator::CopyToDevice(StreamHandle stream, void* to,
                                    const void* from, int64_t bytes) {
  return Copy(stream, to, const_cast<void*>(from), bytes, true);
}

absl::Status Emulator::CopyToHost(StreamHandle stream, void* to,
                                  const void* from, int64_t bytes) {
  return Copy(stream, from, to, bytes, false);
}

absl::Status Emulator::CopyOnDevice(StreamHandle stream, void* to,
                                    const void* from, int64_t bytes) {
  const std::vector<Use> uses = {{to, bytes, true}, {from, bytes}};
  if (bytes < 1 || AnyOverlap(uses)) {
    return Fail(absl::InternalError("a copy has an invalid argument"));
  }
  CountDirect(&Counters::copies);
  return Enqueue(stream, [=] {
    if (!AllInDeviceMemory(uses))
      return absl::InternalError("a copy is out of bounds");
    std::memcpy(OnHost(to), OnHost(from), bytes);
    return absl::OkStatus();
  });
}

absl::Status Emulator::Zero(StreamHandle stream, void* address, int64_t bytes) {
  CountDirect(&Counters::copies);
  return Enqueue(stream, [=] {
    const Place place = Locate(address, bytes);
    if (place.region == nullptr) {
      return absl::InternalError("a memset is out of bounds");
    }
    std::memset(place.data(), 0, bytes);
    return absl::OkStatus();
  });
}

absl::Status Emulator::Launch(StreamHandle stream,
                              const cuda::KernelLaunch& launch) {
  if (launch.blocks < 1 || launch.threads < 1 ||
      launch.threads > cuda::kMaxBlockThreads ||
      launch.threads % cuda::kWarpSize != 0 ||
      launch.shared_bytes > cuda::kMaxSharedBytes) {
    return Fail(absl::InternalError("a launch's configuration is invalid"));
  }
  bool backwards = false;
  if (capturing_ == nullptr) {
    const MutexLock lock(mutex_);
    backwards = counters_.kernel_launches++ % 2 == 1;
  }
  // The order flips from launch to launch, and from one run of a graph to the
  // next.
  return Enqueue(stream, [=, this, flipped = std::make_shared<bool>()] {
    return RunKernel(launch, backwards != std::exchange(*flipped, !*flipped));
  });
}

absl::Status Emulator::RunKernel(const cuda::KernelLaunch& launch,
                                 bool backwards) {
  if (options_.hardware_fault && options_.hardware_fault()) {
    return absl::InternalError("uncorrectable ECC error (injected)");
  }
  const GridResult result =
      RunGrid({launch.blocks, launch.threads, launch.shared_bytes, backwards},
              [&] { options_.kernels(launch); });
  Count(&Counters::kernels_run);
  Count(&Counters::weights_loaded, result.weights_loaded);
  Count(&Counters::bytes_to_device, result.mapped_bytes_read);
  Count(&Counters::bytes_to_host, result.mapped_bytes_written);
  return result.status;
}

absl::Status Emulator::Matmul(StreamHandle stream,
                              const cuda::MatmulCall& call) {
  if (absl::Status status = CheckMatmul(call); !status.ok()) {
    return Fail(std::move(status));
  }
  if (options_.lacks_algorithm && options_.lacks_algorithm(call)) {
    return absl::UnimplementedError("cuBLASLt has no algorithm for it");
  }
  CountDirect(&Counters::library_calls);
  const bool first = [&] {
    const MutexLock lock(mutex_);
    return loaded_products_
        .emplace(call.d.rows, call.d.columns, call.b.rows, call.batch,
                 call.a.type, call.tf32, call.epilogue)
        .second;
  }();
  if (first) {
    RETURN_IF_ERROR(AliveAndNotCapturing());
    WaitForDevice();  // To load its code.
  }
  return Enqueue(stream, [=, this] {
    Count(&Counters::products_run);
    return RunMatmul(call);
  });
}

absl::StatusOr<std::unique_ptr<cuda::Dnn>> Emulator::OpenDnn(
    StreamHandle stream) {
  RETURN_IF_ERROR(AliveAndNotCapturing());
  if (options_.dnn_refusal)
    RETURN_IF_ERROR(options_.dnn_refusal("cudnnCreate", 0));
  return std::make_unique<EmulatedDnn>(*this, stream);
}

absl::Status Emulator::BeginCapture(StreamHandle handle) {
  RETURN_IF_ERROR(AliveAndNotCapturing());
  Stream& stream = Stream::Of(handle);
  const MutexLock stream_lock(stream.mutex);
  stream.capture = std::make_unique<Graph>();
  stream.capture_spoiled = false;
  capturing_ = &stream;
  const MutexLock lock(mutex_);
  ++counters_.captures;
  ++open_captures_;
  return absl::OkStatus();
}

absl::StatusOr<GraphHandle> Emulator::EndCapture(StreamHandle handle) {
  Stream& stream = Stream::Of(handle);
  if (capturing_ != &stream) {
    return Fail(absl::InternalError("this thread did not begin that capture"));
  }
  capturing_ = nullptr;
  const MutexLock stream_lock(stream.mutex);
  std::unique_ptr<Graph> graph = std::move(stream.capture);
  {
    const MutexLock lock(mutex_);
    --open_captures_;
  }
  if (stream.capture_spoiled || options_.refuses_captures) {
    return Fail(absl::InternalError("an earlier error spoiled the capture"));
  }
  Count(&Counters::live_objects);
  return reinterpret_cast<GraphHandle>(graph.release());
}

absl::Status Emulator::LaunchGraph(StreamHandle stream, GraphHandle graph) {
  RETURN_IF_ERROR(AliveAndNotCapturing());
  Count(&Counters::graph_launches);
  for (const Work& work : reinterpret_cast<Graph*>(graph)->work) {
    RETURN_IF_ERROR(Enqueue(stream, work));
  }
  return absl::OkStatus();
}

void Emulator::DestroyGraph(GraphHandle graph) {
  Count(&Counters::live_objects, -1);
  delete reinterpret_cast<Graph*>(graph);
}

}  // namespace reflexd::emulator
