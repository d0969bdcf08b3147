// What callers ask of a job. Each command runs on the job's thread.

#include <utility>

#include "core/base/status.h"
#include "server/observe/audit.h"
#include "server/training/job.h"
#include "server/training/publishing.h"

namespace reflexd {

void Job::Start(Graph graph, Cancelled cancelled, Done done) {
  Enqueue({[this, graph = std::move(graph), cancelled = std::move(cancelled)] {
             return StartLearner(graph, cancelled);
           },
           std::move(done)});
}

void Job::Resume(RequestKey request, Done done) {
  const auto resume = [this, request] {
    const api::JobState state = record_.job().state();
    if (learner_ != nullptr) return SaveJob(context_.store, record_, request);
    if (state == api::JOB_STATE_SUCCEEDED || state == api::JOB_STATE_DIVERGED)
      return NotRunning("be resumed");
    return ResumeFromCheckpoint(request);
  };
  Enqueue({resume, std::move(done), std::move(request)});
}

void Job::Cancel(RequestKey request, Done done) {
  const auto cancel = [this, request] {
    // It is saved again, since the first attempt may have failed at that.
    if (record_.job().state() == api::JOB_STATE_CANCELLED)
      return SaveJob(context_.store, record_, request);
    if (learner_ == nullptr) return NotRunning("be cancelled");
    // A full disk must not keep a job, and so its dataset, from being removed.
    if (const absl::Status saved = LastCheckpoint();
        absl::IsResourceExhausted(saved)) {
      AddNotice(
          *record_.mutable_job(),
          absl::StrFormat("The steps after step %d were not saved: %s.",
                          record_.job().checkpoint_step(), saved.message()));
    } else {
      RETURN_IF_ERROR(EndOnError(saved));
    }
    return Stop(api::JOB_STATE_CANCELLED, "", request);
  };
  Enqueue({cancel, std::move(done), std::move(request)});
}

void Job::Finish(RequestKey request, Done done) {
  const auto finish = [this, request] {
    if (record_.job().state() == api::JOB_STATE_SUCCEEDED)
      return SaveJob(context_.store, record_, request);
    return learner_ == nullptr ? NotRunning("be finished")
                               : EndOnError(Succeed(request));
  };
  Enqueue({finish, std::move(done), std::move(request)});
}

void Job::Delete(RequestKey request, Done done) {
  const auto remove = [this, request] {
    if (learner_ != nullptr) return NotRunning("be deleted; cancel it first");
    RETURN_IF_ERROR(context_.store.RemoveObject(key_, request.ToReceipt()));
    DropOwnedDatasets();
    deleted_ = true;
    return absl::OkStatus();
  };
  Enqueue({remove, std::move(done), std::move(request)});
}

void Job::Publish(const api::PublishJobRequest& request,
                  api::PublishJobResponse& response, Done done) {
  const auto publish = [&, author = ActingAs::Current()] {
    const ActingAs acting(author);
    if (learner_ != nullptr) {
      // If it has diverged, the refusal below says so.
      const absl::Status saved = EndOnError(Checkpoint());
      if (!absl::IsOutOfRange(saved)) RETURN_IF_ERROR(saved);
    }
    const absl::Status status =
        PublishOnRequest(context_.catalog, context_.store, context_.devices,
                         record_, request, response);
    // The commit may have been made, so the job must be read from the store.
    if (leased_ && absl::IsUnavailable(status)) return EndOnError(status);
    Announce();
    return status;
  };
  Enqueue({publish, std::move(done), RequestKey::Of(request), &response});
}

void Job::Feed(absl::Span<const InputTensor> batch,
               api::FeedJobResponse& response, Done done) {
  const auto feed = [this, batch, &response]() -> absl::Status {
    if (learner_ == nullptr) return NotRunning("be fed");
    ASSIGN_OR_RETURN(const Learner::Update update, learner_->Accept(batch));
    const uint64_t before = learner_->steps();
    const absl::StatusOr<double> loss = update();
    RETURN_IF_ERROR(EndOnError(loss.status()));
    response.set_loss(*loss);
    response.set_step(learner_->steps());
    return response.step() == before ? absl::OkStatus()
                                     : EndOnError(AfterSteps(before));
  };
  Enqueue({feed, std::move(done)});
}

}  // namespace reflexd
