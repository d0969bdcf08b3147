#include "server/sessions/stepper.h"

#include <algorithm>
#include <utility>

#include "core/base/status.h"
#include "server/sessions/replay.h"
#include "server/sessions/step_checks.h"
#include "server/sessions/step_reply.h"
#include "server/sessions/step_scan.h"

namespace reflexd {
namespace {

double EstimateSeconds(absl::Span<StepJob* const> jobs) {
  double seconds = 0;
  for (const StepJob* job : jobs) {
    if (job->refused()) continue;
    for (const VersionPtr& version : job->result.versions)
      seconds += version->EstimateSeconds(std::ssize(job->result.rows) +
                                          job->scan.logged_steps);
  }
  return seconds;
}

void Clear(StepJob& job) {
  job.result.refusal = {};
  job.result.versions.clear();
  job.scan.logged_steps = 0;
  job.claims.rows.clear();
  job.claims.guards.clear();
  job.claims.clamped_inputs.Clear();
  job.result.broke_guards = false;
  job.result.report_error = absl::OkStatus();
  job.outcomes.Clear();
}

// A report is about the last step that the robot used, which the row's state
// tells. After a reset, that can be any earlier step.
Outcomes::Standing StandingOfRow(const StepJob& job, size_t index) {
  const RowResult& row = job.result.rows[index];
  if (row.refused()) return {.is_accepted = false};
  const Session& session = *job.claims.rows[index].session;
  Outcomes::Standing standing{.counted = session.reported,
                              .end = row.step,
                              .explored = session.last.explored,
                              .version = session.version.get()};
  if (session.version != nullptr) standing.steps_here = session.last.number + 1;
  if (row.repeated || job.request.reset(index)) return standing;
  const StateToken* token = job.scan.rows[index].token;
  standing.first = token != nullptr ? token->step : session.last.number;
  standing.end = std::min(standing.end, standing.first + 1);
  return standing;
}

}  // namespace

Stepper::Stepper(ModelSnapshot snapshot, const StepperContext& context)
    : context_(context),
      model_(std::move(snapshot)),
      queue_(context.max_queue_time),
      sessions_({context.clock, context.session_ttl, context.quota,
                 context.stopped, context.source != nullptr}) {
  recorder_.Configure(*model_.snapshot());
  outcome_tally_.Configure(*model_.snapshot());
  shadow_feed_.Configure(*model_.snapshot());
}

void Stepper::Submit(StepJob& job, Receiver* receiver) {
  job.receiver = receiver;
  if (!job.request.simulated || !HoldForLearner(job)) Enqueue(job, receiver);
}

// A held job is not yet in the queue, so its wait is no sign of overload.
bool Stepper::HoldForLearner(StepJob& job) {
  const StepRequest& request = job.request;
  if (!request.explore || request.version != 0 || context_.pacer == nullptr ||
      !exploring_feed_.spent())
    return false;
  return context_.pacer->Hold(
      exploring_feed_.spent(),
      Pacer::LimitFor(request.deadline - context_.clock.Now()),
      [self = shared_from_this(), &job] {
        self->metrics_.held.Add(std::ssize(job.request.sessions));
        self->Enqueue(job, nullptr);
      });
}

void Stepper::Enqueue(StepJob& job, Receiver* receiver) {
  Clear(job);
  job.result.arrived = context_.clock.Now();
  job.lookup = {};
  const std::shared_ptr<const ModelSnapshot> snapshot = model_.snapshot();
  // Scanning a job is a sixth of what refusing it would cost.
  if (queue_.overloaded())
    job.result.refusal = {queue_.CheckRoom(*snapshot, job)};
  if (!job.refused()) ScanRequest(*snapshot->active, job);
  if (job.refused()) return job.done();

  // A few rows cost little more than one, which reads all the weights anyway.
  constexpr size_t kFewRows = 16;
  const bool alone = receiver != nullptr && receiver->serves_one_client();
  const double limit = alone ? kAloneSeconds : kInlineSeconds;
  const bool cheap = snapshot->active->EstimateSeconds(
                         std::ssize(job.request.sessions)) < limit;
  const bool gather =
      cheap && receiver != nullptr && !alone && job.size() < kFewRows;
  const absl::StatusOr<BatchSlot*> slot = queue_.Push(*snapshot, job, gather);
  if (!slot.ok()) {
    job.result.refusal = {slot.status()};
    return job.done();
  }
  if (*slot == nullptr) return;
  if (gather) return StartLater(**slot, *receiver);
  cheap ? Start(**slot, *snapshot, limit) : Post(**slot);
}

void Stepper::StartLater(BatchSlot& slot, Receiver& receiver) {
  // Captured instead, it would make the task too large to need no allocation.
  slot.keeper = shared_from_this();
  receiver.AfterReading([&slot] {
    const std::shared_ptr<Stepper> self = std::move(slot.keeper);
    self->Start(slot, *self->model_.snapshot(), kInlineSeconds);
  });
}

void Stepper::Start(BatchSlot& slot, const ModelSnapshot& snapshot,
                    double limit) {
  Admit(slot, snapshot);
  // Older versions, or jobs that were waiting, can make it dearer.
  EstimateSeconds(slot.jobs) < limit ? Run(slot) : Post(slot);
}

void Stepper::Post(BatchSlot& slot) {
  constexpr double kSlowRowSeconds = 1e-3;
  const bool slow =
      slot.size_class > 0 ||
      model_.snapshot()->active->EstimateSeconds(1) > kSlowRowSeconds;
  slot.posted = std::min(slot.posted, context_.clock.Now());
  context_.workers.Post(
      slow ? StepWorkers::Pace::kSlow : StepWorkers::Pace::kQuick,
      [self = shared_from_this(), &slot] {
        // As late as possible, so that the batch is as full as it can be.
        if (slot.jobs.empty()) self->Admit(slot, *self->model_.snapshot());
        self->Run(slot);
        self->context_.workers.Finished();
      });
}

void Stepper::Admit(BatchSlot& slot, const ModelSnapshot& snapshot) {
  queue_.Take(snapshot, slot);
  SessionManager::Detours detours;
  sessions_.Admit(snapshot, slot.jobs, detours);
  for (const StepJob* job : slot.jobs)
    metrics_.queue_time.Observe(job->result.admitted - job->result.arrived);
  for (StepJob* job : detours.to_prepare) PrepareToExplore(*job);
  for (auto& [job, fetch] : detours.fetches) {
    fetch.stepper = shared_from_this();
    fetch.then = [this, job = job](const SessionSource::Answer& answer) {
      job->lookup.confirmed = answer.confirmed;
      job->lookup.may_arrive = answer.may_arrive;
      job->lookup.outage_ended = answer.outage_ended;
      job->lookup.slow = answer.answered > job->request.deadline;
      PutBack({job});
    };
    context_.source->Fetch(std::move(fetch));
  }
}

void Stepper::PrepareToExplore(StepJob& job) {
  context_.workers.Post(StepWorkers::Pace::kSlow,
                        [self = shared_from_this(), &job] {
                          absl::Status status;
                          for (const VersionPtr& version : job.result.versions)
                            status.Update(version->PrepareToExplore());
                          Clear(job);
                          ScanRequest(*self->model_.snapshot()->active, job);
                          if (!status.ok())
                            job.result.refusal = {std::move(status)};
                          self->PutBack({&job});
                          self->context_.workers.Finished();
                        });
}

void Stepper::Run(BatchSlot& slot) {
  if (ReplaySlice(slot.jobs) &&
      slot.runner.RunSlice(slot.jobs, metrics_.batch_rows))
    return Finish(slot);
  for (StepJob* job : slot.jobs) {
    if (!job->refused()) job->result.refusal = {sessions_.CheckNotStopped()};
    RefuseIfUnwanted(*job, context_.clock);
  }
  Post(slot);  // Behind the other batches that want a thread.
}

void Stepper::Finish(BatchSlot& slot) {
  for (StepJob* job : slot.jobs) {
    slot.charges.push_back(job->charge);
    if (!job->refused()) {
      slot.cost += job->link.cost;
      CheckResult(*job, context_.clock);
    }
    if (!job->refused()) CompleteReply(*job);
    Observe(*job);
  }
  if (!slot.jobs.empty()) {
    sessions_.Commit(slot.jobs, slot.unblocked);
    if (slot.full) {
      slot.took = context_.clock.Now() -
                  std::min(slot.posted, slot.jobs.front()->result.admitted);
    }
  }
  for (StepJob* job : slot.jobs) job->done();

  slot.jobs.clear();
  if (!slot.unblocked.empty()) PutBack(std::exchange(slot.unblocked, {}));
  if (!queue_.Release(slot)) Post(slot);
}

void Stepper::Observe(StepJob& job) {
  if (job.result.broke_guards) {
    for (StepObserver* observer : observers_) observer->ObserveViolations(job);
  }
  if (job.refused()) return;
  if (const StepRequest& request = job.request; !request.reports.empty()) {
    job.result.report_error = job.outcomes.Read(
        *model_.snapshot(),
        {request.owner, request.sessions, request.marks, request.joints,
         request.reports, request.explore},
        [&job](size_t row) { return StandingOfRow(job, row); });
    for (StepObserver* observer : observers_)
      observer->ObserveOutcomes(job.outcomes.fresh());
  }
  for (StepObserver* observer : observers_) observer->Observe(job);
  if (job.request.explore) exploring_feed_.Observe(job);
}

absl::StatusOr<Stepper::Closed> Stepper::Close(const ReportedRows& rows) {
  const size_t size = rows.sessions.size();
  if (!rows.marks.empty() && rows.marks.size() != size) {
    return Invalid(
        "'marks' has %d entries for %d sessions; give one each or none",
        rows.marks.size(), size);
  }
  Closed closed;
  std::vector<Outcomes::Standing> standings(size);
  ASSIGN_OR_RETURN(closed.sessions, sessions_.Close(rows.owner, rows.sessions,
                                                    absl::MakeSpan(standings)));
  Outcomes outcomes;
  closed.report_error =
      outcomes.Read(*model_.snapshot(), rows, [&](size_t row) {
        standings[row].is_accepted = CheckSessionId(rows.sessions[row]).ok();
        return standings[row];
      });
  for (StepObserver* observer : observers_) {
    observer->ObserveOutcomes(outcomes.fresh());
    for (size_t i = 0; i < size; ++i) {
      observer->ObserveClose({rows.owner, rows.sessions[i]},
                             rows.marks.empty() ? 0 : rows.marks[i]);
    }
  }
  exploring_feed_.ObserveClose(rows, outcomes.fresh());
  return closed;
}

void Stepper::PutBack(absl::Span<StepJob* const> jobs) {
  for (BatchSlot* slot : queue_.PutBack(*model_.snapshot(), jobs)) Post(*slot);
}

}  // namespace reflexd
