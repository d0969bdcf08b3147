#include "core/devices/cuda_module.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/devices/module_path.h"

namespace reflexd {
namespace {

// The driver's files on Linux, under WSL, and on a Jetson.
constexpr std::array kDriverFiles = {"/dev/nvidiactl",
                                     "/proc/driver/nvidia/version", "/dev/dxg",
                                     "/dev/nvgpu", "/dev/nvhost-gpu"};

bool Exists(const char* path) { return access(path, F_OK) == 0; }

const char* ChosenModule() {
  const char* path = std::getenv("REFLEXD_CUDA_MODULE");
  return path != nullptr && *path != '\0' ? path : nullptr;
}

}  // namespace

std::string CudaModulePath() {
  std::error_code ignored;
  if (const char* chosen = ChosenModule()) {
    return std::filesystem::absolute(chosen, ignored);
  }
  return ModulePath("libreflexd_cuda.so");
}

bool GpuSeemsPresent() {
  return ChosenModule() != nullptr || std::ranges::any_of(kDriverFiles, Exists);
}

absl::StatusOr<std::unique_ptr<Backend>> OpenCudaModule(
    const std::string& path, const CudaOptions& options) {
  if (!Exists(path.c_str())) {
    return absl::UnavailableError(absl::StrFormat(
        "the CUDA backend is not at '%s'; build with CUDA 12 or 13 installed, "
        "or name the file in REFLEXD_CUDA_MODULE",
        Printable(path)));
  }
  const auto unusable = [&](absl::string_view cause) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "cannot use '%s' as the CUDA backend: %s; use the libreflexd_cuda.so "
        "that was built with this program",
        Printable(path), Printable(cause)));
  };
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return unusable(dlerror());
  const auto* module =
      static_cast<const CudaModule*>(dlsym(library, "reflexd_cuda_module"));
  if (module == nullptr) return unusable("it is some other library");
  if (absl::string_view(module->version) != REFLEXD_MODULE_VERSION) {
    return unusable(absl::StrFormat("it is version %s, not %s", module->version,
                                    REFLEXD_MODULE_VERSION));
  }
  return module->open(options);
}

}  // namespace reflexd
