// The entry point of libreflexd_cuda_emulated.so, which a test gives the real
// server in REFLEXD_CUDA_MODULE. While the folder REFLEXD_EMULATOR_FAULTS holds
// a file "out-of-memory", "hardware-fault" or "hang", that is what the device
// suffers.

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <string>

#include "core/cuda/cuda_backend.h"
#include "tests/cuda/emulator/emulator.h"

namespace reflexd::emulator {
namespace {

// Every bucket is run as a lane is made, which is slow here.
constexpr int kMaxLaunchRows = 64;

absl::StatusOr<std::unique_ptr<Backend>> Open(const CudaOptions& options) {
  EmulatorOptions device;
  if (const char* folder = std::getenv("REFLEXD_EMULATOR_FAULTS")) {
    const auto has = [folder = std::string(folder)](const char* name) {
      return access((folder + "/" + name).c_str(), F_OK) == 0;
    };
    device.out_of_memory = [has](int64_t) { return has("out-of-memory"); };
    device.hardware_fault = [has] { return has("hardware-fault"); };
    device.hangs = [has] { return has("hang"); };
  }
  CudaOptions slow = WithoutTimeLimits(options);
  slow.max_launch_rows = std::min(options.max_launch_rows, kMaxLaunchRows);
  return cuda::NewCudaBackend(std::make_unique<Emulator>(device), slow);
}

}  // namespace
}  // namespace reflexd::emulator

const reflexd::CudaModule reflexd_cuda_module = {.open =
                                                     reflexd::emulator::Open};
