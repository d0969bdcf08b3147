#include "tests/cuda/emulator/dnn.h"

#include <climits>
#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "core/base/status.h"

namespace reflexd::emulator {

const char* Image::Fault() const {
  if (n < 1 || c < 1 || h < 1 || w < 1) return "a dimension is not positive";
  if (strides[1] != 1 || strides[3] != c || strides[2] != w * c ||
      strides[0] != h * w * c) {
    return "the strides are not those of packed NHWC";
  }
  return extent() > INT_MAX ? "a tensor has over 2^31 elements" : nullptr;
}

EmulatedDnn::EmulatedDnn(Emulator& device, cuda::StreamHandle stream)
    : device_(device), stream_(stream) {
  device_.WaitForDevice();
  device_.Count(&Counters::allocations);
  device_.Count(&Counters::dnn_handles);
  device_.Count(&Counters::live_objects);
}

EmulatedDnn::~EmulatedDnn() {
  device_.WaitForDevice();
  device_.Count(&Counters::live_objects, -1);
}

absl::Status EmulatedDnn::Admit(const char* call, int batch,
                                const char* fault) {
  if (fault != nullptr) {
    return device_.Fail(absl::InternalError(absl::StrCat(call, ": ", fault)));
  }
  const auto& refusal = device_.options_.dnn_refusal;
  return refusal ? refusal(call, batch) : absl::OkStatus();
}

absl::Status EmulatedDnn::Load(const Problem& problem) {
  if (loaded_.contains(problem)) return absl::OkStatus();
  RETURN_IF_ERROR(device_.AliveAndNotCapturing());
  device_.WaitForDevice();
  loaded_.insert(problem);
  device_.Count(&Counters::dnn_plans);
  return absl::OkStatus();
}

absl::Status EmulatedDnn::Submit(const char* call, Job job,
                                 std::function<absl::Status()> work) {
  if (job.workspace.bytes < job.workspace_needed) {
    return Admit(call, 0, "the workspace is too small");
  }
  job.uses.push_back({job.workspace.address, job.workspace.bytes, true});
  for (const Use& use : job.uses) {
    if (use.bytes > 0 && use.address == nullptr) {
      return Admit(call, 0, "a pointer is null");
    }
    if (!IsAligned(use.address, cuda::kDnnAlignment)) {
      return Admit(call, 0, "a pointer is not aligned");
    }
  }
  if (AnyOverlap(job.uses)) return Admit(call, 0, "a result overlaps another");
  RETURN_IF_ERROR(Load(job.problem));
  device_.CountDirect(&Counters::library_calls);
  return device_.Enqueue(
      stream_, [call, job, work = std::move(work), &device = device_] {
        if (!AllInDeviceMemory(job.uses)) {
          return absl::InternalError(
              absl::StrCat(call, ": an operand is out of bounds"));
        }
        if (job.workspace.bytes > 0) {
          std::memset(OnHost(job.workspace.address), 0xff, job.workspace.bytes);
        }
        device.Count(job.counter);
        return work();
      });
}

}  // namespace reflexd::emulator
