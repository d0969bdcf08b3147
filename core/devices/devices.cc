#include "core/devices/devices.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/cpu/cpu_backend.h"
#include "core/devices/cuda_module.h"
#include "core/devices/self_check.h"

namespace reflexd {
namespace {

// In the order of the enumerators.
constexpr std::array kDeviceNames = {"auto", "cpu", "cuda"};
constexpr std::array kPrecisionNames = {"fp32", "tf32", "bf16", "fp16"};

constexpr double kCpuMultiplyAddsPerSecond = 20e9;

template <typename Enum>
absl::StatusOr<Enum> Parse(absl::string_view name, const char* what,
                           absl::Span<const char* const> names) {
  const auto* found = std::find(names.begin(), names.end(), name);
  if (found != names.end()) return static_cast<Enum>(found - names.begin());
  return Invalid("unknown %s %s; use one of %s", what, Quote(name),
                 absl::StrJoin(names, ", "));
}

double SecondsAt(const Placement& placement, int64_t rows) {
  return StepCost{placement.seconds_per_batch, placement.seconds_per_row}.At(
      rows);
}

// The notices are complete once the executable has had a lane.
void Explain(Placement& placement, const std::string& reason) {
  const std::string notices = placement.executable->notices();
  placement.reason = notices.empty() ? reason : reason + "; " + notices;
}

}  // namespace

absl::StatusOr<DeviceChoice> ParseDeviceChoice(absl::string_view name) {
  return Parse<DeviceChoice>(name, "device", kDeviceNames);
}

absl::StatusOr<Precision> ParsePrecision(absl::string_view name) {
  return Parse<Precision>(name, "precision", kPrecisionNames);
}

absl::string_view DeviceChoiceName(DeviceChoice choice) {
  return kDeviceNames[static_cast<int>(choice)];
}

absl::string_view PrecisionName(Precision precision) {
  return kPrecisionNames[static_cast<int>(precision)];
}

absl::StatusOr<std::unique_ptr<Devices>> Devices::Open(DeviceChoice choice,
                                                       int cpu_threads) {
  ASSIGN_OR_RETURN(
      auto cpu,
      NewCpuBackend({.concurrency = cpu_threads,
                     .threads = cpu_threads,
                     .helper_priority = ThreadPool::Priority::kBackground}));
  return Open(
      choice,
      {.cpu = std::move(cpu),
       .open_gpu = [path = CudaModulePath()] { return OpenCudaModule(path); },
       .gpu_seems_present = GpuSeemsPresent()});
}

absl::StatusOr<std::unique_ptr<Devices>> Devices::Open(DeviceChoice choice,
                                                       DeviceParts parts) {
  std::unique_ptr<Devices> devices(new Devices(choice, std::move(parts)));
  if (choice == DeviceChoice::kCuda) RETURN_IF_ERROR(devices->Gpu().status());
  return devices;
}

Devices::Devices(DeviceChoice choice, DeviceParts parts)
    : choice_(choice), parts_(std::move(parts)) {}

absl::StatusOr<Placement> Devices::Place(std::shared_ptr<const Plan> plan,
                                         const PlacementOptions& options) {
  if (options.expected_batch < 1) {
    return Invalid("the expected batch must be 1 row or more, not %d",
                   options.expected_batch);
  }
  ASSIGN_OR_RETURN(Placement placement, Choose(std::move(plan), options));
  // Only now, since a GPU that fails while a model is tried on it is not
  // missed.
  if (placement.device == DeviceChoice::kCuda) placement.tenancy = gpu_tenancy_;
  return placement;
}

absl::StatusOr<Placement> Devices::Choose(std::shared_ptr<const Plan> plan,
                                          const PlacementOptions& options) {
  switch (options.device.value_or(choice_)) {
    case DeviceChoice::kCpu:
      return PlaceOnCpu(std::move(plan), options.precision, "asked for");
    case DeviceChoice::kCuda:
      return PlaceOnGpu(std::move(plan), options);
    case DeviceChoice::kAuto:
      break;
  }
  return PlaceOnFaster(std::move(plan), options);
}

absl::StatusOr<Backend*> Devices::ForTraining(
    std::optional<DeviceChoice> device, double work_per_batch) {
  // Some milliseconds on a CPU, which outweigh a GPU's many launches.
  constexpr double kWorthAGpu = 1 << 28;
  const DeviceChoice choice = device.value_or(choice_);
  if (choice == DeviceChoice::kCuda) return Gpu();
  if (choice == DeviceChoice::kAuto && parts_.gpu_seems_present &&
      work_per_batch >= kWorthAGpu) {
    return Gpu().value_or(parts_.cpu.get());
  }
  return parts_.cpu.get();
}

absl::Status Devices::gpu_health() const {
  const Backend* gpu = opened_gpu_;
  return gpu == nullptr ? absl::OkStatus() : gpu->health();
}

absl::Status Devices::health() const {
  const bool needed =
      choice_ == DeviceChoice::kCuda || gpu_tenancy_.use_count() > 1;
  return needed ? gpu_health() : absl::OkStatus();
}

absl::StatusOr<Backend*> Devices::Gpu() {
  const MutexLock lock(mutex_);
  if (gpu_ == nullptr) {
    absl::StatusOr<std::unique_ptr<Backend>> opened = parts_.open_gpu();
    if (!opened.ok()) {
      return absl::FailedPreconditionError(
          absl::StrFormat("the device 'cuda' cannot be used, only 'cpu': %s",
                          opened.status().message()));
    }
    gpu_ = *std::move(opened);
    opened_gpu_ = gpu_.get();
  }
  RETURN_IF_ERROR(gpu_->health());
  return gpu_.get();
}

absl::StatusOr<Placement> Devices::PlaceOnCpu(std::shared_ptr<const Plan> plan,
                                              Precision precision,
                                              std::string reason) {
  Placement placement{
      .backend = parts_.cpu.get(),
      .reason = std::move(reason),
      .precision = precision,
      .seconds_per_row =
          static_cast<double>(plan->work_per_row) / kCpuMultiplyAddsPerSecond};
  ASSIGN_OR_RETURN(placement.executable,
                   parts_.cpu->Compile(plan, {precision}));
  if (precision == Precision::kFp32) return placement;
  const absl::StatusOr<double> error =
      SelfCheck(*placement.executable, *parts_.cpu, precision, 1);
  if (error.ok()) {
    placement.measured_error = *error;
    return placement;
  }
  // Refusing would let one old version keep the server from starting.
  return PlaceOnCpu(
      std::move(plan), Precision::kFp32,
      absl::StrFormat("%s; %s weights were ruled out: %s", placement.reason,
                      PrecisionName(precision), error.status().message()));
}

absl::StatusOr<Placement> Devices::PlaceOnGpu(std::shared_ptr<const Plan> plan,
                                              const PlacementOptions& options) {
  Placement placement{.device = DeviceChoice::kCuda,
                      .precision = options.precision};
  ASSIGN_OR_RETURN(placement.backend, Gpu());
  ASSIGN_OR_RETURN(
      placement.executable,
      placement.backend->Compile(std::move(plan), {options.precision}));
  ASSIGN_OR_RETURN(placement.measured_error,
                   SelfCheck(*placement.executable, *parts_.cpu,
                             options.precision, options.expected_batch));
  RETURN_IF_ERROR(Measure(placement, options.expected_batch));
  Explain(placement, "asked for");
  return placement;
}

absl::StatusOr<Placement> Devices::PlaceOnFaster(
    std::shared_ptr<const Plan> plan, const PlacementOptions& options) {
  const Precision nearest_on_cpu = options.precision == Precision::kTf32
                                       ? Precision::kFp32
                                       : options.precision;
  if (!parts_.gpu_seems_present && opened_gpu_ == nullptr)
    return PlaceOnCpu(std::move(plan), nearest_on_cpu, "no GPU was found");
  absl::StatusOr<Placement> gpu = PlaceOnGpu(plan, options);
  if (!gpu.ok()) {
    return PlaceOnCpu(
        std::move(plan), nearest_on_cpu,
        absl::StrFormat("the GPU was ruled out: %s", gpu.status().message()));
  }
  const int64_t rows = options.expected_batch;
  ASSIGN_OR_RETURN(Placement cpu,
                   PlaceOnCpu(std::move(plan), nearest_on_cpu, ""));
  RETURN_IF_ERROR(Measure(cpu, rows));
  const double on_cpu = SecondsAt(cpu, rows);
  const double on_gpu = SecondsAt(*gpu, rows);
  const std::string reason = absl::StrFormat(
      "faster at batch size %d: %.1f us on the CPU, %.1f us on the GPU", rows,
      on_cpu * 1e6, on_gpu * 1e6);
  if (on_gpu < on_cpu) {
    Explain(*gpu, reason);
    return gpu;
  }
  Explain(cpu, reason + cpu.reason);  // It may have ruled 16 bits out.
  return cpu;
}

absl::Status Devices::Measure(Placement& placement,
                              int64_t expected_batch) const {
  ASSIGN_OR_RETURN(
      const StepCost cost,
      MeasureStepCost(*placement.executable, expected_batch, parts_.clock));
  placement.seconds_per_batch = cost.seconds_per_batch;
  placement.seconds_per_row = cost.seconds_per_row;
  return absl::OkStatus();
}

}  // namespace reflexd
