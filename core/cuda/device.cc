#include "core/cuda/device.h"

#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd::cuda {

absl::Status Device::Check(const absl::Status& status) {
  if (status.ok()) return status;
  runtime_->ClearError();
  if (runtime_->Probe().ok()) return status;
  const MutexLock lock(mutex_);
  if (failure_.ok()) {
    failure_ = absl::UnavailableError(absl::StrFormat(
        "%s has failed and stays unusable until the server restarts: %s",
        runtime_->info().description, status.message()));
    failed_ = true;
  }
  return failure_;
}

absl::Status Device::health() const {
  if (!failed_) return absl::OkStatus();
  const MutexLock lock(mutex_);
  return failure_;
}

absl::StatusOr<Memory> Device::Allocate(int64_t bytes, ByteCount& held) {
  const absl::StatusOr<void*> address = runtime_->Allocate(bytes);
  const absl::Status status = Check(address.status());
  if (absl::IsResourceExhausted(status)) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "%s is out of memory for %s more; close sessions, unload a model or "
        "use the device 'cpu'",
        runtime_->info().description, FormatBytes(bytes)));
  }
  RETURN_IF_ERROR(status);
  held += bytes;
  return Memory(*address, [this, bytes, &held](void* memory) {
    runtime_->Free(memory);
    held -= bytes;
  });
}

absl::StatusOr<MappedMemory> Device::AllocateMapped(int64_t bytes) {
  const MutexLock lock(capture_mutex_);
  const absl::StatusOr<Mapping> mapping = runtime_->AllocateMapped(bytes);
  RETURN_IF_ERROR(
      Within(absl::StrFormat("pinning %s of host memory", FormatBytes(bytes)),
             Check(mapping.status())));
  const auto free = [this, mapping = *mapping](void*) {
    const MutexLock lock(capture_mutex_);
    runtime_->FreeMapped(mapping);
  };
  return MappedMemory{{mapping->host, free}, mapping->device};
}

absl::StatusOr<Stream> Device::NewStream(Urgency urgency) {
  const absl::StatusOr<StreamHandle> stream = runtime_->CreateStream(urgency);
  RETURN_IF_ERROR(Check(stream.status()));
  return Stream(*stream,
                [this](StreamHandle done) { runtime_->DestroyStream(done); });
}

absl::StatusOr<Owned<Dnn>> Device::OpenDnn(const Stream& stream) {
  ASSIGN_OR_RETURN(std::unique_ptr<Dnn> dnn, runtime_->OpenDnn(stream.get()));
  return Owned<Dnn>(dnn.release(), [this](Dnn* done) {
    const MutexLock lock(capture_mutex_);
    delete done;
  });
}

absl::Status Device::Write(const Stream& stream, void* to, const void* from,
                           int64_t bytes) {
  return Wait(stream, runtime_->CopyToDevice(stream.get(), to, from, bytes));
}

absl::Status Device::Read(const Stream& stream, void* to, const void* from,
                          int64_t bytes) {
  return Wait(stream, runtime_->CopyToHost(stream.get(), to, from, bytes));
}

absl::Status Device::Wait(const Stream& stream, absl::Status enqueued) {
  enqueued.Update(runtime_->Synchronize(stream.get()));
  return Check(enqueued);
}

absl::Status Device::Exclusively(absl::FunctionRef<absl::Status()> calls) {
  const MutexLock lock(capture_mutex_);
  return Check(calls());
}

absl::StatusOr<CapturedGraph> Device::Capture(
    const Stream& stream, absl::FunctionRef<absl::Status()> enqueue) {
  const MutexLock lock(capture_mutex_);
  RETURN_IF_ERROR(Wait(stream, enqueue()));
  RETURN_IF_ERROR(Check(runtime_->BeginCapture(stream.get())));
  absl::Status status = enqueue();
  const absl::StatusOr<GraphHandle> handle = runtime_->EndCapture(stream.get());
  CapturedGraph graph(handle.value_or(nullptr), [this](GraphHandle done) {
    runtime_->DestroyGraph(done);
  });
  status.Update(handle.status());
  RETURN_IF_ERROR(Check(status));
  return graph;
}

}  // namespace reflexd::cuda
