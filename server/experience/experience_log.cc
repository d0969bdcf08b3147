#include "server/experience/experience_log.h"

#include <algorithm>
#include <future>
#include <set>
#include <utility>

#include "core/base/status.h"
#include "server/observe/log.h"

namespace reflexd {
namespace {

// A quarter of the two seconds that a crash may lose.
constexpr std::chrono::milliseconds kFlushPeriod(500);
constexpr std::chrono::milliseconds kFillingCheckPeriod(50);
// On a saturated machine, a thread of low priority may fall ever further
// behind. So after a slow flush, the next ones compete with the steps for a
// while.
constexpr std::chrono::milliseconds kSlowFlush(250);
constexpr std::chrono::seconds kUrgency(10);
constexpr std::chrono::seconds kBarrierPatience(10);
constexpr std::chrono::minutes kLongestTrimPeriod(1);
constexpr std::chrono::minutes kSweepPeriod(10);
// Of one stream's blocks that wait for a database to come back.
constexpr int64_t kMaxOutboxBytes = 64 << 20;
constexpr int64_t kLargestAppend = 4 << 20;
// A stream is trimmed this share below its size, and again once it has grown by
// as much or aged by as much.
constexpr int64_t kSlackShare = 16;

StreamKey KeyOf(Stepper& stepper, std::string stream) {
  const auto snapshot = stepper.model().snapshot();
  return {snapshot->name, snapshot->deleted_through, std::move(stream)};
}

}  // namespace

ExperienceLog::ExperienceLog(Catalog& catalog, Dispatcher& dispatcher,
                             Store& store, std::vector<LogProducer*> producers)
    : catalog_(catalog),
      dispatcher_(dispatcher),
      producers_(std::move(producers)),
      in_memory_(NewMemorySegments()),
      durable_(store.segments() != nullptr ? *store.segments() : *in_memory_) {
  durable_.WhenAskedToFlush([this] { WantFlush(); });
  timer_.Post([this] { Run(); });
}

ExperienceLog::~ExperienceLog() {
  const MutexLock lock(mutex_);
  stopping_ = true;
  changed_.notify_all();
}

uint64_t ExperienceLog::WantFlush() {
  const MutexLock lock(mutex_);
  flush_wanted_ = true;
  changed_.notify_all();
  return flushes_begun_ + 1;
}

absl::Status ExperienceLog::Barrier(Reach reach) {
  const TimePoint deadline = Clock().Now() + kBarrierPatience;
  const uint64_t flush = WantFlush();
  if (reach == Reach::kAllReplicas)
    RETURN_IF_ERROR(durable_.AwaitReplicas(deadline));
  const MutexLock lock(mutex_);
  while (flushes_ended_ < flush) {
    if (changed_.wait_until(mutex_, deadline) == std::cv_status::timeout &&
        flushes_ended_ < flush) {
      return absl::UnavailableError(
          "the experience log is behind, since its disk or database is slow; "
          "try again");
    }
  }
  return reach == Reach::kAllReplicas ? last_flush_ : absl::OkStatus();
}

absl::StatusOr<int64_t> ExperienceLog::Read(const std::string& model,
                                            const std::string& stream,
                                            BlockQuery query,
                                            const Visitor& visit) const {
  ASSIGN_OR_RETURN(const auto state, catalog_.Find(model));
  const auto producer =
      std::ranges::find(producers_, stream, &LogProducer::stream);
  if (producer == producers_.end())
    return absl::InternalError("the log has no stream " + stream);
  const StreamBounds bounds = (*producer)->BoundsOf(state->record.settings());
  query.since = std::max(query.since, bounds.Cutoff());
  int64_t damaged = 0;
  RETURN_IF_ERROR(SegmentsFor(bounds).Read(
      {model, state->record.deleted_through(), stream}, query,
      [&](absl::string_view packed) {
        absl::StatusOr<LogBlock> block = UnpackBlock(packed);
        absl::Status status = block.ok() ? visit(*block) : block.status();
        if (!absl::IsDataLoss(status)) return status;
        ++damaged;
        return absl::OkStatus();
      }));
  return damaged;
}

void ExperienceLog::Discard(const std::string& model,
                            const std::string& stream) {
  const StreamKey key{
      model, catalog_.StateOrBlank(model)->record.deleted_through(), stream};
  const MutexLock lock(mutex_);
  discarded_.insert(key);
}

int64_t ExperienceLog::Dropped(const std::string& model,
                               const std::string& stream) const {
  const StreamKey key{
      model, catalog_.StateOrBlank(model)->record.deleted_through(), stream};
  const MutexLock lock(mutex_);
  const auto found = counts_.find(key);
  return found == counts_.end() ? 0 : found->second.dropped_records;
}

void ExperienceLog::Collect(MetricSink& sink) const {
  const MutexLock lock(mutex_);
  for (const auto& [key, counts] : counts_) {
    const MetricSink::Labels labels = {{"model", key.model},
                                       {"stream", key.stream}};
    sink.AddCounter("reflexd_log_written_bytes_total",
                    "Compressed bytes added to the experience log.", labels,
                    counts.stored_bytes);
    sink.AddCounter("reflexd_log_dropped_records_total",
                    "Records that the experience log could not keep.", labels,
                    counts.dropped_records);
  }
}

void ExperienceLog::Run() {
  TimePoint urgent_until;
  for (bool is_last = false; !is_last;) {
    AwaitNextFlush();
    {
      const MutexLock lock(mutex_);
      is_last = stopping_;
      flush_wanted_ = false;
      ++flushes_begun_;
    }
    const TimePoint start = Clock().Now();
    flush_due_ = start + kFlushPeriod;
    const auto flush = std::make_shared<std::packaged_task<absl::Status()>>(
        [this] { return durable_.AnswerWith([this] { return FlushAll(); }); });
    std::future<absl::Status> result = flush->get_future();
    start < urgent_until ? (*flush)() : writer_.Post([flush] { (*flush)(); });
    EndFlush(result.get());

    const TimePoint end = Clock().Now();
    if (end - start > kSlowFlush) urgent_until = end + kUrgency;
    if (end < sweep_due_) continue;
    sweep_due_ = end + kSweepPeriod;
    RemoveObsolete(*in_memory_);
    RemoveObsolete(durable_);
  }
  durable_.WhenAskedToFlush(nullptr);
}

void ExperienceLog::EndFlush(const absl::Status& status) {
  const MutexLock lock(mutex_);
  last_flush_ = status;
  ++flushes_ended_;
  changed_.notify_all();
}

void ExperienceLog::AwaitNextFlush() {
  while (Clock().Now() < flush_due_ && !IsAnyFilling()) {
    const MutexLock lock(mutex_);
    if (stopping_ || flush_wanted_) return;
    changed_.wait_for(mutex_, kFillingCheckPeriod);
  }
}

bool ExperienceLog::IsAnyFilling() {
  for (const auto& stepper : dispatcher_.List()) {
    for (LogProducer* producer : producers_) {
      if (producer->IsFilling(*stepper)) return true;
    }
  }
  return false;
}

absl::Status ExperienceLog::FlushAll() {
  RemoveDiscarded();
  absl::Status status;
  std::set<StreamKey> served;
  for (const auto& stepper : dispatcher_.List()) {
    for (LogProducer* producer : producers_) {
      const StreamKey key = KeyOf(*stepper, producer->stream());
      served.insert(key);
      status.Update(Flush(key, *stepper, *producer));
    }
  }
  const auto is_gone = [&](const auto& entry) {
    return !served.contains(entry.first);
  };
  // The catalog knows of a deletion a moment after the dispatcher.
  if (std::erase_if(outboxes_, is_gone) > 0)
    sweep_due_ = Clock().Now() + kFlushPeriod / 2;
  const MutexLock lock(mutex_);
  std::erase_if(counts_, is_gone);
  return status;
}

absl::Status ExperienceLog::Flush(const StreamKey& key, Stepper& stepper,
                                  LogProducer& producer) {
  Outbox& outbox = outboxes_[key];
  const int64_t dropped = producer.TakeDropped(stepper);
  if (dropped > 0) {
    Count(key, {.dropped_records = dropped});
    NoteResult(
        key,
        absl::ResourceExhaustedError(
            "records came faster than the disk or the database took them"),
        outbox);
  }
  // At such rates, the robots need the processor more than the disk needs room.
  const BlockPacker::Effort effort = producer.IsFilling(stepper)
                                         ? BlockPacker::Effort::kLeast
                                         : BlockPacker::Effort::kUsual;
  producer.Flush(stepper, [&](const LogBlock& block) {
    absl::StatusOr<PackedBlock> packed = packer_.Pack(block, effort);
    if (!packed.ok())
      return Count(key, {.dropped_records = block.summary.records});
    outbox.bytes += std::ssize(packed->bytes);
    outbox.blocks.push_back(*std::move(packed));
  });
  // The dispatcher has a new model a moment before the catalog, and the default
  // bounds might remove what the model's own would keep.
  const auto state = catalog_.StateOrBlank(key.model);
  if (!state->exists() || state->record.deleted_through() != key.generation)
    return absl::OkStatus();
  const StreamBounds bounds = producer.BoundsOf(state->record.settings());
  absl::Status status = Drain(key, bounds, outbox);
  // One block can be larger than a small stream's slack.
  if (outbox.bytes_since_trim > bounds.max_bytes / kSlackShare ||
      bounds != outbox.trimmed_to || Clock().Now() >= outbox.trim_due)
    Trim(key, bounds, outbox);
  return status;
}

absl::Status ExperienceLog::Drain(const StreamKey& key,
                                  const StreamBounds& bounds, Outbox& outbox) {
  const int64_t slack = bounds.max_bytes / kSlackShare;
  std::vector<PackedBlock>& blocks = outbox.blocks;
  size_t done = 0;
  absl::Status waiting;  // For the database to come back.
  while (done < blocks.size() &&
         (waiting.ok() || outbox.bytes > kMaxOutboxBytes)) {
    const size_t first = done;
    Counts piece;
    do {
      piece.stored_bytes += std::ssize(blocks[done].bytes);
      piece.dropped_records += blocks[done].summary.records;
    } while (++done < blocks.size() &&
             piece.stored_bytes + std::ssize(blocks[done].bytes) <=
                 std::min(slack, kLargestAppend));
    absl::Status status = waiting;
    if (waiting.ok() && bounds.max_bytes > 0) {
      if (outbox.bytes_since_trim + piece.stored_bytes > slack)
        Trim(key, bounds, outbox);
      status = SegmentsFor(bounds).Append(key, bounds,
                                          {&blocks[first], done - first});
      NoteResult(key, status, outbox);
      if (absl::IsUnavailable(status)) {
        waiting = status;
        done = first;
        continue;
      }
    }
    outbox.bytes -= piece.stored_bytes;
    outbox.bytes_since_trim += piece.stored_bytes;
    (status.ok() ? piece.dropped_records : piece.stored_bytes) = 0;
    Count(key, piece);
  }
  blocks.erase(blocks.begin(), blocks.begin() + static_cast<ptrdiff_t>(done));
  return waiting;
}

void ExperienceLog::Trim(const StreamKey& key, const StreamBounds& bounds,
                         Outbox& outbox) {
  StreamBounds lower = bounds;
  lower.max_bytes -= bounds.max_bytes / kSlackShare;
  absl::Status status = SegmentsFor(bounds).Trim(key, lower);
  // Its new bounds may have moved the stream out of memory.
  if (&SegmentsFor(bounds) != in_memory_.get())
    status.Update(in_memory_->Trim(key, {}));
  if (!status.ok()) return;
  outbox.bytes_since_trim = 0;
  outbox.trimmed_to = bounds;
  outbox.trim_due =
      Clock().Now() +
      std::min<Duration>(kLongestTrimPeriod, bounds.max_age / kSlackShare);
}

void ExperienceLog::NoteResult(const StreamKey& key, const absl::Status& status,
                               Outbox& outbox) {
  if (std::exchange(outbox.is_failing, !status.ok()) == !status.ok()) return;
  if (status.ok()) {
    return Log(LogLevel::kInfo, "log_resumed",
               {{"model", key.model}, {"stream", key.stream}});
  }
  Log(LogLevel::kWarning, "log_stopped",
      {{"model", key.model},
       {"stream", key.stream},
       {"error", status.message()}});
}

void ExperienceLog::Count(const StreamKey& key, const Counts& added) {
  const MutexLock lock(mutex_);
  Counts& counts = counts_[key];
  counts.stored_bytes += added.stored_bytes;
  counts.dropped_records += added.dropped_records;
}

// After a failure, the stream's own bounds still remove it in time.
void ExperienceLog::RemoveDiscarded() {
  std::set<StreamKey> keys;
  {
    const MutexLock lock(mutex_);
    keys.swap(discarded_);
  }
  for (const StreamKey& key : keys) durable_.Trim(key, {}).IgnoreError();
}

// A model's `deleted_through` only grows, so a replica that is behind removes
// too little, never too much.
void ExperienceLog::RemoveObsolete(SegmentStore& segments) {
  for (const StreamKey& key :
       segments.List().value_or(std::vector<StreamKey>())) {
    if (key.generation <
        catalog_.StateOrBlank(key.model)->record.deleted_through())
      segments.Trim(key, {}).IgnoreError();
  }
}

SegmentStore& ExperienceLog::SegmentsFor(const StreamBounds& bounds) const {
  return bounds.records_in_memory > 0 ? *in_memory_ : durable_;
}

}  // namespace reflexd
