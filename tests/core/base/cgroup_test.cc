#include "core/base/cgroup.h"

#include <filesystem>
#include <map>

#include "tests/support/testing.h"

namespace reflexd {
namespace {

constexpr char kUnifiedMount[] =
    "25 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
    "30 24 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n";

// `groups` has the files below /sys/fs/cgroup.
CgroupLimits LimitsIn(const std::string& own, const std::string& mounts,
                      const std::map<std::string, std::string>& groups) {
  const TempDir root;
  const auto write = [&](const std::filesystem::path& path,
                         const std::string& text) {
    std::filesystem::create_directories(root.path() / path.parent_path());
    root.Write(path, text);
  };
  write("proc/self/cgroup", own);
  write("proc/self/mountinfo", mounts);
  for (const auto& [path, text] : groups) write("sys/fs/cgroup/" + path, text);
  return ReadCgroupLimits(root.path());
}

TEST(Cgroup, AContainerHasTheLimitsAtItsRoot) {
  const CgroupLimits limits =
      LimitsIn("0::/\n", kUnifiedMount,
               {{"cpu.max", "150000 100000\n"}, {"memory.max", "4096\n"}});
  EXPECT_EQ(limits.cores, 2);
  EXPECT_EQ(limits.memory_bytes, 4096);
}

TEST(Cgroup, AUnitHasTheTightestOfItsOwnAndItsSlices) {
  const CgroupLimits limits =
      LimitsIn("0::/robots.slice/a:b\\x2dc.service\n", kUnifiedMount,
               {{"robots.slice/cpu.max", "300000 100000\n"},
                {"robots.slice/memory.max", "9000\n"},
                {"robots.slice/a:b\\x2dc.service/cpu.max", "max 100000\n"},
                {"robots.slice/a:b\\x2dc.service/memory.max", "max\n"},
                {"robots.slice/a:b\\x2dc.service/memory.high", "8000\n"},
                {"robots.slice/other.service/memory.max", "1\n"}});
  EXPECT_EQ(limits.cores, 3);
  EXPECT_EQ(limits.memory_bytes, 8000);
}

TEST(Cgroup, Version1HasAHierarchyForEachController) {
  const CgroupLimits limits = LimitsIn(
      "5:cpuset:/x\n4:memory:/a/b\n3:cpu,cpuacct:/c\n1:name=systemd:/x\n0::/"
      "x\n",
      "1 0 0:1 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
      "2 0 0:2 / /sys/fs/cgroup/cpu,cpuacct rw - cgroup none rw,cpu,cpuacct\n"
      "3 0 0:3 / /sys/fs/cgroup/the\\040memory rw - cgroup cgroup rw,memory\n"
      "4 0 0:4 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n",
      {{"cpu,cpuacct/cpu.cfs_quota_us", "-1\n"},
       {"cpu,cpuacct/cpu.cfs_period_us", "100000\n"},
       {"cpu,cpuacct/c/cpu.cfs_quota_us", "10000\n"},
       {"cpu,cpuacct/c/cpu.cfs_period_us", "50000\n"},
       {"the memory/a/memory.limit_in_bytes", "7000\n"},
       {"the memory/a/b/memory.limit_in_bytes", "9223372036854771712\n"}});
  EXPECT_EQ(limits.cores, 1);
  EXPECT_EQ(limits.memory_bytes, 7000);
}

TEST(Cgroup, AVersion1ContainerSeesOnlyItsSubtree) {
  const CgroupLimits limits = LimitsIn(
      "4:memory:/pod/box\n3:cpu:/pod/box/inner\n",
      "2 0 0:2 /pod/box /sys/fs/cgroup/cpu ro - cgroup cgroup rw,cpu\n"
      "3 0 0:3 /pod/box /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n",
      {{"cpu/inner/cpu.cfs_quota_us", "400000\n"},
       {"cpu/inner/cpu.cfs_period_us", "100000\n"},
       {"memory/memory.limit_in_bytes", "9223372036854771712\n"},
       {"memory/memory.stat", "rss 5\nhierarchical_memory_limit 6000\n"}});
  EXPECT_EQ(limits.cores, 4);
  EXPECT_EQ(limits.memory_bytes, 6000);
}

TEST(Cgroup, TheLimitsOfOtherGroupsDoNotCount) {
  const std::map<std::string, std::string> files = {{"memory.max", "1\n"}};
  EXPECT_FALSE(LimitsIn("0::/../away\n", kUnifiedMount, files).memory_bytes);
  EXPECT_FALSE(LimitsIn("0::/box2\n",
                        "1 0 0:1 /box /sys/fs/cgroup rw - cgroup2 none rw\n",
                        files)
                   .memory_bytes);
  EXPECT_FALSE(LimitsIn("junk\n", "- - -\n\n", files).memory_bytes);
  EXPECT_FALSE(ReadCgroupLimits(TempDir().path()).cores);
}

}  // namespace
}  // namespace reflexd
