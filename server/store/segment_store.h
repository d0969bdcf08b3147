#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/types/span.h"
#include "server/observe/clock.h"
#include "server/store/log_block.h"

namespace reflexd {

struct StreamKey {
  std::string model;
  // The model's `deleted_through`, so that a name that is used again starts
  // with an empty log.
  uint64_t generation = 0;
  std::string stream;  // Lower-case letters and dashes.

  auto operator<=>(const StreamKey&) const = default;
};

// The oldest blocks go once a stream passes any of these.
struct StreamBounds {
  int64_t max_bytes = 0;  // As stored. With 0, nothing is kept.
  Duration max_age = Duration::max();
  // If not 0, the stream stays in this replica's memory, and only as much of it
  // as holds this many of the latest records.
  uint64_t records_in_memory = 0;

  bool operator==(const StreamBounds&) const = default;
  // The time before which records are too old.
  int64_t Cutoff() const {
    return UnixNanos() - std::chrono::nanoseconds(max_age).count();
  }
};

// Where the streams of experience logs are kept. Any thread may read, while one
// at a time writes. It shares no lock with the rest of its Store.
class SegmentStore {
 public:
  // Takes a block as BlockPacker made it, or as damage has left it.
  using Visitor = std::function<absl::Status(absl::string_view packed)>;

  virtual ~SegmentStore() = default;

  // Stores all of the blocks or none. A full disk is RESOURCE_EXHAUSTED. After
  // another error, the same blocks may be appended again.
  virtual absl::Status Append(const StreamKey& key, const StreamBounds& bounds,
                              absl::Span<const PackedBlock> blocks) = 0;
  // Each replica's blocks come in the order in which it appended them.
  virtual absl::Status Read(const StreamKey& key, const BlockQuery& query,
                            const Visitor& visit) = 0;
  virtual absl::Status Trim(const StreamKey& key,
                            const StreamBounds& bounds) = 0;
  // The streams that have blocks.
  virtual absl::StatusOr<std::vector<StreamKey>> List() = 0;

  // The rest is for a store that several replicas write.

  // Has every live replica run its WhenAskedToFlush, and waits until they all
  // have flushed.
  virtual absl::Status AwaitReplicas(TimePoint /*deadline*/) {
    return absl::OkStatus();
  }
  // `wake` must not wait. It is called until this is given null.
  virtual void WhenAskedToFlush(const std::function<void()>& /*wake*/) {}
  // Runs `flush`, and if that succeeds answers the replicas that asked before.
  virtual absl::Status AnswerWith(const std::function<absl::Status()>& flush) {
    return flush();
  }
};

// The most that a stream holds in memory, whatever its bounds.
inline constexpr int64_t kMaxStreamBytesInMemory = int64_t{256} << 20;

std::unique_ptr<SegmentStore> NewMemorySegments();
// Keeps a folder for each stream under `directory`, which it creates when it
// first writes. It leaves a part of the disk free for everything else.
std::unique_ptr<SegmentStore> NewDiskSegments(const std::string& directory);

}  // namespace reflexd
