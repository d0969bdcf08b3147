// `job ...` and `dataset ...`.

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/cli/job_view.h"
#include "client/cli/output.h"
#include "core/base/text.h"
#include "core/graph/tensor.h"

namespace reflexd::cli {
namespace {

namespace api = ::reflex::v1;

void DeclareId(Arguments& arguments, const char* name, std::string& id) {
  arguments.Value(
      name, "", "Its id", Arguments::Count::kRequired,
      [&id](const std::string& text) { return CheckUtf8(id = text); });
}

class ListJobsCommand : public Command {
 public:
  void Declare(Arguments& arguments) override {
    arguments.Text("NAME", "", "Only this model's", *request_.mutable_model());
  }

  absl::Status Run(const Settings& settings) override {
    ASSIGN_OR_RETURN(const Connection server, Connection::Open(settings));
    ASSIGN_OR_RETURN(const auto response,
                     server.Call<api::ListJobsResponse>(request_));
    Table table = {
        {"JOB", "MODEL", "STATE", "STEP", "LOSS", "VALIDATION", "PUBLISHED"}};
    const bool any_learns = std::ranges::any_of(
        response.jobs(),
        [](const api::Job& job) { return job.settings().has_learning(); });
    if (any_learns) table[0].emplace_back("RETURN");
    for (const api::Job& job : response.jobs()) {
      const api::Progress& progress = job.progress();
      table.push_back(
          {job.id(), job.model(), StateText(job), absl::StrCat(progress.step()),
           job.settings().has_learning() ? "-" : absl::StrCat(progress.loss()),
           progress.has_validation_loss()
               ? absl::StrCat(progress.validation_loss())
               : "-",
           job.published().empty()
               ? "-"
               : absl::StrCat(job.published().rbegin()->version())});
      if (!any_learns) continue;
      table.back().push_back(
          progress.has_mean_return()
              ? absl::StrFormat("%.4g", progress.mean_return())
              : "-");
    }
    settings.json ? PrintJson(response) : PrintTable(table);
    return absl::OkStatus();
  }

 private:
  api::ListJobsRequest request_;
};

// Sends a request that names a job, and shows the job that comes back.
template <typename Request>
class OneJobCommand : public Command {
 public:
  void Declare(Arguments& arguments) override {
    DeclareId(arguments, "JOB", *request_.mutable_job());
    if constexpr (requires { request_.request_id(); })
      arguments.RequestId(*request_.mutable_request_id());
  }

  absl::Status Run(const Settings& settings) override {
    ASSIGN_OR_RETURN(const auto job, MakeChange<api::Job>(settings, request_));
    PrintJob(settings, job);
    if (!settings.json && !job.error().empty()) PrintNotice(job.error());
    return absl::OkStatus();
  }

 private:
  Request request_;
};

class FollowJobCommand : public Command {
 public:
  explicit FollowJobCommand(bool resume) : resume_(resume) {}

  void Declare(Arguments& arguments) override {
    DeclareId(arguments, "JOB", *request_.mutable_job());
    if (!resume_) return;
    arguments.Flag("--detach", "Return at once", detach_);
    arguments.RequestId(*request_.mutable_request_id());
  }

  absl::Status Run(const Settings& settings) override {
    if (resume_) {
      ASSIGN_OR_RETURN(const auto job,
                       MakeChange<api::Job>(settings, request_));
      if (detach_) {
        PrintReply(settings.json, job, job.id());
        return absl::OkStatus();
      }
    }
    return FollowJob(settings, request_.job(), OnInterrupt::kLeave);
  }

 private:
  const bool resume_;
  bool detach_ = false;
  api::ResumeJobRequest request_;
};

class PublishJobCommand : public Command {
 public:
  void Declare(Arguments& arguments) override {
    DeclareId(arguments, "JOB", *request_.mutable_job());
    arguments.Switch("--hold", "Publish without activating",
                     [this](bool on) { request_.set_hold(on); });
    arguments.Switch("--only-if-improved",
                     "Publish only a lower validation loss",
                     [this](bool on) { request_.set_only_if_improved(on); });
    arguments.RequestId(*request_.mutable_request_id());
  }

