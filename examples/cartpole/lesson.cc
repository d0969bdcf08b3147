#include "examples/cartpole/lesson.h"

#include "core/base/file.h"
#include "core/base/status.h"
#include "core/formats/json.h"
#include "core/formats/native.h"
#include "examples/cartpole/expert.h"
#include "examples/cartpole/practice.h"
#include "reflexd/models.h"

namespace cartpole {

namespace api = ::reflex::v1;

Lesson::~Lesson() {
  stop_ = true;
  if (practice_.valid()) practice_.wait();
}

absl::Status Lesson::StartFromRewards() {
  api::StartJobRequest request;
  request.set_model(model_);
  api::TrainingSettings& settings = *request.mutable_settings();
  settings.set_max_steps(200'000);
  settings.mutable_learning()->set_algorithm(api::ALGORITHM_PPO);
  ASSIGN_OR_RETURN(job_, client_.Unary<api::Job>(request));
  practice_ = std::async(std::launch::async,
                         [this] { return Practise(client_, model_, stop_); });
  return absl::OkStatus();
}

absl::Status Lesson::StartFromExpert() {
  ASSIGN_OR_RETURN(const auto dataset,
                   client_.Unary<api::Dataset>(ExpertRuns(2048, 80)));

  api::StartJobRequest request;
  request.set_model(model_);
  request.set_dataset(dataset.id());
  api::TrainingSettings& settings = *request.mutable_settings();
  settings.set_batch_size(32);
  settings.set_max_steps(3000);
  settings.set_learning_rate(0.03);
  settings.set_beta2(0.99);
  settings.set_warmup_steps(300);
  settings.set_cosine(true);
  settings.set_clip_norm(10);
  settings.set_validation_share(0.05);
  settings.mutable_publish()->set_every_steps(250);
  settings.mutable_publish()->set_only_if_improved(true);
  ASSIGN_OR_RETURN(job_, client_.Unary<api::Job>(request));
  return absl::OkStatus();
}

absl::Status Lesson::Refresh() {
  // Only an error ends the practice before the lesson.
  if (practice_.valid() &&
      practice_.wait_for(std::chrono::seconds(0)) == std::future_status::ready)
    return practice_.get();
  api::GetJobRequest request;
  request.set_job(job_.id());
  ASSIGN_OR_RETURN(job_, client_.Unary<api::Job>(request));
  return job_.error().empty() ? absl::OkStatus()
                              : absl::AbortedError(job_.error());
}

std::string Lesson::News() const {
  const api::Progress& progress = job_.progress();
  if (job_.settings().has_learning()) {
    return absl::StrFormat(
        "Learning from rewards: step %d of %d, return %.0f of 500.",
        progress.step(), job_.total_steps(), progress.mean_return());
  }
  return absl::StrFormat(
      "Training step %d of %d, loss %.3g, %d versions published.",
      progress.step(), job_.total_steps(), progress.validation_loss(),
      job_.published_size());
}

absl::Status SavePolicy(const reflexd::client::Client& client,
                        const std::string& model, const std::string& path) {
  ASSIGN_OR_RETURN(const std::string file,
                   reflexd::client::Download(client, model));
  ASSIGN_OR_RETURN(const auto checkpoint, reflexd::ReadNative(file));
  return reflexd::WriteFile(path, reflexd::WriteJson(checkpoint.graph));
}

}  // namespace cartpole
