#include "server/store/store.h"

#include <sys/mman.h>

#include <filesystem>
#include <thread>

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

TEST(SqliteStore, ALargeCheckpointIsWholeOrAbsentBesideRemovals) {
  const TempDir directory;
  const auto store = Must(OpenSqliteStore(directory.path()));
  const auto apply = [&](const StoreChange& change) {
    return store->Update(change.model, [&] { return change; });
  };
  ASSERT_OK(apply({.model = "other", .receipt = {{"taken", ""}}}));
  std::string bytes;
  for (char chunk = 0; chunk < 20; ++chunk) bytes.append(kChunkBytes, chunk);
  StoreChange upload{.model = "m",
                     .written = {.versions = {{1, "record"}}},
                     .checkpoint = {{1, bytes}},
                     .receipt = {{"taken", ""}}};
  EXPECT_TRUE(absl::IsAlreadyExists(apply(upload)));
  EXPECT_TRUE(absl::IsNotFound(store->ReadChunk("m", 1, 0).status()));
  EXPECT_LT(std::filesystem::file_size(directory.path() + "/reflexd.db"),
            kChunkBytes);

  upload.receipt.reset();
  {
    // Each removal deletes the chunks that belong to no version.
    const std::jthread removing([&](const std::stop_token& stop) {
      while (!stop.stop_requested())
        EXPECT_OK(apply({.model = "other", .removed_versions = {1}}));
    });
    ASSERT_OK(apply(upload));
  }
  std::string stored;
  for (int index = 0; index < 20; ++index)
    stored += Must(store->ReadChunk("m", 1, index));
  EXPECT_TRUE(stored == bytes);
}

}  // namespace
}  // namespace reflexd
