#include "server/training/publishing.h"

#include <algorithm>
#include <cmath>

#include "core/base/sha256.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "server/lifecycle/upload.h"
#include "server/lifecycle/versions.h"
#include "server/training/datasets.h"
#include "server/training/job_record.h"

namespace reflexd {
namespace {

constexpr int kPublicationsKept = 100;

absl::StatusOr<std::string> ReadNativeFile(Store& store,
                                           const stored::Job& record) {
  std::string native(record.native_size(), '\0');
  RETURN_IF_ERROR(
      ReadObjectData(store, {kJobKind, record.job().id()}, {BytesOf(native)}));
  return native;
}

api::Provenance ProvenanceOf(const stored::Job& record) {
  const api::Job& job = record.job();
  api::Provenance provenance;
  provenance.set_job(job.id());
  provenance.set_parent_version(job.parent_version());
  provenance.set_data_sha256(record.checkpoint_data_sha256());
  *provenance.mutable_settings() = job.settings();
  *provenance.mutable_progress() = record.checkpoint_progress();
  return provenance;
}

// For a checkpoint that has its version already.
absl::Status RepeatPublication(Catalog& catalog, stored::Job& record, bool hold,
                               api::PublishJobResponse& response) {
  api::Publication& made = *record.mutable_job()->mutable_published()->rbegin();
  if (!hold && !made.active()) {
    api::ActivateVersionRequest request;
    request.set_model(record.job().model());
    request.set_version(made.version());
    api::ActivateVersionResponse activated;
    RETURN_IF_ERROR(ActivateVersion(catalog, request, activated));
    made.set_active(true);
    record.set_expected_version(made.version());
    RETURN_IF_ERROR(SaveJob(catalog.store(), record, nullptr));
  }
  *response.mutable_publication() = made;
  return absl::OkStatus();
}

}  // namespace

const char* ReasonToHold(const Catalog& catalog, const stored::Job& record) {
  constexpr double kFarWorse = 100;
  constexpr double kNegligibleLoss = 0.01;
  const auto found = catalog.Find(record.job().model());
  if (!found.ok()) return nullptr;
  const ModelState& model = **found;
  const uint64_t expected = record.expected_version();
  if (expected != 0 && expected <= model.record.deleted_through()) {
    return "the model has been deleted and replaced";
  }
  if (model.record.active_version() < expected)
    return "the model has been rolled back";
  const auto parent = model.versions.find(record.job().parent_version());
  if (parent != model.versions.end() && parent->second->record.revoked()) {
    return "the version that the job started from is revoked";
  }
  if (!record.finishing() &&
      record.checkpoint_loss() >
          kFarWorse *
              std::max(std::abs(record.first_loss()), kNegligibleLoss)) {
    return "the loss is a hundred times what it was at first";
  }
  return nullptr;
}

absl::Status PublishCheckpoint(Catalog& catalog, stored::Job& record, bool hold,
                               bool only_if_improved,
                               api::PublishJobResponse& response) {
  api::Job& job = *record.mutable_job();
  const api::Progress& progress = record.checkpoint_progress();
  if (job.state() == api::JOB_STATE_DIVERGED) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "job %s cannot be published: %s", Quote(job.id()), job.error()));
  }
  const uint64_t previous =
      job.published().empty() ? 0 : job.published().rbegin()->version();
  const auto model = catalog.Find(job.model());
  if (previous != 0 &&
      job.published().rbegin()->step() == job.checkpoint_step() && model.ok() &&
      (*model)->Find(previous).ok()) {
    return RepeatPublication(catalog, record, hold, response);
  }
  if (only_if_improved && !progress.has_validation_loss()) {
    return absl::FailedPreconditionError(
        "the job has no validation data to tell an improvement by");
  }
  if (only_if_improved &&
      !(progress.validation_loss() < record.loss_to_beat())) {
    response.add_notices(
        absl::StrFormat("Step %d was not published: its validation loss of "
                        "%.6g is not below %.6g.",
                        job.checkpoint_step(), progress.validation_loss(),
                        record.loss_to_beat()));
    return absl::OkStatus();
  }
  // A job does not bring a deleted model back.
  if (record.expected_version() != 0) RETURN_IF_ERROR(model.status());

  ASSIGN_OR_RETURN(const std::string native,
                   ReadNativeFile(catalog.store(), record));
  api::UploadCheckpointRequest header;
  header.set_model(job.model());
  header.set_hold(hold);
  header.set_sha256(Sha256Hex(native));
  // So that a crash before the save below makes no second version.
  header.set_request_id(absl::StrFormat("%s/%d/%d/%d/%s", job.id(), previous,
                                        job.checkpoint_step(), hold,
                                        header.sha256()));
  api::UploadCheckpointResponse uploaded;
  RETURN_IF_ERROR(AddVersion(
      catalog, header, native, {}, uploaded, [&](Edit& edit) -> absl::Status {
        ASSIGN_OR_RETURN(KeptVersion * version,
                         edit.Change(uploaded.version()));
        *version->record.mutable_provenance() = ProvenanceOf(record);
        // It fails if the job has gone to another replica meanwhile.
        return catalog.store().shared() == nullptr
                   ? absl::OkStatus()
                   : SaveJob(catalog.store(), record, nullptr);
      }));

  api::Publication& publication = *response.mutable_publication();
  publication.set_version(uploaded.version());
  publication.set_step(job.checkpoint_step());
  publication.set_active(uploaded.active());
  *response.mutable_notices() = uploaded.notices();
  if (job.published_size() == kPublicationsKept)
    job.mutable_published()->DeleteSubrange(0, 1);
  *job.add_published() = publication;
  if (uploaded.active()) record.set_expected_version(uploaded.version());
  record.set_loss_to_beat(progress.validation_loss());
  return SaveJob(catalog.store(), record, nullptr);
}

}  // namespace reflexd
