#pragma once

#include <atomic>
#include <functional>

#include "server/store/postgres_link.h"
#include "server/store/segment_store.h"

namespace reflexd {

// The experience logs of all replicas, with a row for each block.
//
// Each replica that writes has a row in `log_writers`. Another asks it to flush
// by raising `asked`, and it answers by raising `flushed` to the number that it
// read before it began.
class PostgresSegments final : public SegmentStore, public PostgresLink::Guest {
 public:
  explicit PostgresSegments(PostgresLink& link) : link_(link) {}

  absl::Status Append(const StreamKey& key, const StreamBounds& bounds,
                      absl::Span<const PackedBlock> blocks) override;
  absl::Status Read(const StreamKey& key, const BlockQuery& query,
                    const Visitor& visit) override;
  absl::Status Trim(const StreamKey& key, const StreamBounds& bounds) override;
  absl::StatusOr<std::vector<StreamKey>> List() override;

  absl::Status AwaitReplicas(TimePoint deadline) override;
  void WhenAskedToFlush(const std::function<void()>& wake) override;
  absl::Status AnswerWith(const std::function<absl::Status()>& flush) override;

  void OnFlushWanted() override;
  absl::Status OnRenewal(Sql& database) override;

 private:
  PostgresLink& link_;
  std::atomic<bool> may_be_asked_ = false;
  Mutex mutex_;
  std::function<void()> wake_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace reflexd
