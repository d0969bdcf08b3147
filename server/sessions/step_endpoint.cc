#include "server/sessions/step_endpoint.h"

#include <algorithm>
#include <utility>

#include "core/base/status.h"
#include "core/base/text.h"
#include "server/sessions/step_scan.h"
#include "server/sessions/token_schedule.h"

namespace reflexd {
namespace {

// At least the size of the reply, if no row is on an older version or a canary.
size_t ReplyBytes(const ModelSnapshot& snapshot, const StepRequest& request) {
  const Version* learning =
      snapshot.LearningFor(request.explore, request.version);
  const Version& version = learning != nullptr ? *learning : *snapshot.active;
  constexpr int64_t kNumbersBytes = 28;
  const Plan& plan = version.plan();
  int64_t row = kNumbersBytes + plan.output_size() * int64_t{sizeof(float)};
  if (request.return_states) row += TokenBytes(snapshot, version, request);
  // A larger one is refused for its size.
  return std::min(row * std::ssize(request.sessions), kMaxReplyBytes);
}

}  // namespace

absl::StatusOr<std::shared_ptr<Stepper>> StepEndpoint::StepperFor(
    const Caller& caller, absl::string_view model) const {
  if (caller.role >= Role::kRobot) return dispatcher_.Find(model);
  return absl::PermissionDeniedError(
      "running a model needs a robot's or an operator's token");
}

absl::StatusOr<std::shared_ptr<const ModelSnapshot>> StepEndpoint::Find(
    const Caller& caller, absl::string_view model) const {
  ASSIGN_OR_RETURN(const auto stepper, StepperFor(caller, model));
  return stepper->model().snapshot();
}

void StepEndpoint::Step(const Caller& caller, absl::string_view model,
                        StepJob& job, Receiver& receiver) const {
  job.request.owner = caller.name;
  job.request.max_log_bytes = dispatcher_.max_log_bytes();
  auto stepper = StepperFor(caller, model);
  if (!stepper.ok()) {
    job.result.refusal = {stepper.status()};
    return job.done();
  }
  const size_t bytes = ReplyBytes(*(*stepper)->model().snapshot(), job.request);
  job.result.refusal = {receiver.ReserveReply(bytes)};
  if (job.refused()) return job.done();
  // Even a cheap step writes its whole reply, so a large one leaves the loop.
  receiver.RunSized(bytes, [stepper = *std::move(stepper), &job, &receiver] {
    stepper->Submit(job, &receiver);
  });
}

absl::Status StepEndpoint::Evaluate(const Caller& caller,
                                    const Evaluation& evaluation,
                                    TimePoint deadline, Receiver& receiver,
                                    std::function<bool()> run) const {
  RETURN_IF_ERROR(receiver.ReserveReply(
      ElementCount(evaluation.leading_axes()) *
      evaluation.version().plan().output_size() * sizeof(float)));
  return dispatcher_.evaluations().Submit(caller.name, evaluation, deadline,
                                          std::move(run));
}

void StepEndpoint::Close(const Caller& caller, CloseRequest request,
                         Closed then) const {
  const absl::string_view owner = request.owner.value_or(caller.name);
  if (owner != caller.name && caller.role < Role::kOperator) {
    return then(absl::PermissionDeniedError(absl::StrFormat(
        "closing the sessions of %s needs an operator's token", Quote(owner))));
  }
  const bool all = request.owner && request.sessions.empty();
  if (all && request.model.empty())
    return CloseAll(owner, dispatcher_.List(), std::move(then));
  const auto stepper = StepperFor(caller, request.model);
  if (!stepper.ok()) return then(stepper.status());
  if (all) return CloseAll(owner, {*stepper}, std::move(then));

  SessionSource* source = dispatcher_.source();
  // Or else a copy that a stopped replica saved would outlive the close.
  SessionSource::FetchRequest fetch{.stepper = *stepper, .owner = owner};
  for (const absl::string_view id : request.sessions) {
    if (source != nullptr && CheckSessionId(id).ok())
      fetch.sessions.push_back({id, SessionSource::Need::kSaved});
  }
  fetch.then = [stepper = *stepper, owner, request = std::move(request),
                then = std::move(then)](const SessionSource::Answer&) {
    then(stepper->Close({owner, request.sessions, request.marks, request.joints,
                         request.reports, request.explore}));
  };
  source == nullptr ? fetch.then({}) : source->Fetch(std::move(fetch));
}

void StepEndpoint::CloseAll(absl::string_view owner,
                            std::vector<std::shared_ptr<Stepper>> steppers,
                            Closed then) const {
  // It walks whole tables, which takes too long for the caller's thread.
  dispatcher_.PostChore(
      [owner, steppers = std::move(steppers), then = std::move(then)] {
        int64_t closed = 0;
        for (const auto& stepper : steppers) {
          const auto count = stepper->sessions().CloseAll(owner);
          if (!count.ok()) return then(count.status());
          closed += *count;
        }
        then(Stepper::Closed{closed});
      });
}

}  // namespace reflexd
