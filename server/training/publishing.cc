#include "server/training/publishing.h"

#include <functional>
#include <utility>

#include "core/base/sha256.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "server/lifecycle/revisions.h"
#include "server/lifecycle/upload.h"
#include "server/lifecycle/versions.h"
#include "server/observe/audit.h"
#include "server/training/datasets.h"
#include "server/training/hold_rules.h"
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

bool CheckpointWasPublished(const api::Job& job) {
  return !job.published().empty() &&
         job.published().rbegin()->step() == job.checkpoint_step();
}

// For `only_if_improved`: why the checkpoint is not published, or empty.
absl::StatusOr<std::string> LackOfImprovement(const stored::Job& record) {
  const api::Progress& progress = record.checkpoint_progress();
  if (!progress.has_validation_loss()) {
    return absl::FailedPreconditionError(
        "the job has no validation data to tell an improvement by");
  }
  if (progress.validation_loss() < record.loss_to_beat()) return "";
  return absl::StrFormat(
      "Step %d was not published: its validation loss of %.6g is not below "
      "%.6g.",
      record.job().checkpoint_step(), progress.validation_loss(),
      record.loss_to_beat());
}

absl::Status ModelWasDeleted(const api::Job& job) {
  return absl::NotFoundError(absl::StrFormat(
      "model %s has been deleted, and a job does not bring it back; upload a "
      "version first",
      Quote(job.model())));
}

// A job's checkpoint, loaded before the model's turn so that the change is
// quick.
class Candidate {
 public:
  absl::Status Load(const Catalog& catalog, Store& store, Devices& devices,
                    const stored::Job& record) {
    ASSIGN_OR_RETURN(native_, ReadNativeFile(store, record));
    header_.set_model(record.job().model());
    header_.set_sha256(Sha256Hex(native_));
    ASSIGN_OR_RETURN(version_,
                     PrepareVersion(catalog, devices, header_, native_, {}));
    *version_.kept.record.mutable_provenance() = ProvenanceOf(record);
    return absl::OkStatus();
  }

  const Graph& policy() const { return version_.kept.loaded->graph(); }

  bool ChangesPortsOf(const ModelState& model) const {
    const auto active = model.Find(0);
    return active.ok() &&
           !version_.kept.loaded->HasSamePorts(*(*active)->loaded);
  }
  void AllowPortChange() { header_.set_allow_port_change(true); }

  // Adds it to the model, and its publication to `record` and `response`.
  absl::Status Enlist(const CatalogOptions& options, bool hold, Edit& edit,
                      stored::Job& record, api::PublishJobResponse& response) {
    api::Job& job = *record.mutable_job();
    const ModelState& model = edit.state;
    if (!model.exists() && record.expected_version() != 0)
      return ModelWasDeleted(job);
    const auto parent = model.Find(model.versions.contains(job.parent_version())
                                       ? job.parent_version()
                                       : 0);
    if (parent.ok()) Inherit(job, (*parent)->record);

    header_.set_hold(hold);
    api::UploadCheckpointResponse added;
    RETURN_IF_ERROR(EnlistVersion(options, header_, version_, edit, added));
    api::Publication& publication = *response.mutable_publication();
    publication.set_version(added.version());
    publication.set_step(job.checkpoint_step());
    publication.set_active(added.active());
    *response.mutable_notices() = added.notices();
    if (job.published_size() == kPublicationsKept)
      job.mutable_published()->DeleteSubrange(0, 1);
    *job.add_published() = publication;
    if (added.active()) record.set_expected_version(added.version());
    record.set_loss_to_beat(record.checkpoint_progress().validation_loss());
    return absl::OkStatus();
  }

 private:
  // A job is no way around what holds automatic updates back on its parent.
  void Inherit(const api::Job& job, const stored::Version& parent) {
    stored::Version& record = version_.kept.record;
    record.set_frozen(parent.frozen());
    record.set_rolled_back(parent.rolled_back());
    const bool has_own_statistics =
        job.settings().accumulate_statistics() != api::RULE_UNSPECIFIED ||
        job.settings().has_learning();
    if (parent.has_chosen_statistics() && !has_own_statistics &&
        WithStatistics(policy(), parent.chosen_statistics()).ok()) {
      *record.mutable_chosen_statistics() = parent.chosen_statistics();
      *record.mutable_automatic_shift() = parent.automatic_shift();
    }
  }

  std::string native_;
  api::UploadCheckpointRequest header_;
  NewVersion version_;
};

// Runs `editor` on the job's model and on a copy of the job's record, and
// commits both or neither. With replicas it fails if the job has gone to
// another.
absl::Status ChangeModelAndJob(
    Catalog& catalog, stored::Job& record, const RequestKey& key,
    api::PublishJobResponse& response,
    const std::function<absl::Status(Edit&, stored::Job&)>& editor) {
  stored::Job next = record;
  RETURN_IF_ERROR(catalog.Change(
      record.job().model(), key, response,
      [&](Edit& edit) {
        RETURN_IF_ERROR(editor(edit, next));
        edit.object = {{kJobKind, next.job().id()}, next.SerializeAsString()};
        return absl::OkStatus();
      },
      Catalog::IfAbsent::kCreate));
  record = std::move(next);
  return absl::OkStatus();
}

