#include <algorithm>
#include <deque>
#include <map>

#include "core/base/mutex.h"
#include "core/base/status.h"
#include "server/store/segment_store.h"

namespace reflexd {
namespace {

class MemorySegments final : public SegmentStore {
 public:
  absl::Status Append(const StreamKey& key, const StreamBounds& /*bounds*/,
                      absl::Span<const PackedBlock> blocks) override {
    const MutexLock lock(mutex_);
    Stream& stream = streams_[key];
    for (const PackedBlock& block : blocks) {
      stream.blocks.push_back(std::make_shared<const PackedBlock>(block));
      stream.bytes += MemoryOf(block);
    }
    DropBeyond(kMaxStreamBytesInMemory, 0, stream);
    return absl::OkStatus();
  }

  absl::Status Read(const StreamKey& key, const BlockQuery& query,
                    const Visitor& visit) override {
    std::vector<BlockPtr> selected;
    {
      const MutexLock lock(mutex_);
      const auto stream = streams_.find(key);
      if (stream == streams_.end()) return absl::OkStatus();
      for (const BlockPtr& block : stream->second.blocks) {
        if (query.Selects(block->summary)) selected.push_back(block);
      }
    }
    for (const BlockPtr& block : selected) RETURN_IF_ERROR(visit(block->bytes));
    return absl::OkStatus();
  }

  absl::Status Trim(const StreamKey& key, const StreamBounds& bounds) override {
    const MutexLock lock(mutex_);
    const auto found = streams_.find(key);
    if (found == streams_.end()) return absl::OkStatus();
    Stream& stream = found->second;
    DropBeyond(bounds.max_bytes,
               std::max(bounds.Cutoff(),
                        StartOfLatest(bounds.records_in_memory, stream)),
               stream);
    if (stream.blocks.empty()) streams_.erase(found);
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<StreamKey>> List() override {
    std::vector<StreamKey> keys;
    const MutexLock lock(mutex_);
    for (const auto& [key, stream] : streams_) keys.push_back(key);
    return keys;
  }

 private:
  using BlockPtr = std::shared_ptr<const PackedBlock>;

  struct Stream {
    std::deque<BlockPtr> blocks;
    int64_t bytes = 0;
  };

  // It is charged what reading it takes, so that all can be read at once.
  static int64_t MemoryOf(const PackedBlock& block) {
    constexpr size_t kBytesPerRecord = 192;
    return static_cast<int64_t>(sizeof(block) + block.unpacked_bytes +
                                block.summary.keys.size() * sizeof(uint32_t) +
                                block.summary.records * kBytesPerRecord);
  }

  // A time from which there are at least that many records, or else 0.
  static int64_t StartOfLatest(uint64_t records, const Stream& stream) {
    int64_t start = std::numeric_limits<int64_t>::max();
    uint64_t seen = 0;
    for (size_t i = stream.blocks.size(); records > 0 && i-- > 0;) {
      const BlockSummary& summary = stream.blocks[i]->summary;
      start = std::min(start, summary.first_time);
      seen += summary.records;
      if (seen >= records) return start;
    }
    return 0;
  }

  static void DropBeyond(int64_t max_bytes, int64_t cutoff, Stream& stream) {
    while (!stream.blocks.empty() &&
           (stream.bytes > max_bytes ||
            stream.blocks.front()->summary.last_time < cutoff)) {
      stream.bytes -= MemoryOf(*stream.blocks.front());
      stream.blocks.pop_front();
    }
  }

  Mutex mutex_;
  std::map<StreamKey, Stream> streams_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::unique_ptr<SegmentStore> NewMemorySegments() {
  return std::make_unique<MemorySegments>();
}

}  // namespace reflexd
