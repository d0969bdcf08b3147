#pragma once

#include <filesystem>
#include <string>

namespace reflexd {

// Found from the running test program, so that the GPU bundle can move them.
inline std::string BuiltFile(const std::string& relative) {
  const auto program = std::filesystem::read_symlink("/proc/self/exe");
  return program.parent_path().parent_path().parent_path() / relative;
}
inline std::string RealModule() { return BuiltFile("lib/libreflexd_cuda.so"); }
inline std::string EmulatedModule() {
  return BuiltFile("tests/lib/libreflexd_cuda_emulated.so");
}

}  // namespace reflexd
