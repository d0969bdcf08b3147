#pragma once

// The limits that Linux's control groups put on this process. Containers and
// systemd units both set them.

#include <cstdint>
#include <optional>
#include <string>

namespace reflexd {

// Each is unset where no group has such a limit.
struct CgroupLimits {
  std::optional<int64_t> cores;  // The CPU quota, rounded up.
  std::optional<int64_t> memory_bytes;
};

// The tightest limits of the process's own groups and of their ancestors, in
// cgroup v1 and v2. It reads /proc and the groups' files below `root`.
CgroupLimits ReadCgroupLimits(const std::string& root = "");

}  // namespace reflexd
