#include "server/store/store.h"

#include <sys/mman.h>

#include <filesystem>

#include "tests/support/testing.h"

namespace reflexd {
namespace {

TEST(SqliteStore, RefusesACheckpointThatWouldFitOnlyOnce) {
  const TempDir directory;
  const auto store = Must(OpenSqliteStore(directory.path()));
  // Unreadable, so that the test fails instead of filling the disk.
  const size_t size =
      std::filesystem::space(directory.path()).available / 4 * 3;
  void* memory = mmap(nullptr, size, PROT_NONE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) GTEST_SKIP() << "cannot map " << size << " bytes";
  StoreChange change{.model = "m",
                     .checkpoint = {{1, {static_cast<char*>(memory), size}}}};
  const auto decide = [&] { return change; };
  EXPECT_TRUE(IsError(store->Update("m", decide),
                      absl::StatusCode::kResourceExhausted, {"disk", "needs"}));
  EXPECT_THAT(Must(store->ReadModels("")), testing::IsEmpty());
  munmap(memory, size);

  change.checkpoint->bytes = "small";
  ASSERT_OK(store->Update("m", decide));
  EXPECT_EQ(Must(store->ReadChunk("m", 1, 0)), "small");
}

}  // namespace
}  // namespace reflexd
