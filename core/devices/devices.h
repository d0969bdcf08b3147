#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "core/base/mutex.h"
#include "core/devices/timing.h"
#include "core/plan/backend.h"

namespace reflexd {

enum class DeviceChoice { kAuto, kCpu, kCuda };

// "auto", "cpu", "cuda", and "fp32", "tf32", "bf16", "fp16".
absl::StatusOr<DeviceChoice> ParseDeviceChoice(absl::string_view name);
absl::StatusOr<Precision> ParsePrecision(absl::string_view name);
absl::string_view DeviceChoiceName(DeviceChoice choice);
absl::string_view PrecisionName(Precision precision);

// One model's settings.
struct PlacementOptions {
  std::optional<DeviceChoice> device;  // Unset, the choice given to Open holds.
  Precision precision = Precision::kFp32;
  int64_t expected_batch = 1;  // The rows at which kAuto compares devices.
};

// A plan on the device that was chosen for it.
struct Placement {
  Backend* backend = nullptr;
  std::unique_ptr<Executable> executable;
  DeviceChoice device = DeviceChoice::kCpu;  // Never kAuto.
  std::string reason;
  Precision precision = Precision::kFp32;
  // Unless on the CPU in fp32: the largest difference from the fp32 reference.
  std::optional<double> measured_error;
  // Roughly how long a batch takes, to tell whether it is cheap enough to run
  // on the thread that received it.
  double seconds_per_batch = 0;
  double seconds_per_row = 0;
  // Held by each model on the GPU, so that Devices can tell whether any is.
  std::shared_ptr<const void> tenancy;
};

// What Devices is made of. Tests bring their own.
struct DeviceParts {
  std::unique_ptr<Backend> cpu;
  // Called when a model first may go to a GPU, and again until it succeeds.
  std::function<absl::StatusOr<std::unique_ptr<Backend>>()> open_gpu;
  bool gpu_seems_present = false;  // If not, kAuto does not try to open it.
  SecondsClock clock = SteadySeconds;
};

// The backends of this process. Thread-safe; it must outlive what it places.
class Devices {
 public:
  // Fails if `choice` is kCuda and there is no usable GPU.
  static absl::StatusOr<std::unique_ptr<Devices>> Open(DeviceChoice choice,
                                                       int cpu_threads);
  static absl::StatusOr<std::unique_ptr<Devices>> Open(DeviceChoice choice,
                                                       DeviceParts parts);

  // Slow: it packs the weights, and on a GPU checks and times them. With kAuto,
  // whatever goes wrong on the GPU leaves the model on the CPU, where tf32
  // means fp32.
  absl::StatusOr<Placement> Place(std::shared_ptr<const Plan> plan,
                                  const PlacementOptions& options);

  int cpu_concurrency() const { return parts_.cpu->concurrency(); }

  // Where to train. kAuto takes a GPU only for batches of many multiply-adds.
  absl::StatusOr<Backend*> ForTraining(std::optional<DeviceChoice> device,
                                       double work_per_batch);

  // An error once the GPU has failed for good, whether or not anything needs
  // it.
  absl::Status gpu_health() const;
  // An error once only a restart will do: the GPU has failed, and it holds a
  // model or is the device given to Open.
  absl::Status health() const;

 private:
  Devices(DeviceChoice choice, DeviceParts parts);

  absl::StatusOr<Backend*> Gpu();
  absl::StatusOr<Placement> Choose(std::shared_ptr<const Plan> plan,
                                   const PlacementOptions& options);
  absl::StatusOr<Placement> PlaceOnCpu(std::shared_ptr<const Plan> plan,
                                       Precision precision, std::string reason);
  absl::StatusOr<Placement> PlaceOnGpu(std::shared_ptr<const Plan> plan,
                                       const PlacementOptions& options);
  absl::StatusOr<Placement> PlaceOnFaster(std::shared_ptr<const Plan> plan,
                                          const PlacementOptions& options);
  // Fills in the placement's seconds.
  absl::Status Measure(Placement& placement, int64_t expected_batch) const;

  const DeviceChoice choice_;
  const DeviceParts parts_;
  Mutex mutex_;
  std::unique_ptr<Backend> gpu_ ABSL_GUARDED_BY(mutex_);
  // The same, for health(), which must not wait while a GPU is being opened.
  std::atomic<const Backend*> opened_gpu_ = nullptr;
  const std::shared_ptr<const void> gpu_tenancy_ = std::make_shared<char>();
};

}  // namespace reflexd
