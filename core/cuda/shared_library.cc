#include "core/cuda/shared_library.h"

#include <dlfcn.h>
#include <glob.h>
#include <link.h>

#include <cstdlib>
#include <vector>

#include "absl/strings/str_cat.h"

namespace reflexd::cuda {
namespace {

// Glob patterns, for when the dynamic linker does not know the library.
std::vector<std::string> Folders() {
  std::vector<std::string> folders;
  std::vector<std::string> python_prefixes;
  const auto add = [](std::vector<std::string>& to, const char* variable,
                      const char* suffix) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value == '/') {
      to.push_back(absl::StrCat(value, suffix));
    }
  };
  add(folders, "CUDA_HOME", "/lib64");
  add(folders, "CUDA_PATH", "/lib64");
  add(folders, "CONDA_PREFIX", "/lib");
  folders.emplace_back("/usr/local/cuda*/lib64");
  add(python_prefixes, "VIRTUAL_ENV", "");
  add(python_prefixes, "CONDA_PREFIX", "");
  add(python_prefixes, "HOME", "/.local");
  python_prefixes.emplace_back("/usr/local");
  for (const std::string& prefix : python_prefixes) {
    folders.push_back(prefix + "/lib/python3*/*-packages/nvidia/*/lib");
  }
  return folders;
}

void* Load(const std::string& path) {
  return dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
}

}  // namespace

absl::StatusOr<SharedLibrary> SharedLibrary::Open(const std::string& name) {
  void* library = Load(name);
  if (library != nullptr) return SharedLibrary(library);
  const std::string cause = dlerror();
  for (const std::string& folder : Folders()) {
    glob_t found{};
    glob(absl::StrCat(folder, "/", name).c_str(), 0, nullptr, &found);
    for (size_t i = 0; i < found.gl_pathc && library == nullptr; ++i) {
      library = Load(found.gl_pathv[i]);
    }
    globfree(&found);
    if (library != nullptr) return SharedLibrary(library);
  }
  return absl::NotFoundError(cause);
}

absl::Status SharedLibrary::OpenBeside(const std::string& name) const {
  const link_map* own = nullptr;
  if (dlinfo(handle_, RTLD_DI_LINKMAP, &own) == 0) {
    const std::string path = own->l_name;
    if (Load(path.substr(0, path.rfind('/') + 1) + name) != nullptr) {
      return absl::OkStatus();
    }
  }
  return Open(name).status();
}

void* SharedLibrary::Address(const char* name) {
  void* address = dlsym(handle_, name);
  if (address == nullptr) missing_ = name;
  return address;
}

}  // namespace reflexd::cuda
