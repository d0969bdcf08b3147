#include "server/lifecycle/start_up.h"

#include <google/protobuf/util/message_differencer.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "server/lifecycle/automatic_normalization.h"
#include "server/lifecycle/settings.h"
#include "server/lifecycle/stored_models.h"
#include "server/lifecycle/upload.h"
#include "server/observe/audit.h"
#include "server/observe/log.h"

namespace reflexd {
namespace {

// Identifies a file together with the options that it is read with.
std::string SourceOf(std::string sha256, const ImportOptions& import) {
  if (import.gru_fast_tanh)
    sha256 += *import.gru_fast_tanh ? "+fast" : "+exact";
  for (const auto& [key, value] : import.onnx.Settings())
    absl::StrAppend(&sha256, "+", key, "=", value);
  return sha256;
}

// Whether the file has been dealt with, whatever was done after it.
bool IsKnown(const ModelState& state, const std::string& source) {
  const stored::Model& record = state.record;
  // The disk had no room for it, and a person has changed the model since.
  if (record.unstored_startup_source() == source &&
      record.unstored_at_operator_changes() != record.operator_changes())
    return true;
  if (!record.startup_source().empty())
    return record.startup_source() == source;
  return std::ranges::any_of(state.versions, [&](const auto& entry) {
    return entry.second->record.uploaded_sha256() == source;
  });
}

// The first release forgot a model's file when the model was deleted, so there
// is no telling whether the flag or the upload that followed is the newer one.
bool HasForgottenItsFile(const stored::Model& record) {
  return record.deleted_through() != 0 && record.startup_source().empty() &&
         record.operator_changes() == 0;
}

// The settings to which the flags give another value than they last did, or
// that have no value because the model has been deleted since.
api::ModelSettings ChangedSettings(const ModelFlags& flags,
                                   const stored::Model& record) {
  api::ModelSettings changed = flags.settings;
  const auto& reflection = *api::ModelSettings::GetReflection();
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  reflection.ListFields(changed, &fields);
  for (const auto* field : fields) {
    if (reflection.HasField(record.settings(), field) &&
        google::protobuf::util::MessageDifferencer().CompareWithFields(
            changed, record.startup_settings(), {field}, {field}))
      reflection.ClearField(&changed, field);
  }
  return changed;
}

// So that the same flags change nothing at the next start.
absl::Status NoteSettings(const api::ModelSettings& changed,
                          stored::Model& record) {
  if (changed.ByteSizeLong() == 0) return absl::OkStatus();
  return MergeSettings(changed, *record.mutable_startup_settings());
}

absl::Status ApplySettings(const ModelFlags& flags, ModelState& state) {
  const api::ModelSettings changed = ChangedSettings(flags, state.record);
  if (changed.ByteSizeLong() == 0) return absl::OkStatus();
  api::ModelSettings& settings = *state.record.mutable_settings();
  const api::ModelSettings before = settings;
  RETURN_IF_ERROR(MergeSettings(changed, settings));
  ASSIGN_OR_RETURN(const KeptVersion* active, state.Find(0));
  RETURN_IF_ERROR(AdmitGatheringChange(before, settings, *active));
  return NoteSettings(changed, state.record);
}

void SetSource(const std::string& source, stored::Model& record) {
  constexpr int kMostKept = 32;
  record.clear_unstored_startup_source();
  if (record.startup_source() == source) return;
  auto& earlier = *record.mutable_earlier_startup_sources();
  if (!record.startup_source().empty())
    earlier.Add(std::string(record.startup_source()));
  if (earlier.size() > kMostKept) earlier.erase(earlier.begin());
  record.set_startup_source(source);
}

// Applies the flags' settings, and `note`, to the model's record. On a full
// disk they hold in memory, and are stored with the model's next change.
absl::Status Remember(Catalog& catalog, const std::string& name,
                      const ModelFlags& flags,
                      const std::function<void(stored::Model&)>& note) {
  const auto apply = [&](ModelState& state) {
    note(state.record);
    return state.exists() ? ApplySettings(flags, state) : absl::OkStatus();
  };
  api::UpdateModelResponse unused;
  const absl::Status status = catalog.Change(
      name, {}, unused, [&](Edit& edit) { return apply(edit.state); },
      Catalog::IfAbsent::kCreate);
  if (!absl::IsResourceExhausted(status)) return status;
  Log(LogLevel::kWarning, "model_flags_not_stored",
      {{"model", name}, {"error", status.message()}});
  ModelState state = *catalog.StateOrBlank(name);
  RETURN_IF_ERROR(apply(state));
  catalog.Adopt(std::move(state));
  return absl::OkStatus();
}

absl::Status DeployFile(Catalog& catalog, Devices& devices,
                        const std::string& name, const ModelFlags& flags,
                        bool has_replicas) {
  ASSIGN_OR_RETURN(const std::string file, ReadCheckpointFile(flags.file));
  api::UploadCheckpointRequest header;
  header.set_sha256(Sha256Hex(file));
  const std::string source = SourceOf(header.sha256(), flags.import);
  const auto note_source = [&](stored::Model& record) {
    SetSource(source, record);
  };
  const auto state = catalog.StateOrBlank(name);
  if (IsKnown(*state, source))
    return Remember(catalog, name, flags, note_source);
  // An old replica that restarts during a rollout must not undo it for all.
  if (has_replicas &&
      std::ranges::count(state->record.earlier_startup_sources(), source) > 0) {
    Log(LogLevel::kWarning, "model_file_superseded",
        {{"model", name},
         {"remedy",
          "to go back to this file, upload it or activate its version"}});
    return absl::OkStatus();
  }

  header.set_model(name);
  // Whoever changed the flag wants this file.
  header.set_allow_port_change(true);
  header.set_hold(HasForgottenItsFile(state->record));
  *header.mutable_settings() = ChangedSettings(flags, state->record);
  api::UploadCheckpointResponse response;
  bool too_late = false;  // Replicas that start together all get this far.
  bool only_the_write_is_left = false;
  const absl::Status added = AddVersion(
      catalog, devices, header, file, flags.import, response, [&](Edit& edit) {
        too_late = edit.state.record.startup_source() == source;
        if (too_late) return absl::AlreadyExistsError("");
        note_source(edit.state.record);
        only_the_write_is_left = true;
        return NoteSettings(header.settings(), edit.state.record);
      });
  if (too_late) return Remember(catalog, name, flags, note_source);
  if (only_the_write_is_left && absl::IsResourceExhausted(added)) {
    Log(LogLevel::kError, "model_file_not_stored",
        {{"model", name},
         {"error", added.message()},
         {"remedy", "once there is room, restart or upload the file"}});
    return Remember(catalog, name, flags, [&](stored::Model& record) {
      record.set_unstored_startup_source(source);
      record.set_unstored_at_operator_changes(record.operator_changes());
    });
  }
  RETURN_IF_ERROR(Within(Quote(flags.file), added));
  if (!response.active()) {
    Log(LogLevel::kWarning, "model_file_held",
        {{"model", name},
         {"version", response.version()},
         {"remedy", "to serve this file, activate its version"}});
  }
  for (const std::string& notice : response.notices()) {
    Log(LogLevel::kInfo, "import_notice",
        {{"model", name}, {"notice", notice}});
  }
  return absl::OkStatus();
}

absl::Status ApplyFlags(Catalog& catalog, Devices& devices,
                        const std::string& name, const ModelFlags& flags,
                        bool has_replicas) {
  // Only what has changed is applied, and it takes a person to change a flag.
  const ActingAs author(
      {.action = flags.file.empty() ? "--model-option" : "--model",
       .is_person = true});
  const bool ever_deleted =
      catalog.StateOrBlank(name)->record.deleted_through() != 0;
  if (flags.file.empty()) {
    if (!ever_deleted)
      RETURN_IF_ERROR(Within("--model-option", catalog.Find(name).status()));
    RETURN_IF_ERROR(Remember(catalog, name, flags, [](stored::Model&) {}));
  } else {
    RETURN_IF_ERROR(DeployFile(catalog, devices, name, flags, has_replicas));
  }
  if (ever_deleted && !catalog.Find(name).ok()) {
    Log(LogLevel::kWarning, "model_stays_deleted",
        {{"model", name}, {"remedy", "to serve it again, upload its file"}});
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status StartModels(Catalog& catalog, Store& store, Devices& devices,
                         const std::map<std::string, ModelFlags>& flags) {
  ASSIGN_OR_RETURN(const auto models, store.ReadModels(""));
  for (const auto& [name, stored] : models) {
    const std::string context = "model " + Quote(name);
    api::ModelSettings changed;
    if (const auto flagged = flags.find(name); flagged != flags.end()) {
      reflex::stored::Model record;
      RETURN_IF_ERROR(Within(context, ParseRecord(stored.record, record)));
      changed = ChangedSettings(flagged->second, record);
    }
    ASSIGN_OR_RETURN(ModelState state,
                     Within(context, LoadModel(store, devices, {.name = name},
                                               stored, changed)));
    catalog.Adopt(std::move(state));
  }
  for (const auto& [name, model] : flags) {
    RETURN_IF_ERROR(Within(
        "model " + Quote(name),
        ApplyFlags(catalog, devices, name, model, store.shared() != nullptr)));
  }
  for (const auto& state : catalog.List()) {
    ASSIGN_OR_RETURN(const KeptVersion* active, state->Find(0));
    const Placement& placement = active->loaded->placement();
    Log(LogLevel::kInfo, "model_loaded",
        {{"model", state->name},
         {"version", active->loaded->number()},
         {"revision", active->revision->number},
         {"device", placement.backend->description()},
         {"reason", placement.reason}});
  }
  return absl::OkStatus();
}

}  // namespace reflexd
