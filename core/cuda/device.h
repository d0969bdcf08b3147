#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <set>
#include <string>

#include "absl/functional/function_ref.h"
#include "core/base/mutex.h"
#include "core/cuda/runtime.h"
#include "core/devices/cuda_module.h"

namespace reflexd::cuda {

// Gives a resource back to the Device that made it.
template <typename T>
using Owned = std::unique_ptr<T, std::function<void(T*)>>;

using Memory = Owned<void>;
using CapturedGraph = Owned<OpaqueGraph>;

struct Stream {
  StreamHandle get() const { return handle.get(); }

  Owned<OpaqueStream> handle;
  double patience = 0;  // Seconds. A longer wait for it means a hung GPU.
};

struct MappedMemory {
  Owned<void> host;
  void* device = nullptr;
};

// The device memory that one model holds. It must outlive that memory.
using ByteCount = std::atomic<int64_t>;

// A Runtime with ownership and one policy for errors. Thread-safe; it must
// outlive what it makes.
//
// Once the GPU hangs, nothing waits for it again, and nothing is given back:
// freeing may wait for the GPU, and a kernel that wakes up may still write.
class Device {
 public:
  Device(std::unique_ptr<Runtime> runtime, const CudaOptions& options)
      : runtime_(std::move(runtime)), options_(options) {}
  ~Device();

  Runtime& runtime() const { return *runtime_; }
  const CudaOptions& options() const { return options_; }

  // Every result of the runtime goes through here, outside of any capture. An
  // error that the device survives is cleared and returned. One that it does
  // not is kept in health(), and is UNAVAILABLE.
  absl::Status Check(const absl::Status& status);
  absl::Status health() const;
  // The same, after looking for a thread that is stuck in a watched call.
  absl::Status Inspect();

  // Makes calls that may block in the driver, where no time limit reaches. If
  // they never return, Inspect finds out. The result is not yet checked.
  absl::Status Watched(absl::FunctionRef<absl::Status()> calls);

  absl::StatusOr<Memory> Allocate(int64_t bytes, ByteCount& held);
  absl::StatusOr<MappedMemory> AllocateMapped(int64_t bytes);
  // `work` is the most multiply-adds between two waits, where that is known.
  absl::StatusOr<Stream> NewStream(Urgency urgency = Urgency::kServing,
                                   double work = 0);

  // Call it under Exclusively, and let go of the result outside.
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

  // Records what `enqueue` puts on `stream`, and runs none of it. The same
  // calls must have been made before: the first may load code, which a capture
  // does not allow.
  absl::StatusOr<CapturedGraph> Capture(
      const Stream& stream, absl::FunctionRef<absl::Status()> enqueue);

 private:
  using TimePoint = std::chrono::steady_clock::time_point;

  // These two keep the first failure, and return it.
  absl::Status Fail(absl::string_view cause);
  absl::Status Hang(const char* what, double seconds);
  void Release(const void* resource, absl::FunctionRef<void()> release);
  void ReleaseExclusively(const void* resource,
                          absl::FunctionRef<void()> release);

  std::unique_ptr<Runtime> runtime_;
  const CudaOptions options_;
  // Waiting for the whole device spoils any thread's capture, so whatever might
  // do that takes this. Steps and slab growth never do.
  Mutex capture_mutex_;
  std::atomic<bool> failed_ = false;
  std::atomic<bool> hung_ = false;
  mutable Mutex mutex_;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  // When each watched call that has not yet returned began.
  std::multiset<TimePoint> watched_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace reflexd::cuda
