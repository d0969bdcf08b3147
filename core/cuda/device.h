#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>

#include "absl/functional/function_ref.h"
#include "core/base/mutex.h"
#include "core/cuda/runtime.h"

namespace reflexd::cuda {

// Gives a resource back to the Device that made it.
template <typename T>
using Owned = std::unique_ptr<T, std::function<void(T*)>>;

using Memory = Owned<void>;
using Stream = Owned<OpaqueStream>;
using CapturedGraph = Owned<OpaqueGraph>;

struct MappedMemory {
  Owned<void> host;
  void* device = nullptr;
};

// The device memory that one model holds. It must outlive that memory.
using ByteCount = std::atomic<int64_t>;

// A Runtime with ownership and one policy for errors. Thread-safe; it must
// outlive what it makes.
class Device {
 public:
  explicit Device(std::unique_ptr<Runtime> runtime)
      : runtime_(std::move(runtime)) {}

  Runtime& runtime() const { return *runtime_; }

  // Every result of the runtime goes through here, outside of any capture. An
  // error that the device survives is cleared and returned. One that it does
  // not is kept in health(), and is UNAVAILABLE.
  absl::Status Check(const absl::Status& status);
  absl::Status health() const;

  absl::StatusOr<Memory> Allocate(int64_t bytes, ByteCount& held);
  absl::StatusOr<MappedMemory> AllocateMapped(int64_t bytes);
  absl::StatusOr<Stream> NewStream(Urgency urgency = Urgency::kServing);

  // Call it under Exclusively or Capture, and let go of the result outside.
  absl::StatusOr<Owned<Dnn>> OpenDnn(const Stream& stream);

  // These return when the copy is done.
  absl::Status Write(const Stream& stream, void* to, const void* from,
                     int64_t bytes);
  absl::Status Read(const Stream& stream, void* to, const void* from,
                    int64_t bytes);

  // Waits for `stream`, even if `enqueued` is an error, and checks both.
  absl::Status Wait(const Stream& stream, absl::Status enqueued = {});

  // Runs `calls`, which may wait for the whole device, while no thread
  // captures, and checks the result.
  absl::Status Exclusively(absl::FunctionRef<absl::Status()> calls);

  // Records what `enqueue` puts on `stream`, after running it once: the first
  // run may load code, which a capture does not allow.
  absl::StatusOr<CapturedGraph> Capture(
      const Stream& stream, absl::FunctionRef<absl::Status()> enqueue);

 private:
  const std::unique_ptr<Runtime> runtime_;
  // Waiting for the whole device spoils any thread's capture, so whatever might
  // do that takes this. Steps and slab growth never do.
  Mutex capture_mutex_;
  std::atomic<bool> failed_ = false;
  mutable Mutex mutex_;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace reflexd::cuda
