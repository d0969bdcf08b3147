#include "core/devices/devices.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/cpu/cpu_backend.h"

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

absl::Status NoCuda() {
  return absl::FailedPreconditionError(
      "this build has no CUDA backend; use the device 'cpu'");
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
  if (choice == DeviceChoice::kCuda) return NoCuda();
  ASSIGN_OR_RETURN(auto cpu, NewCpuBackend({.concurrency = cpu_threads}));
  return std::unique_ptr<Devices>(new Devices(choice, std::move(cpu)));
}

Devices::Devices(DeviceChoice choice, std::unique_ptr<Backend> cpu)
    : choice_(choice), cpu_(std::move(cpu)) {}

absl::StatusOr<Placement> Devices::Place(std::shared_ptr<const Plan> plan,
                                         const PlacementOptions& options) {
  const DeviceChoice choice = options.device.value_or(choice_);
  if (choice == DeviceChoice::kCuda) return NoCuda();
  Placement placement{
      .backend = cpu_.get(),
      .reason = choice == DeviceChoice::kCpu ? "asked for" : "no GPU backend",
      .seconds_per_row =
          static_cast<double>(plan->work_per_row) / kCpuMultiplyAddsPerSecond};
  ASSIGN_OR_RETURN(placement.executable,
                   cpu_->Compile(std::move(plan), {options.precision}));
  return placement;
}

absl::Status Devices::health() const { return cpu_->health(); }

}  // namespace reflexd
