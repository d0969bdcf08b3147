#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>

#include "server/store/segment_store.h"

namespace reflexd {

// One open segment: a file of blocks end to end. Not thread-safe.
class SegmentFile {
 public:
  enum class Mode { kRead, kAppend, kCreate };

  // A failure shows in `status`, which is NOT_FOUND if the file is gone.
  SegmentFile(const std::filesystem::path& path, Mode mode);
  ~SegmentFile();
  SegmentFile(const SegmentFile&) = delete;

  const absl::Status& status() const { return status_; }

  // Writes the blocks from `offset` on, and waits for the disk. After a failure
  // the file ends at `offset`, if the disk allows that much.
  absl::Status Append(int64_t offset, absl::Span<const PackedBlock> blocks);

  // Visits the blocks within its first `size` bytes that `query` selects. It
  // reads only the headers of the others. Each stretch of damage, such as a
  // torn tail, is visited as an empty block.
  absl::Status Read(int64_t size, const BlockQuery& query,
                    const SegmentStore::Visitor& visit) const;

 private:
  // They are fewer at the file's end.
  absl::StatusOr<std::string> BytesAt(int64_t offset, size_t size) const;
  // Where the next sound header starts, or `size`.
  absl::StatusOr<int64_t> FindHeader(int64_t offset, int64_t size) const;

  const int file_;
  const absl::Status status_;
};

}  // namespace reflexd