  absl::Status Run(const Settings& settings) override {
    ASSIGN_OR_RETURN(const auto response,
                     MakeChange<api::PublishJobResponse>(settings, request_));
    const api::Publication& made = response.publication();
    PrintReply(
        settings.json, response,
        made.version() == 0 ? "nothing was published" : PublicationText(made));
    if (!settings.json) PrintNotices(response.notices());
    return absl::OkStatus();
  }

 private:
  api::PublishJobRequest request_;
};

class DeleteJobCommand : public Command {
 public:
  void Declare(Arguments& arguments) override {
    DeclareId(arguments, "JOB", *request_.mutable_job());
    arguments.RequestId(*request_.mutable_request_id());
  }

  absl::Status Run(const Settings& settings) override {
    ASSIGN_OR_RETURN(const auto response,
                     MakeChange<api::DeleteJobResponse>(settings, request_));
    PrintReply(settings.json, response, "deleted " + Quote(request_.job()));
    return absl::OkStatus();
  }

 private:
  api::DeleteJobRequest request_;
};

class ListDatasetsCommand : public Command {
 public:
  void Declare(Arguments& /*arguments*/) override {}

  absl::Status Run(const Settings& settings) override {
    ASSIGN_OR_RETURN(const Connection server, Connection::Open(settings));
    ASSIGN_OR_RETURN(
        const auto response,
        server.Call<api::ListDatasetsResponse>(api::ListDatasetsRequest()));
    Table table = {{"DATASET", "SIZE", "ARRAYS"}};
    for (const api::Dataset& dataset : response.datasets()) {
      table.push_back(
          {dataset.id(), FormatBytes(static_cast<int64_t>(dataset.bytes())),
           absl::StrJoin(dataset.arrays(), ", ",
                         [](std::string* out, const api::Tensor& array) {
                           absl::StrAppend(out, array.name(), " ",
                                           ShapeText(array.shape()));
                         })});
    }
    settings.json ? PrintJson(response) : PrintTable(table);
    return absl::OkStatus();
  }
};

class DeleteDatasetCommand : public Command {
 public:
  void Declare(Arguments& arguments) override {
    DeclareId(arguments, "DATASET", *request_.mutable_dataset());
    arguments.RequestId(*request_.mutable_request_id());
  }

  absl::Status Run(const Settings& settings) override {
    ASSIGN_OR_RETURN(
        const auto response,
        MakeChange<api::DeleteDatasetResponse>(settings, request_));
    PrintReply(settings.json, response, "deleted " + Quote(request_.dataset()));
    return absl::OkStatus();
  }

 private:
  api::DeleteDatasetRequest request_;
};

}  // namespace

std::unique_ptr<Command> NewListJobsCommand() {
  return std::make_unique<ListJobsCommand>();
}
std::unique_ptr<Command> NewShowJobCommand() {
  return std::make_unique<OneJobCommand<api::GetJobRequest>>();
}
std::unique_ptr<Command> NewCancelJobCommand() {
  return std::make_unique<OneJobCommand<api::CancelJobRequest>>();
}
std::unique_ptr<Command> NewFinishJobCommand() {
  return std::make_unique<OneJobCommand<api::FinishJobRequest>>();
}
std::unique_ptr<Command> NewWatchJobCommand() {
  return std::make_unique<FollowJobCommand>(false);
}
std::unique_ptr<Command> NewResumeJobCommand() {
  return std::make_unique<FollowJobCommand>(true);
}
std::unique_ptr<Command> NewPublishJobCommand() {
  return std::make_unique<PublishJobCommand>();
}
std::unique_ptr<Command> NewDeleteJobCommand() {
  return std::make_unique<DeleteJobCommand>();
}
std::unique_ptr<Command> NewListDatasetsCommand() {
  return std::make_unique<ListDatasetsCommand>();
}
std::unique_ptr<Command> NewDeleteDatasetCommand() {
  return std::make_unique<DeleteDatasetCommand>();
}

}  // namespace reflexd::cli
