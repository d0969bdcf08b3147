#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "server/lifecycle/catalog.h"
#include "server/store/segment_store.h"

namespace reflexd {

// The source of one stream of every model's log. It gathers records beside the
// step path, and the log's thread asks it for them at each flush.
class LogProducer {
 public:
  using Write = std::function<void(const LogBlock&)>;

  // Lower-case letters and dashes.
  virtual std::string stream() const = 0;
  // Any thread may call it.
  virtual StreamBounds BoundsOf(const api::ModelSettings& settings) const = 0;
  // Passes `write` all that it has gathered for the stepper's model since the
  // last call, best in blocks of about 128 KiB. Each block is stored at most
  // once.
  virtual void Flush(Stepper& stepper, const Write& write) = 0;
  // Whether it has gathered so much that it should not wait for the next flush.
  virtual bool IsFilling(Stepper& /*stepper*/) { return false; }
  // The records that it has had no room for since the last call.
  virtual int64_t TakeDropped(Stepper& /*stepper*/) { return 0; }

 protected:
  ~LogProducer() = default;
};

// What the models' robots have done: for each model, a stream of compressed
// blocks from each producer. A thread of low priority writes them twice a
// second, and keeps each stream within its bounds. A deleted model's streams
// are removed. Thread-safe. Destroying it flushes once more.
class ExperienceLog {
 public:
  using Visitor = std::function<absl::Status(LogBlock&)>;

  // All must outlive it. With a store that keeps nothing, streams are in
  // memory.
  ExperienceLog(Catalog& catalog, Dispatcher& dispatcher, Store& store,
                std::vector<LogProducer*> producers);
  ~ExperienceLog();

  enum class Reach { kThisReplica, kAllReplicas };
  // Returns once Read sees all that the producers of every live replica had
  // gathered before the call, apart from what had to be dropped. It is
  // UNAVAILABLE if the disk, the database or a replica takes over ten seconds.
  absl::Status Barrier(Reach reach = Reach::kAllReplicas);

  // Visits the blocks that `query` selects, each replica's in the order in
  // which it wrote them. Returns how many it left out because they are damaged,
  // or because `visit` called them DATA_LOSS. Slow.
  absl::StatusOr<int64_t> Read(const std::string& model,
                               const std::string& stream, BlockQuery query,
                               const Visitor& visit) const;

  // Has the next flush empty the stream, whichever replica wrote it.
  void Discard(const std::string& model, const std::string& stream);

  // The records that this replica could not store since it started, because the
  // disk was full or the store stayed out of reach.
  int64_t Dropped(const std::string& model, const std::string& stream) const;

  void Collect(MetricSink& sink) const;

 private:
  // What only the log's thread knows of a stream.
  struct Outbox {
    std::vector<PackedBlock> blocks;  // That are not yet stored.
    int64_t bytes = 0;                // Of `blocks`.
    int64_t bytes_since_trim = 0;
    StreamBounds trimmed_to;
    TimePoint trim_due;
    bool is_failing = false;
  };

  struct Counts {
    int64_t stored_bytes = 0;
    int64_t dropped_records = 0;
  };

  // Returns the number of the first flush that will begin after the call.
  uint64_t WantFlush();
  SegmentStore& SegmentsFor(const StreamBounds& bounds) const;

  // The rest runs on the log's thread.
  void Run();
  void AwaitNextFlush();
  void EndFlush(const absl::Status& status);
  bool IsAnyFilling();
  // These three fail if blocks remain in an outbox.
  absl::Status FlushAll();
  absl::Status Flush(const StreamKey& key, Stepper& stepper,
                     LogProducer& producer);
  absl::Status Drain(const StreamKey& key, const StreamBounds& bounds,
                     Outbox& outbox);
  void Trim(const StreamKey& key, const StreamBounds& bounds, Outbox& outbox);
  static void NoteResult(const StreamKey& key, const absl::Status& status,
                         Outbox& outbox);
  void Count(const StreamKey& key, const Counts& added);
  void RemoveDiscarded();
  void RemoveObsolete(SegmentStore& segments);

  Catalog& catalog_;
  Dispatcher& dispatcher_;
  const std::vector<LogProducer*> producers_;
  const std::unique_ptr<SegmentStore> in_memory_;
  SegmentStore& durable_;  // It is `in_memory_` if the store keeps nothing.

  BlockPacker packer_;
  std::map<StreamKey, Outbox> outboxes_;
  TimePoint flush_due_;
  TimePoint sweep_due_;

  mutable Mutex mutex_;
  CondVar changed_;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  bool flush_wanted_ ABSL_GUARDED_BY(mutex_) = false;
  uint64_t flushes_begun_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t flushes_ended_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status last_flush_ ABSL_GUARDED_BY(mutex_);
  std::map<StreamKey, Counts> counts_ ABSL_GUARDED_BY(mutex_);
  std::set<StreamKey> discarded_ ABSL_GUARDED_BY(mutex_);

  // Last, since they use the rest until they are gone. The timer hands a flush
  // to the writer and waits for it, so they act as one thread.
  ThreadPool writer_{"reflexd-log", 1, ThreadPool::Priority::kBackground};
  ThreadPool timer_{"reflexd-flush", 1};
};

}  // namespace reflexd
