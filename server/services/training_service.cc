#include <algorithm>
#include <atomic>
#include <cstring>

#include "core/base/status.h"
#include "server/experience/recording_download.h"
#include "server/services/convert.h"
#include "server/services/pooled_handlers.h"
#include "server/training/compute_gradients.h"
#include "server/training/jobs.h"
#include "server/transport/router.h"

namespace reflexd {
namespace {

template <typename Request>
void LogTrainingChange(const Author& author, const Request& request) {
  const ActingAs acting(author);
  if constexpr (std::is_same_v<Request, api::DeleteDatasetRequest>) {
    LogChange("training_changed", "dataset", request.dataset(), "");
  } else if constexpr (requires { request.job(); } &&
                       !std::is_same_v<Request, api::GetJobRequest>) {
    LogChange("training_changed", "job", request.job(), "");
  }
}

// A method with one request and one response. `Function` calls its last
// argument once, at once or later.
template <typename Request, typename Response>
class TrainingCall final : public Handler {
 public:
  using Function = std::function<void(const Request&, Response&, Job::Done)>;
  TrainingCall(WorkQueue& queue, Function function)
      : queue_(queue), function_(std::move(function)) {}

  Message& request() override { return request_; }
  void OnRequest(RpcCall& call) override {
    PostCall(queue_, call, [this, &call, function = function_] {
      function(request_, response_,
               [this, &call,
                author = ActingAs::Current()](const absl::Status& status) {
                 if (status.ok()) LogTrainingChange(author, request_);
                 call.ReplyOrFinish(status, response_);
               });
    });
  }

 private:
  WorkQueue& queue_;
  Function function_;
  Request request_;
  Response response_;
};

class JobStartHandler final : public Handler {
 public:
  JobStartHandler(Jobs& jobs, WorkQueue& queue) : jobs_(jobs), queue_(queue) {}

  Message& request() override { return request_; }
  void OnRequest(RpcCall& call) override {
    PostCall(queue_, call, [this, &call] {
      const absl::Status status = jobs_.Start(
          request_, [&call] { return call.cancelled(); }, response_);
      if (status.ok())
        LogChange("training_changed", "job", response_.id(),
                  "model " + response_.model());
      call.ReplyOrFinish(status, response_);
    });
  }

 private:
  Jobs& jobs_;
  WorkQueue& queue_;
  api::StartJobRequest request_;
  api::Job response_;
};

// A dataset holds floats, and refuses whole numbers that those would round.
// Some of a recording's are that large, but only a replay needs them exactly.
void RoundRecordedNumbers(api::Tensor& piece) {
  const std::string& name = piece.name();
  const std::string stem = name.substr(0, name.find_last_not_of('_') + 1);
  const std::string& raw = piece.raw();
  if (piece.dtype() != api::DATA_TYPE_INT64 || !piece.values().empty() ||
      raw.size() % sizeof(int64_t) != 0 ||
      (stem != "version" && stem != "revision" && stem != "step_key"))
    return;
  for (size_t at = 0; at < raw.size(); at += sizeof(int64_t)) {
    int64_t number = 0;
    std::memcpy(&number, raw.data() + at, sizeof(number));
    piece.add_values(static_cast<float>(number));
  }
  piece.clear_raw();
}

class DatasetUploadHandler final : public Handler {
 public:
  DatasetUploadHandler(Jobs& jobs, WorkQueue& queue)
      : jobs_(jobs), queue_(queue), share_(jobs.context().memory) {}

  Message& request() override { return request_; }
  void OnRequest(RpcCall& call) override {
    PostCall(queue_, call, [this, &call] {
      absl::Status status = AddPieces();
      status.ok() ? call.Read() : call.Finish(std::move(status));
    });
  }
  void OnRequestsEnd(RpcCall& call) override {
    PostCall(queue_, call, [this, &call] {
      const absl::Status status = Save(call);
      share_.Release();  // For the job that the client starts next.
      call.ReplyOrFinish(status, response_);
    });
  }

 private:
  absl::Status AddPieces() {
    if (!request_.request_id().empty()) request_id_ = request_.request_id();
    std::ranges::for_each(*request_.mutable_arrays(), RoundRecordedNumbers);
    std::vector<InputTensor> pieces;
    RETURN_IF_ERROR(reader_.Read(request_.arrays(), pieces));
    for (const InputTensor& piece : pieces)
      RETURN_IF_ERROR(collector_.Add(piece));
    return absl::OkStatus();
  }

