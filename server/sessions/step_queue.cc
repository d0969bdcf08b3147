#include "server/sessions/step_queue.h"

#include <algorithm>

#include "core/base/status.h"
#include "core/base/text.h"
#include "server/sessions/step_workers.h"

namespace reflexd {
namespace {

constexpr int64_t kMaxQueuedBytes = int64_t{256} << 20;

Duration CostOfRows(const Version& version, int64_t rows) {
  constexpr double kBookkeepingSeconds = 0.2e-6;
  return rows *
         DurationOf(version.placement().seconds_per_row + kBookkeepingSeconds);
}

// A batch takes no further job once it costs this much. More rows would gain
// little, and delay the first ones.
Duration CostOfFullBatch(const Version& version) {
  const double seconds =
      std::max(2e-3, 4 * version.placement().seconds_per_batch);
  return std::clamp(DurationOf(seconds), CostOfRows(version, 32),
                    CostOfRows(version, 1024));
}

// Each class holds jobs of up to 30 times the cost of those in the one before.
size_t SizeClassOf(const Version& version, const StepJob& job) {
  const Duration small =
      std::max(DurationOf(kLongWorkSeconds), CostOfRows(version, 8));
  if (job.link.cost <= small) return 0;
  return job.link.cost <= 30 * small ? 1 : 2;
}

// Roughly what a waiting job holds, its call included.
int64_t Footprint(const StepJob& job) {
  size_t bytes = 16 * 1024 + job.size() * 256;
  for (const InputTensor& input : job.request.inputs) {
    bytes += input.values.size_in_bytes();
  }
  for (const absl::string_view state : job.request.states) {
    bytes += state.size();
  }
  // So that any request which the server reads fits an empty queue.
  return std::min(static_cast<int64_t>(bytes), kMaxQueuedBytes / 2);
}

}  // namespace

StepQueue::StepQueue(Duration longest_wait)
    : classes_{SizeClass(longest_wait), SizeClass(longest_wait),
               SizeClass(longest_wait)},
      bytes_(kMaxQueuedBytes) {}

absl::Status StepQueue::CheckRoom(const ModelSnapshot& snapshot, StepJob& job) {
  const MutexLock lock(mutex_);
  return Judge(snapshot, job);
}

absl::StatusOr<BatchSlot*> StepQueue::Push(const ModelSnapshot& snapshot,
                                           StepJob& job, bool gather) {
  const MutexLock lock(mutex_);
  RETURN_IF_ERROR(Judge(snapshot, job));
  hold_back_.NoteRequest(job.result.arrived);
  bytes_.Add(*job.charge.account, job.charge.bytes);
  const size_t index = SizeClassOf(*snapshot.active, job);
  classes_[index].waiting.PushBack(job.request.owner, job);
  BatchSlot* slot = IdleSlot(*snapshot.active, index);
  if (slot != nullptr && gather) classes_[index].gathering = slot;
  return slot;
}

std::vector<BatchSlot*> StepQueue::PutBack(const ModelSnapshot& snapshot,
                                           absl::Span<StepJob* const> jobs) {
  std::vector<BatchSlot*> slots;
  const MutexLock lock(mutex_);
  for (size_t i = jobs.size(); i-- > 0;) {
    const size_t index = SizeClassOf(*snapshot.active, *jobs[i]);
    classes_[index].waiting.PushFront(jobs[i]->request.owner, *jobs[i]);
    if (BatchSlot* slot = IdleSlot(*snapshot.active, index))
      slots.push_back(slot);
  }
  return slots;
}

void StepQueue::Take(const ModelSnapshot& snapshot, BatchSlot& slot) {
  Duration room = CostOfFullBatch(*snapshot.active);
  const MutexLock lock(mutex_);
  SizeClass& own = classes_[slot.size_class];
  if (own.gathering == &slot) own.gathering = nullptr;
  while (!own.waiting.empty() && room > Duration::zero()) {
    StepJob& job = own.waiting.Pop(room);
    room -= job.link.cost;
    slot.jobs.push_back(&job);
  }
  slot.full = room <= Duration::zero();
}

bool StepQueue::Release(BatchSlot& slot) {
  const MutexLock lock(mutex_);
  SizeClass& own = classes_[slot.size_class];
  for (const QueueCharge& charge : slot.charges)
    bytes_.Add(*charge.account, -charge.bytes);
  if (slot.full && slot.cost > Duration::zero())
    own.backlog.Learn(slot.cost, slot.took);
  slot.charges.clear();
  slot.cost = {};
  slot.posted = kNever;
  if (!own.waiting.empty()) return false;
  own.idle_slots.push_back(&slot);
  return true;
}

bool StepQueue::idle() const {
  const MutexLock lock(mutex_);
  return std::ranges::all_of(classes_, [](const SizeClass& size_class) {
    return size_class.idle_slots.size() == size_class.slots.size();
  });
}

absl::Status StepQueue::Judge(const ModelSnapshot& snapshot, StepJob& job) {
  absl::Status status = JudgeWait(snapshot, job);
  if (status.ok()) return status;
  const TimePoint now = job.result.arrived;
  hold_back_.NoteRequest(now);
  SetRetryAfter(status, hold_back_.Refuse(job.request.owner, now));
  return status;
}

absl::Status StepQueue::JudgeWait(const ModelSnapshot& snapshot, StepJob& job) {
  const Version& active = *snapshot.active;
  const absl::string_view owner = job.request.owner;
  job.link.cost = CostOfRows(
      active, std::ssize(job.request.sessions) + job.scan.logged_steps);
  job.charge = {&bytes_.AccountOf(owner), Footprint(job)};
  if (const auto answer = bytes_.Ask(*job.charge.account, job.charge.bytes);
      answer != ShareLedger::Answer::kGranted) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "model '%s' has too many steps waiting%s; slow down, or add a replica",
        snapshot.name,
        answer == ShareLedger::Answer::kFull ? "" : " from " + Quote(owner)));
  }

  SizeClass& own = classes_[SizeClassOf(active, job)];
  const int threads = active.placement().backend->concurrency();
  const Duration batch = CostOfFullBatch(active);
  const bool crowded = own.idle_slots.empty() &&
                       std::ssize(own.slots) >= threads &&
                       own.waiting.cost() > batch;
  absl::Status status = own.backlog.Judge(
      {.cost = job.link.cost,
       .ahead = crowded ? own.waiting.CostAhead(owner, batch) : Duration(),
       .now = job.result.arrived,
       .deadline = job.request.deadline,
       .threads = threads,
       .crowded = crowded,
       .waited = job.receiver == nullptr ? Duration() : job.receiver->waited(),
       .lasting = hold_back_.IsHolding(job.result.arrived)});
  if (!status.ok() || !crowded)
    overloaded_.store(!status.ok(), std::memory_order_relaxed);
  return status;
}

BatchSlot* StepQueue::IdleSlot(const Version& active, size_t size_class) {
  SizeClass& own = classes_[size_class];
  if (own.gathering != nullptr) return nullptr;
  if (own.idle_slots.empty()) {
    if (std::ssize(own.slots) >= active.placement().backend->concurrency())
      return nullptr;
    own.slots.emplace_back().size_class = size_class;
    return &own.slots.back();
  }
  BatchSlot* slot = own.idle_slots.back();
  own.idle_slots.pop_back();
  return slot;
}

}  // namespace reflexd
