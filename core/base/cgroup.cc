#include "core/base/cgroup.h"

#include <algorithm>
#include <fstream>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace reflexd {
namespace {

// Version 1 writes "no limit" as nearly the largest number.
constexpr int64_t kUnlimited = int64_t{1} << 62;

bool ListHolds(absl::string_view list, absl::string_view item) {
  return absl::StrContains(absl::StrCat(",", list, ","),
                           absl::StrCat(",", item, ","));
}

// The path of the process's group in the version 1 hierarchy that has
// `controller`, or in version 2's if that is empty.
std::optional<std::string> OwnGroup(const std::string& root,
                                    absl::string_view controller) {
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const std::vector<std::string> fields =
        absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() == 3 && ListHolds(fields[1], controller))
      return fields[2];
  }
  return std::nullopt;
}

// The folders of that group and of each ancestor that a mount shows.
std::vector<std::string> GroupFolders(const std::string& root,
                                      absl::string_view controller) {
  std::vector<std::string> folders;
  const std::optional<std::string> group = OwnGroup(root, controller);
  if (!group) return folders;
  std::ifstream mounts(root + "/proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    // ID PARENT DEVICE TOP FOLDER OPTIONS [TAGS...] - TYPE SOURCE OPTIONS
    const std::vector<std::string> fields = absl::StrSplit(line, ' ');
    const auto dash = std::ranges::find(fields, "-");
    if (dash - fields.begin() < 6 || fields.end() - dash < 4) continue;
    const bool wanted = controller.empty() ? dash[1] == "cgroup2"
                                           : dash[1] == "cgroup" &&
                                                 ListHolds(dash[3], controller);
    std::string top, folder;
    if (!wanted || !absl::CUnescape(fields[3], &top) ||
        !absl::CUnescape(fields[4], &folder)) {
      continue;
    }
    // A container often sees only the subtree at `top`. A mount that does not
    // hold the process's group shows the limits of others.
    const std::string path = *group + "/";
    absl::string_view below = path;
    if (!absl::ConsumePrefix(&below, top == "/" ? top : top + "/") ||
        absl::StartsWith(below, "../")) {
      continue;
    }
    folders.push_back(root + folder);
    for (const auto name : absl::StrSplit(below, '/', absl::SkipEmpty())) {
      folders.push_back(absl::StrCat(folders.back(), "/", name));
    }
  }
  return folders;
}

// 0 if the file is missing, or says "max".
int64_t NumberIn(const std::string& path) {
  int64_t number = 0;
  std::ifstream(path) >> number;
  return number;
}

void Tighten(std::optional<int64_t>& limit, int64_t value) {
  if (value > 0 && value < limit.value_or(kUnlimited)) limit = value;
}

int64_t CoresOfQuota(int64_t quota, int64_t period) {
  return quota > 0 && period > 0 ? (quota - 1) / period + 1 : 0;
}

}  // namespace

CgroupLimits ReadCgroupLimits(const std::string& root) {
  CgroupLimits limits;
  for (const std::string& folder : GroupFolders(root, "")) {
    int64_t quota = 0, period = 0;
    std::ifstream(folder + "/cpu.max") >> quota >> period;
    Tighten(limits.cores, CoresOfQuota(quota, period));
    Tighten(limits.memory_bytes, NumberIn(folder + "/memory.max"));
    // Above this the kernel stalls the process, which no robot can wait for.
    Tighten(limits.memory_bytes, NumberIn(folder + "/memory.high"));
  }
  for (const std::string& folder : GroupFolders(root, "cpu")) {
    Tighten(limits.cores,
            CoresOfQuota(NumberIn(folder + "/cpu.cfs_quota_us"),
                         NumberIn(folder + "/cpu.cfs_period_us")));
  }
  for (const std::string& folder : GroupFolders(root, "memory")) {
    Tighten(limits.memory_bytes, NumberIn(folder + "/memory.limit_in_bytes"));
    // This one also covers the ancestors that the mount hides.
    std::ifstream statistics(folder + "/memory.stat");
    std::string name;
    for (int64_t value = 0; statistics >> name >> value;) {
      if (name == "hierarchical_memory_limit")
        Tighten(limits.memory_bytes, value);
    }
  }
  return limits;
}

}  // namespace reflexd
