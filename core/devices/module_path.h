#pragma once

#include <filesystem>
#include <string>

namespace reflexd {

// Where a module of this program is installed: in ../lib, beside its folder.
inline std::string ModulePath(const std::string& file) {
  std::error_code ignored;
  const auto program = std::filesystem::read_symlink("/proc/self/exe", ignored);
  // With no /proc this is in /lib, and never relative to the working directory.
  return "/" / program.parent_path().parent_path() / "lib" / file;
}

}  // namespace reflexd