  absl::Status Save(const RpcCall& call) {
    ASSIGN_OR_RETURN(const Arrays arrays, std::move(collector_).Finish());
    if (call.cancelled())
      return absl::CancelledError("the upload was cancelled");
    ASSIGN_OR_RETURN(response_,
                     jobs_.context().datasets.Add(arrays, request_id_));
    LogChange("training_changed", "dataset", response_.id(),
              "SHA-256 " + response_.sha256());
    return absl::OkStatus();
  }

  Jobs& jobs_;
  WorkQueue& queue_;
  MemoryBudget::Share share_;
  ArrayCollector collector_{share_};
  TensorReader reader_;
  std::string request_id_;
  api::UploadDatasetRequest request_;
  api::Dataset response_;
};

class JobWatchHandler final : public Handler {
 public:
  JobWatchHandler(Jobs& jobs, WorkQueue& queue) : jobs_(jobs), queue_(queue) {}

  Message& request() override { return request_; }
  void OnRequest(RpcCall& call) override {
    PostCall(queue_, call, [this, &call] {
      auto job = jobs_.Find(request_.job());
      if (!job.ok()) return call.Finish(job.status());
      job_ = *std::move(job);
      Send(call);
    });
  }
  void OnSent(RpcCall& call) override {
    if (sent_->state() != api::JOB_STATE_RUNNING || cancelled_)
      return call.Finish(absl::OkStatus());
    waited_ = true;
    job_->AwaitChange(sent_, this, [this, &call] {
      cancelled_ ? call.Finish(absl::CancelledError()) : Send(call);
    });
  }
  void OnCancel() override {
    cancelled_ = true;
    if (waited_) job_->Interrupt(this);
  }

 private:
  void Send(RpcCall& call) {
    sent_ = job_->report();
    call.Reply(*sent_);
  }

  Jobs& jobs_;
  WorkQueue& queue_;
  std::shared_ptr<Job> job_;
  bool waited_ = false;  // Only then may the call's own thread use `job_`.
  std::shared_ptr<const api::Job> sent_;
  std::atomic<bool> cancelled_ = false;
  api::WatchJobRequest request_;
};

class JobFeedHandler final : public Handler {
 public:
  JobFeedHandler(Jobs& jobs, WorkQueue& queue) : jobs_(jobs), queue_(queue) {}

  Message& request() override { return request_; }
  void OnRequest(RpcCall& call) override {
    PostCall(queue_, call, [this, &call] {
      if (!request_.job().empty() && request_.job() != id_) {
        id_ = request_.job();
        job_ = jobs_.Find(id_);
        if (job_.ok()) LogChange("training_changed", "job", id_, "");
      }
      absl::Status status = job_.status();
      if (status.ok()) status = reader_.Read(request_.arrays(), batch_);
      if (!status.ok()) return call.Finish(std::move(status));
      (*job_)->Feed(batch_, response_, [this, &call](const absl::Status& fed) {
        call.ReplyOrFinish(fed, response_);
      });
    });
  }

 private:
  Jobs& jobs_;
  WorkQueue& queue_;
  std::string id_;
  absl::StatusOr<std::shared_ptr<Job>> job_ =
      absl::NotFoundError("name the job in the first message");
  TensorReader reader_;
  std::vector<InputTensor> batch_;
  api::FeedJobRequest request_;
  api::FeedJobResponse response_;
};

struct TrainingRegistrar {
  Router& router;
  Jobs& jobs;
  TrainingThreads& threads;

  void Add(const std::string& method, HandlerFactory make) const {
    router.Add("reflex.v1.Training." + method, std::move(make));
  }

  template <typename Request, typename Response>
  void Later(
      const std::string& method, WorkQueue& queue,
      typename TrainingCall<Request, Response>::Function function) const {
    Add(method, [&queue, function] {
      return std::make_unique<TrainingCall<Request, Response>>(queue, function);
    });
  }

  template <typename Request, typename Response>
  void Now(const std::string& method, WorkQueue& queue,
           absl::Status (*function)(Jobs&, const Request&, Response&)) const {
    Later<Request, Response>(
        method, queue,
        [&jobs = jobs, function](const Request& request, Response& response,
                                 const Job::Done& done) {
          done(function(jobs, request, response));
        });
  }

