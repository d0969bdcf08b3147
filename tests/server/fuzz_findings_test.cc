#include <filesystem>

#include "absl/strings/match.h"
#include "core/base/file.h"
#include "tests/fuzz/targets.h"
#include "tests/support/testing.h"

namespace reflexd {
namespace {

// A file is TARGET/accepted-WHAT or TARGET/refused-WHAT.
TEST(FuzzFindings, AreAcceptedOrRefusedAsTheirNamesSay) {
  int replayed = 0;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(
           SourcePath("tests/data/fuzz"))) {
    if (entry.is_directory()) continue;
    const std::filesystem::path& path = entry.path();
    const fuzz::Target target =
        fuzz::FindTarget(path.parent_path().filename().string());
    ASSERT_NE(target, nullptr) << path;
    EXPECT_EQ(target(Must(ReadFile(path, 1 << 20))),
              absl::StartsWith(path.filename().string(), "accepted"))
        << path;
    ++replayed;
  }
  EXPECT_GT(replayed, 0);
}

}  // namespace
}  // namespace reflexd
