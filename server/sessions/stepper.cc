#include "server/sessions/stepper.h"

#include <algorithm>
#include <utility>

#include "core/base/status.h"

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

// Roughly what a waiting job holds, its call included.
int64_t Footprint(const StepJob& job) {
  size_t bytes = 16 * 1024 + job.request.sessions.size() * 2 * sizeof(StepRow);
  for (const InputTensor& input : job.request.inputs) {
    bytes += input.values.size() * sizeof(float);
  }
  for (const absl::string_view state : job.request.states) {
    bytes += state.size();
  }
  return static_cast<int64_t>(bytes);
}

bool IsCheap(absl::Span<StepJob* const> jobs) {
  double seconds = 0;
  for (const StepJob* job : jobs) {
    for (const VersionPtr& version : job->versions) {
      seconds += version->EstimateSeconds(std::ssize(job->rows));
    }
  }
  return seconds < kInlineSeconds;
}

}  // namespace

Stepper::Stepper(Lineup lineup, const StepperContext& context)
    : context_(context),
      model_(std::move(lineup)),
      table_(context.quota),
      backlog_(context.max_queue_time),
      oldest_use_(context.clock.Now()) {
  recorder_.SetLimit(model_.lineup()->record_rows);
}

void Stepper::Submit(StepJob& job, Receiver* receiver) {
  job.arrival = context_.clock.Now();
  job.refusal = {};
  // Scanning a job is a sixth of what refusing it would cost.
  if (overloaded_.load(std::memory_order_relaxed)) {
    const std::shared_ptr<const Lineup> lineup = model_.lineup();
    const MutexLock lock(mutex_);
    job.refusal = {CheckRoom(*lineup->active, job)};
  }
  job.refused() ? job.rows.clear() : job.Prepare();
  if (job.refused()) return job.done();
  Enqueue(job, receiver);
}

void Stepper::Enqueue(StepJob& job, Receiver* receiver) {
  const std::shared_ptr<const Lineup> lineup = model_.lineup();
  const bool seems_cheap =
      lineup->active->EstimateSeconds(std::ssize(job.rows)) < kInlineSeconds;
  const size_t concurrency = lineup->active->placement().backend->concurrency();
  // A few rows cost little more than one, which reads all the weights anyway.
  constexpr size_t kFewRows = 16;
  const bool gathers =
      receiver != nullptr && seems_cheap && job.rows.size() < kFewRows;
  job.next_in_queue = nullptr;

  Shift* shift = nullptr;
  absl::Status accepted;
  {
    const MutexLock lock(mutex_);
    // One that is back from the source is still counted.
    if (!job.fetched) accepted = CheckRoom(*lineup->active, job);
    if (accepted.ok()) {
      if (!job.fetched) queued_bytes_ += Footprint(job);
      backlog_.Add(job.cost);
      (queue_head_ == nullptr ? queue_head_ : queue_tail_->next_in_queue) =
          &job;
      queue_tail_ = &job;
      if (idle_shifts_.empty() && shifts_.size() < concurrency) {
        idle_shifts_.push_back(&shifts_.emplace_back());
      }
      if (!idle_shifts_.empty() && gathering_ == nullptr) {
        shift = idle_shifts_.back();
        idle_shifts_.pop_back();
        if (gathers) gathering_ = shared_from_this();
      }
    }
  }
  if (!accepted.ok()) {
    job.refusal = {std::move(accepted)};
    return job.done();
  }
  if (shift == nullptr) return;  // Another batch will take it.
  if (!seems_cheap) return PostBatch(shift);
  if (!gathers) return StartBatch(*lineup, shift);
  receiver->AfterReading([this, shift] {
    std::shared_ptr<Stepper> self;
    {
      const MutexLock lock(mutex_);
      self.swap(gathering_);
    }
    StartBatch(*model_.lineup(), shift);
  });
}

void Stepper::StartBatch(const Lineup& lineup, Shift* shift) {
  TakeJobs(lineup, *shift);
  // Older versions, or jobs that were waiting, can make it dearer.
  IsCheap(shift->jobs) ? RunBatch(shift) : PostBatch(shift);
}

absl::Status Stepper::CheckRoom(const Version& active, StepJob& job) {
  if (queued_bytes_ >= kMaxQueuedBytes) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "model '%s' has too many steps waiting; slow down, or add a replica",
        model_.name()));
  }
  const int threads = active.placement().backend->concurrency();
  job.cost = CostOfRows(active, std::ssize(job.request.sessions));
  const bool crowded = idle_shifts_.empty() && std::ssize(shifts_) >= threads &&
                       backlog_.owed() > CostOfFullBatch(active);
  absl::Status status = backlog_.Judge(
      {job.cost, job.arrival, job.request.deadline, threads, crowded});
  if (!status.ok() || !crowded)
    overloaded_.store(!status.ok(), std::memory_order_relaxed);
  return status;
}