  // For a command that is answered with the job.
  template <typename Request>
  void Command(const std::string& method,
               void (Job::*command)(RequestKey, Job::Done)) const {
    Later<Request, api::Job>(
        method, threads.quick,
        [&jobs = jobs, command](const Request& request, api::Job& response,
                                const Job::Done& done) {
          const auto job = jobs.Find(request.job());
          if (!job.ok()) return done(job.status());
          ((**job).*command)(
              RequestKey::Of(request),
              [job = job->get(), &response, done](const absl::Status& status) {
                response = *job->report();
                done(status);
              });
        });
  }
};

absl::Status ListDatasets(Jobs& jobs,
                          const api::ListDatasetsRequest& /*request*/,
                          api::ListDatasetsResponse& response) {
  ASSIGN_OR_RETURN(const auto datasets, jobs.context().datasets.List());
  for (const api::Dataset& dataset : datasets)
    *response.add_datasets() = dataset;
  return absl::OkStatus();
}

absl::Status DeleteDataset(Jobs& jobs, const api::DeleteDatasetRequest& request,
                           api::DeleteDatasetResponse& /*response*/) {
  return jobs.DeleteDataset(request.dataset(), RequestKey::Of(request));
}

absl::Status ResumeJob(Jobs& jobs, const api::ResumeJobRequest& request,
                       api::Job& response) {
  return jobs.Resume(request.job(), RequestKey::Of(request), response);
}

absl::Status DeleteJob(Jobs& jobs, const api::DeleteJobRequest& request,
                       api::DeleteJobResponse& /*response*/) {
  return jobs.Delete(request.job(), RequestKey::Of(request));
}

absl::Status GetJob(Jobs& jobs, const api::GetJobRequest& request,
                    api::Job& response) {
  ASSIGN_OR_RETURN(const auto job, jobs.Find(request.job()));
  response = *job->report();
  return absl::OkStatus();
}

absl::Status ListJobs(Jobs& jobs, const api::ListJobsRequest& request,
                      api::ListJobsResponse& response) {
  jobs.Refresh().IgnoreError();
  for (const auto& job : jobs.List()) {
    if (!request.model().empty() && job->model() != request.model()) continue;
    api::Job& listed = *response.add_jobs() = *job;
    listed.clear_history();
  }
  return absl::OkStatus();
}

absl::Status ComputeGradientsRpc(Jobs& jobs,
                                 const api::ComputeGradientsRequest& request,
                                 api::ComputeGradientsResponse& response) {
  TensorReader reader;
  std::vector<InputTensor> arrays;
  RETURN_IF_ERROR(reader.Read(request.arrays(), arrays));
  const TrainingContext& context = jobs.context();
  return ComputeGradients(context.catalog, context.devices, context.memory,
                          request, arrays, response);
}

}  // namespace

void AddTrainingService(Router& router, Jobs& jobs, Recordings& recordings,
                        MemoryBudget& transfers, TrainingThreads& threads) {
  const TrainingRegistrar add{router, jobs, threads};
  add.Add("UploadDataset", [&] {
    return std::make_unique<DatasetUploadHandler>(jobs, threads.transferring);
  });
  add.Add("DownloadRecording", [&] {
    return std::make_unique<
        SourceHandler<RecordingDownload, api::DownloadRecordingRequest,
                      api::DownloadRecordingResponse>>(
        threads.transferring, recordings, jobs.context().catalog, transfers);
  });
  add.Add("StartJob", [&] {
    return std::make_unique<JobStartHandler>(jobs, threads.slow);
  });
  add.Add("WatchJob", [&] {
    return std::make_unique<JobWatchHandler>(jobs, threads.quick);
  });
  add.Add("FeedJob", [&] {
    return std::make_unique<JobFeedHandler>(jobs, threads.quick);
  });

  add.Now("ListDatasets", threads.quick, ListDatasets);
  add.Now("GetJob", threads.quick, GetJob);
  add.Now("ListJobs", threads.quick, ListJobs);
  add.Now("DeleteDataset", threads.slow, DeleteDataset);
  add.Now("ResumeJob", threads.slow, ResumeJob);
  add.Now("DeleteJob", threads.slow, DeleteJob);
  add.Now("ComputeGradients", threads.slow, ComputeGradientsRpc);

  add.Command<api::CancelJobRequest>("CancelJob", &Job::Cancel);
  add.Command<api::FinishJobRequest>("FinishJob", &Job::Finish);
  add.Later<api::PublishJobRequest, api::PublishJobResponse>(
      "PublishJob", threads.quick,
      [&jobs](const auto& request, auto& response, const Job::Done& done) {
        const auto job = jobs.Find(request.job());
        job.ok() ? (*job)->Publish(request, response, done)
                 : done(job.status());
      });
}

}  // namespace reflexd
