#include "core/cuda/device.h"

#include <vector>

#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd::cuda {
namespace {

// Training queues whole passes and yields to steps, and a library may load or
// compile code, so these get this many times a step's patience.
constexpr double kSlowWorkFactor = 12;
// Each of this many multiply-adds earns a stream a step's patience once more.
// Our slowest kernel on the slowest GPU should need a fraction of that.
constexpr double kWorkPerPatience = 1e11;

// Keeps its address, so that a leak checker knows that this is meant.
void KeepForEver(const void* resource) {
  static Mutex mutex;
  static auto* const kKept = new std::vector<const void*>;
  const MutexLock lock(mutex);
  kKept->push_back(resource);
}

}  // namespace

Device::~Device() {
  if (hung_) KeepForEver(runtime_.release());
}

absl::Status Device::Check(const absl::Status& status) {
  if (status.ok()) return status;
  runtime_->ClearError();
  RETURN_IF_ERROR(health());
  if (Watched([&] { return runtime_->Probe(); }).ok()) return status;
  return Fail(status.message());
}

absl::Status Device::Fail(absl::string_view cause) {
  const MutexLock lock(mutex_);
  failure_.Update(absl::UnavailableError(absl::StrFormat(
      "%s has failed and stays unusable until the server restarts: %s",
      runtime_->info().description, cause)));
  failed_ = true;
  return failure_;
}

absl::Status Device::Hang(const char* what, double seconds) {
  absl::Status failure = Fail(absl::StrFormat(
      "it hangs, as %s did not finish within %.0f s", what, seconds));
  hung_ = true;
  return failure;
}

absl::Status Device::health() const {
  if (!failed_) return absl::OkStatus();
  const MutexLock lock(mutex_);
  return failure_;
}

absl::Status Device::Inspect() {
  const std::chrono::duration<double> limit(kSlowWorkFactor *
                                            options_.hang_seconds);
  const bool stuck = [&] {
    const MutexLock lock(mutex_);
    return !watched_.empty() &&
           std::chrono::steady_clock::now() - *watched_.begin() >= limit;
  }();
  return stuck ? Hang("a call to its driver or a library", limit.count())
               : health();
}

absl::Status Device::Watched(absl::FunctionRef<absl::Status()> calls) {
  const auto entry = [&] {
    const MutexLock lock(mutex_);
    return watched_.insert(std::chrono::steady_clock::now());
  }();
  absl::Status status = calls();
  const MutexLock lock(mutex_);
  watched_.erase(entry);
  return status;
}

void Device::Release(const void* resource, absl::FunctionRef<void()> release) {
  if (hung_) return KeepForEver(resource);
  Watched([&] {
    release();
    return absl::OkStatus();
  }).IgnoreError();
}

void Device::ReleaseExclusively(const void* resource,
                                absl::FunctionRef<void()> release) {
  if (hung_) return KeepForEver(resource);  // A stuck thread may have the lock.
  const MutexLock lock(capture_mutex_);
  Release(resource, release);
}

absl::StatusOr<Memory> Device::Allocate(int64_t bytes, ByteCount& held) {
  RETURN_IF_ERROR(health());
  absl::StatusOr<void*> address;
  const absl::Status status = Check(
      Watched([&] { return (address = runtime_->Allocate(bytes)).status(); }));
  if (absl::IsResourceExhausted(status)) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "%s is out of memory for %s more; close sessions, unload a model or "
        "use the device 'cpu'",
        runtime_->info().description, FormatBytes(bytes)));
  }
  RETURN_IF_ERROR(status);
  held += bytes;
  return Memory(*address, [this, bytes, &held](void* memory) {
    Release(memory, [&] { runtime_->Free(memory); });
    held -= bytes;
  });
}

absl::StatusOr<MappedMemory> Device::AllocateMapped(int64_t bytes) {
  absl::StatusOr<Mapping> mapping;
  RETURN_IF_ERROR(
      Within(absl::StrFormat("pinning %s of host memory", FormatBytes(bytes)),
             Exclusively([&] {
               return (mapping = runtime_->AllocateMapped(bytes)).status();
             })));
  const auto free = [this, mapping = *mapping](void* host) {
    ReleaseExclusively(host, [&] { runtime_->FreeMapped(mapping); });
  };
  return MappedMemory{{mapping->host, free}, mapping->device};
}

absl::StatusOr<Stream> Device::NewStream(Urgency urgency, double work) {
  RETURN_IF_ERROR(health());
  const absl::StatusOr<StreamHandle> stream = runtime_->CreateStream(urgency);
  RETURN_IF_ERROR(Check(stream.status()));
  const auto destroy = [this](StreamHandle done) {
    Release(done, [&] { runtime_->DestroyStream(done); });
  };
  const double factor = urgency == Urgency::kServing ? 1 : kSlowWorkFactor;
  return Stream{{*stream, destroy},
                options_.hang_seconds * (factor + work / kWorkPerPatience)};
}

absl::StatusOr<Owned<Dnn>> Device::OpenDnn(const Stream& stream) {
  ASSIGN_OR_RETURN(std::unique_ptr<Dnn> dnn, runtime_->OpenDnn(stream.get()));
  return Owned<Dnn>(dnn.release(), [this](Dnn* done) {
    ReleaseExclusively(done, [&] { delete done; });
  });
}

// Both copies wait first, since the driver would do so without a limit.
absl::Status Device::Write(const Stream& stream, void* to, const void* from,
                           int64_t bytes) {
  RETURN_IF_ERROR(Wait(stream));
  return Wait(stream, Watched([&] {
                return runtime_->CopyToDevice(stream.get(), to, from, bytes);
              }));
}

absl::Status Device::Read(const Stream& stream, void* to, const void* from,
                          int64_t bytes) {
  RETURN_IF_ERROR(Wait(stream));
  return Wait(stream, Watched([&] {
                return runtime_->CopyToHost(stream.get(), to, from, bytes);
              }));
}

absl::Status Device::Wait(const Stream& stream, absl::Status enqueued) {
  if (hung_) return health();
  const absl::Status waited =
      runtime_->Synchronize(stream.get(), stream.patience);
  if (absl::IsDeadlineExceeded(waited)) return Hang("work", stream.patience);
  enqueued.Update(waited);
  return Check(enqueued);
}

absl::Status Device::Exclusively(absl::FunctionRef<absl::Status()> calls) {
  RETURN_IF_ERROR(health());  // A stuck thread may have the lock.
  const MutexLock lock(capture_mutex_);
  RETURN_IF_ERROR(health());
  return Check(Watched(calls));
}

absl::StatusOr<CapturedGraph> Device::Capture(
    const Stream& stream, absl::FunctionRef<absl::Status()> enqueue) {
  CapturedGraph graph(nullptr, [this](GraphHandle done) {
    Release(done, [&] { runtime_->DestroyGraph(done); });
  });
  RETURN_IF_ERROR(Exclusively([&] {
    RETURN_IF_ERROR(runtime_->BeginCapture(stream.get()));
    absl::Status status = enqueue();
    const absl::StatusOr<GraphHandle> handle =
        runtime_->EndCapture(stream.get());
    graph.reset(handle.value_or(nullptr));
    status.Update(handle.status());
    return status;
  }));
  return graph;
}

}  // namespace reflexd::cuda
