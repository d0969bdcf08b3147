#pragma once

// The unit in which an experience log is compressed, written and read. A
// segment is such blocks end to end. Numbers are little-endian:
//
//   "RXB" | this layout's version (1) | the records' format (4)
//   | first and last time (8 each) | records (4) | keys (4)
//   | size of the records (4) | size of the frames (4)
//   | XXH3 of the keys and the frames (8)
//   | XXH3 of all that comes before (8)
//   the keys (4 each)
//   the records, in one or more Zstandard frames

#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

struct ZSTD_CCtx_s;

namespace reflexd {

inline constexpr int64_t kMaxBlockBytes = int64_t{1} << 30;

// What can be known of a block without decompressing it.
struct BlockSummary {
  uint32_t format = 1;  // Of the records. Their producer numbers it.
  // Of the earliest and the latest record, as UnixNanos gives them.
  int64_t first_time = 0;
  int64_t last_time = 0;
  uint32_t records = 0;
  // What readers can select it by, such as hashes of its sessions. May be none.
  std::vector<uint32_t> keys;
};

// Refuses records of a later release's format as FAILED_PRECONDITION. `what`
// names them, such as "steps".
absl::Status CheckRecordFormat(const BlockSummary& summary, uint32_t newest,
                               absl::string_view what);

// Some records of one stream, in an encoding that only their producer knows.
struct LogBlock {
  BlockSummary summary;
  std::string bytes;
  // Optional, ascending offsets at which `bytes` change their kind. Each kind
  // is then coded by its own statistics. They are not stored.
  std::vector<size_t> breaks;
};

// For each replica, the serial of the last block that a reader has had.
using BlockCursor = std::map<std::string, int64_t>;

struct BlockQuery {
  // Blocks that may have a record from `since` to before `until`.
  int64_t since = 0;
  int64_t until = std::numeric_limits<int64_t>::max();
  std::vector<uint32_t> keys;  // Sorted. If any, only blocks with one of them.
  // If set, a store that replicas share leaves out the blocks up to it, and
  // moves it past those that it gives. No other store has a use for it.
  BlockCursor* cursor = nullptr;

  bool Overlaps(int64_t first_time, int64_t last_time) const {
    return last_time >= since && first_time < until;
  }
  bool Selects(const BlockSummary& summary) const;
};

// A block as it is stored.
struct PackedBlock {
  BlockSummary summary;
  std::string bytes;  // With the header.
  // Counts this process's blocks, so that one written twice is stored once.
  uint64_t serial = 0;
  size_t unpacked_bytes = 0;
};

// Keeps the compressor's memory from block to block. Not thread-safe.
class BlockPacker {
 public:
  // The second only looks for repeats, and is ten times as quick on floats.
  enum class Effort { kUsual, kLeast };

  BlockPacker();
  absl::StatusOr<PackedBlock> Pack(const LogBlock& block,
                                   Effort effort = Effort::kUsual);

 private:
  std::unique_ptr<ZSTD_CCtx_s, size_t (*)(ZSTD_CCtx_s*)> context_;
  std::string buffer_;
  uint64_t packed_ = 0;
};

struct BlockHeader {
  static constexpr size_t kBytes = 56;

  // Takes at least kBytes. Damage is DATA_LOSS, and a later release's layout is
  // FAILED_PRECONDITION.
  static absl::StatusOr<BlockHeader> Parse(absl::string_view bytes);

  BlockSummary summary;  // Without its keys.
  size_t key_count = 0;
  size_t block_bytes = 0;  // With the header.
};

// Its errors are those of BlockHeader::Parse.
absl::StatusOr<LogBlock> UnpackBlock(absl::string_view packed);

}  // namespace reflexd
