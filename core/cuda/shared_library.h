#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace reflexd::cuda {

// One of NVIDIA's libraries, loaded for good.
class SharedLibrary {
 public:
  // Looks on the linker's path, and then where the toolkit, conda and pip put
  // theirs. The error is the linker's.
  static absl::StatusOr<SharedLibrary> Open(const std::string& name);

  // Loads another from the same folder, or else as Open does.
  absl::Status OpenBeside(const std::string& name) const;

  // Null for one that is missing.
  template <typename Function>
  Function Find(const char* name) {
    return reinterpret_cast<Function>(Address(name));
  }
  // The last name that Find did not find, or null.
  const char* missing() const { return missing_; }

 private:
  explicit SharedLibrary(void* handle) : handle_(handle) {}

  void* Address(const char* name);

  void* handle_;
  const char* missing_ = nullptr;
};

}  // namespace reflexd::cuda