void Stepper::PostBatch(Shift* shift) {
  shift->posted = context_.clock.Now();
  context_.workers.Post(model_.lineup()->active->EstimateSeconds(1),
                        [self = shared_from_this(), shift] {
                          // As late as possible, so that the batch is as full
                          // as it can be.
                          if (shift->jobs.empty())
                            self->TakeJobs(*self->model_.lineup(), *shift);
                          self->RunBatch(shift);
                          self->context_.workers.Finished();
                        });
}

void Stepper::TakeJobs(const Lineup& lineup, Shift& shift) {
  const MutexLock lock(mutex_);
  const Admission admission = AdmissionNow();
  Duration room = CostOfFullBatch(*lineup.active);
  shift.full = false;
  // Stopping at a job whose session is in flight keeps the queue fair.
  while (queue_head_ != nullptr && !shift.full) {
    StepJob* job = queue_head_;
    if (SessionSource::Wish wish = WishOf(lineup, *job, admission);
        !wish.ids.empty()) {
      queue_head_ = job->next_in_queue;
      backlog_.Remove(job->cost);
      job->fetched = true;
      wish.stepper = shared_from_this();
      wish.then = [this, job] { Enqueue(*job, nullptr); };
      context_.source->Fetch(std::move(wish));
      continue;
    }
    if (!admission.Admit(lineup, *job)) return;
    queue_head_ = job->next_in_queue;
    backlog_.Remove(job->cost);
    queued_bytes_ -= Footprint(*job);
    if (job->fetched && admission.now > job->request.deadline)
      NoteSoughtInVain(*job);
    job->admitted = admission.now;
    metrics_.queue_time.Observe(admission.now - job->arrival);
    if (!job->refused()) room -= job->cost;
    shift.full = room <= Duration::zero();
    shift.jobs.push_back(job);
  }
}

SessionSource::Wish Stepper::WishOf(const Lineup& lineup, StepJob& job,
                                    const Admission& admission) {
  const StepRequest& request = job.request;
  SessionSource::Wish wish{.owner = request.owner};
  if (context_.source == nullptr || job.fetched || admission.stopped)
    return wish;
  for (size_t i = 0; i < job.rows.size(); ++i) {
    if (job.rows[i].refused()) continue;
    const Session* session =
        table_.Find({request.owner, request.sessions[i]}, job.positions[i]);
    const StateToken* token = job.rows[i].token;
    // The copy here is stale if the robot has been elsewhere meanwhile.
    if (session != nullptr && session->last_used >= admission.expired_before &&
        (request.steps.empty() ||
         request.steps[i] <= session->last.number + 1 ||
         (token != nullptr && token->step <= session->last.number)))
      continue;
    if (admission.now < sought_until_ &&
        sought_.contains(absl::HashOf(request.owner, request.sessions[i])))
      continue;
    wish.ids.push_back(request.sessions[i]);
    if (token != nullptr && token->version > lineup.versions.rbegin()->first)
      wish.lacks_weights = true;
  }
  return wish;
}

void Stepper::NoteSoughtInVain(const StepJob& job) {
  if (const TimePoint now = context_.clock.Now(); now >= sought_until_) {
    sought_.clear();
    sought_until_ = now + std::chrono::seconds(2);
  }
  for (const absl::string_view id : job.request.sessions)
    sought_.insert(absl::HashOf(job.request.owner, id));
}

void Stepper::Fetch(absl::string_view owner, std::vector<absl::string_view> ids,
                    std::function<void()> then) {
  if (context_.source == nullptr || context_.stopped) return then();
  std::erase_if(ids,
                [](absl::string_view id) { return !CheckSessionId(id).ok(); });
  context_.source->Fetch(
      {shared_from_this(), owner, std::move(ids), false, std::move(then)});
}

void Stepper::RunBatch(Shift* shift) {
  shift->runner.Run(shift->jobs, metrics_.batch_rows);
  // While the sessions are claimed, which keeps each one's rows in order.
  if (recorder_.on()) {
    for (const StepJob* job : shift->jobs) recorder_.Add(*job);
  }
  {
    const MutexLock lock(mutex_);
    const Admission admission = AdmissionNow();
    Duration ran{};
    for (StepJob* job : shift->jobs) {
      admission.Commit(*job);
      if (!job->refused()) ran += job->cost;
    }
    if (shift->full && ran > Duration::zero())
      backlog_.Learn(
          ran, admission.now -
                   std::min(shift->posted, shift->jobs.front()->admitted));
  }
  for (StepJob* job : shift->jobs) job->done();
  shift->jobs.clear();
  shift->posted = kNever;
  {
    const MutexLock lock(mutex_);
    if (queue_head_ == nullptr || Admission::MustWait(table_, *queue_head_)) {
      // Whoever holds that job's session passes here after its commit.
      idle_shifts_.push_back(shift);
      return;
    }
  }
  PostBatch(shift);
}

Admission Stepper::AdmissionNow() {
  const TimePoint now = context_.clock.Now();
  return {table_, metrics_, now,
          context_.session_ttl == Duration::zero() ? TimePoint::min()
                                                   : now - context_.session_ttl,
          context_.stopped};
}

bool Stepper::idle() const {
  const MutexLock lock(mutex_);
  return idle_shifts_.size() == shifts_.size();
}

}  // namespace reflexd
