#include "client/cli/job_start.h"

#include "absl/strings/str_replace.h"
#include "client/cli/job_view.h"
#include "client/cli/model_settings.h"
#include "client/cli/output.h"

namespace reflexd::cli {
namespace {

namespace api = ::reflex::v1;

void DeleteDatasets(const Connection& server,
                    const api::StartJobRequest& request) {
  for (const std::string& id :
       {request.dataset(), request.validation_dataset()}) {
    api::DeleteDatasetRequest unused;
    unused.set_dataset(id);
    if (!id.empty())
      server.Call<api::DeleteDatasetResponse>(unused).IgnoreError();
  }
}

}  // namespace

void DeclareFields(Arguments& arguments, absl::Span<const FieldOption> options,
                   const FieldSetter& set) {
  for (const auto& [field, placeholder, help] : options) {
    arguments.Value("--" + absl::StrReplaceAll(field, {{"_", "-"}}),
                    placeholder, help, Arguments::Count::kOptional,
                    [set, field = std::string(field)](const std::string& text) {
                      return set(field, text);
                    });
  }
}

void DeclareFreezing(Arguments& arguments, api::TrainingSettings& settings) {
  arguments.Value("--freeze", "LAYER",
                  "Leave it as it is; 'encoder*' names all that start so",
                  Arguments::Count::kAny, [&settings](const std::string& text) {
                    return CheckUtf8(*settings.add_frozen_layers() = text);
                  });
}

void DeclareHoldAndPeriod(Arguments& arguments,
                          api::TrainingSettings& settings) {
  arguments.Switch(
      "--hold", "Publish without activating",
      [&settings](bool on) { settings.mutable_publish()->set_hold(on); });
  arguments.Value(
      "--publish-every", "N", "Also publish after every N steps",
      Arguments::Count::kOptional, [&settings](const std::string& text) {
        return SetField("every_steps", text, *settings.mutable_publish());
      });
}

absl::Status CheckCount(const std::string& text) {
  uint64_t count = 0;
  RETURN_IF_ERROR(ParseUnsigned(text, count));
  return count > 0 ? absl::OkStatus() : Invalid("it must be 1 or more");
}

absl::Status FollowStartedJob(const Settings& settings,
                              const Connection& server,
                              const api::StartJobRequest& request,
                              const absl::StatusOr<api::Job>& job,
                              bool detach) {
  if (!job.ok()) {
    DeleteDatasets(server, request);
    return job.status();
  }
  if (!detach) return FollowJob(settings, job->id(), OnInterrupt::kCancel);
  PrintReply(settings.json, *job, job->id());
  // A job that learns waits for robots, so its notices cannot wait for its end.
  if (!settings.json && job->settings().has_learning())
    PrintNotices(job->notices());
  return absl::OkStatus();
}

}  // namespace reflexd::cli
