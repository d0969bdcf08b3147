#include "examples/cartpole/lesson.h"

#include "core/base/file.h"
#include "core/base/status.h"
#include "core/formats/json.h"
#include "core/formats/native.h"
#include "examples/cartpole/expert.h"
#include "reflexd/models.h"

namespace cartpole {

namespace api = ::reflex::v1;

absl::StatusOr<Lesson> Lesson::Start(const reflexd::client::Client& client,
                                     const std::string& model) {
  Lesson lesson(client);
  ASSIGN_OR_RETURN(const auto dataset,
                   client.Unary<api::Dataset>(ExpertRuns(2048, 80)));

  api::StartJobRequest request;
  request.set_model(model);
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
  ASSIGN_OR_RETURN(lesson.job_, client.Unary<api::Job>(request));
  return lesson;
}

absl::Status Lesson::Refresh() {
  api::GetJobRequest request;
  request.set_job(job_.id());
  ASSIGN_OR_RETURN(job_, client_.Unary<api::Job>(request));
  return job_.error().empty() ? absl::OkStatus()
                              : absl::AbortedError(job_.error());
}

absl::Status Lesson::Save(const std::string& path) const {
  ASSIGN_OR_RETURN(const std::string file,
                   reflexd::client::Download(client_, job_.model()));
  ASSIGN_OR_RETURN(const auto checkpoint, reflexd::ReadNative(file));
  return reflexd::WriteFile(path, reflexd::WriteJson(checkpoint.graph));
}

}  // namespace cartpole