// For a checkpoint that has its version already.
absl::Status RepeatPublication(bool hold, Edit& edit, stored::Job& record,
                               api::PublishJobResponse& response) {
  if (!edit.state.exists()) return ModelWasDeleted(record.job());
  api::Publication& made = *record.mutable_job()->mutable_published()->rbegin();
  if (!hold && !made.active()) {
    RETURN_IF_ERROR(
        Activate(made.version(), /*allow_port_change=*/false, edit));
    made.set_active(true);
    made.clear_held_because();
    record.set_expected_version(made.version());
  } else if (!hold && made.version() != edit.state.record.active_version()) {
    response.add_notices(absl::StrFormat(
        "Version %d is no longer active; `reflexctl activate` brings it back.",
        made.version()));
  }
  *response.mutable_publication() = made;
  return absl::OkStatus();
}

}  // namespace

absl::Status PublishByPolicy(Catalog& catalog, Store& store, Devices& devices,
                             stored::Job& record,
                             const std::string& reason_to_hold) {
  const api::PublishPolicy policy = record.job().settings().publish();
  // What became of that version has been decided, perhaps by a person.
  if (CheckpointWasPublished(record.job())) return absl::OkStatus();
  if (policy.only_if_improved()) {
    ASSIGN_OR_RETURN(const std::string lack, LackOfImprovement(record));
    if (!lack.empty()) {
      AddNotice(*record.mutable_job(), lack);
      return absl::OkStatus();
    }
  }
  Candidate candidate;
  RETURN_IF_ERROR(candidate.Load(catalog, store, devices, record));
  const ActingAs author(
      {.name = record.started_by(), .action = record.job().id()});
  api::PublishJobResponse response;
  return ChangeModelAndJob(
      catalog, record, {}, response, [&](Edit& edit, stored::Job& next) {
        std::string reason =
            OperatorsObjection(edit.state, next, candidate.policy());
        // A model's first version is active even if it is meant to be held.
        if (!reason.empty() && !edit.state.exists())
          return ModelWasDeleted(next.job());
        if (reason.empty()) reason = reason_to_hold;
        // Learning may turn logits into an index.
        if (reason.empty() && next.job().settings().has_learning() &&
            candidate.ChangesPortsOf(edit.state)) {
          reason = ObjectionToOtherPorts(edit.state, next,
                                         store.shared() != nullptr);
          candidate.AllowPortChange();
        }
        RETURN_IF_ERROR(candidate.Enlist(catalog.options(),
                                         policy.hold() || !reason.empty(), edit,
                                         next, response));
        api::Job& job = *next.mutable_job();
        for (const std::string& notice : response.notices())
          AddNotice(job, notice);
        api::Publication& made = *job.mutable_published()->rbegin();
        if (!made.active() && !policy.hold() && !reason.empty()) {
          made.set_held_because(reason);
          AddNotice(job, absl::StrFormat(
                             "A version was held, not activated, because %s.",
                             reason));
        }
        // From here on, a job of the first release has a count to go by.
        if (made.active())
          next.set_operator_changes(edit.state.record.operator_changes());
        return absl::OkStatus();
      });
}

absl::Status CreateModelIfAbsent(Catalog& catalog, Store& store,
                                 Devices& devices, stored::Job& record) {
  Candidate candidate;
  RETURN_IF_ERROR(candidate.Load(catalog, store, devices, record));
  const ActingAs author(
      {.name = record.started_by(), .action = record.job().id()});
  api::PublishJobResponse response;
  return ChangeModelAndJob(
      catalog, record, {}, response, [&](Edit& edit, stored::Job& next) {
        if (edit.state.exists()) return absl::OkStatus();
        RETURN_IF_ERROR(candidate.Enlist(catalog.options(), /*hold=*/false,
                                         edit, next, response));
        next.mutable_job()->clear_published();
        AddNotice(*next.mutable_job(),
                  absl::StrFormat("It created the model, with its untrained "
                                  "policy as version %d.",
                                  response.publication().version()));
        return absl::OkStatus();
      });
}

absl::Status PublishOnRequest(Catalog& catalog, Store& store, Devices& devices,
                              stored::Job& record,
                              const api::PublishJobRequest& request,
                              api::PublishJobResponse& response) {
  const api::Job& job = record.job();
  if (job.state() == api::JOB_STATE_DIVERGED) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "job %s cannot be published: %s", Quote(job.id()), job.error()));
  }
  const RequestKey key = RequestKey::Of(request);
  RETURN_IF_ERROR(catalog.Refresh(job.model()));
  const bool has_version =
      CheckpointWasPublished(job) &&
      catalog.StateOrBlank(job.model())
          ->versions.contains(job.published().rbegin()->version());
  if (!has_version && request.only_if_improved()) {
    ASSIGN_OR_RETURN(const std::string lack, LackOfImprovement(record));
    if (!lack.empty()) {
      response.add_notices(lack);
      return store.PutObject({kJobKind, job.id()}, record.SerializeAsString(),
                             {}, key.ToReceipt(&response));
    }
  }
  Candidate candidate;
  if (!has_version)
    RETURN_IF_ERROR(candidate.Load(catalog, store, devices, record));
  return ChangeModelAndJob(
      catalog, record, key, response, [&](Edit& edit, stored::Job& next) {
        const uint64_t before = edit.state.record.operator_changes();
        if (has_version) {
          RETURN_IF_ERROR(
              RepeatPublication(request.hold(), edit, next, response));
        } else {
          RETURN_IF_ERROR(candidate.Enlist(catalog.options(), request.hold(),
                                           edit, next, response));
          edit.CountOperatorChange(absl::StrCat(
              "published version ", response.publication().version()));
        }
        // This holds other jobs back. It neither holds nor frees its own.
        const uint64_t after = edit.state.record.operator_changes();
        if (next.has_operator_changes() && next.operator_changes() == before)
          next.set_operator_changes(after);
        return absl::OkStatus();
      });
}

}  // namespace reflexd
