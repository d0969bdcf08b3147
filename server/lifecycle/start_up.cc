#include "server/lifecycle/start_up.h"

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

// Whether the file has been dealt with, whatever was uploaded after it.
bool IsKnown(const ModelState& state, const std::string& source) {
  if (!state.record.startup_source().empty())
    return state.record.startup_source() == source;
  return std::ranges::any_of(state.versions, [&](const auto& entry) {
    return entry.second->record.uploaded_sha256() == source;
  });
}

void SetSource(const std::string& source, stored::Model& record) {
  constexpr int kMostKept = 32;
  if (record.startup_source() == source) return;
  auto& earlier = *record.mutable_earlier_startup_sources();
  if (!record.startup_source().empty())
    earlier.Add(std::string(record.startup_source()));
  if (earlier.size() > kMostKept) earlier.erase(earlier.begin());
  record.set_startup_source(source);
}

// An edit that changes nothing is not written, so a full disk can start.
absl::Status Remember(Catalog& catalog, const std::string& name,
                      const ModelFlags& flags, const std::string& source) {
  api::UpdateModelResponse unused;
  return catalog.Change(name, {}, unused, [&](Edit& edit) {
    stored::Model& record = edit.state.record;
    if (!source.empty()) SetSource(source, record);
    if (flags.settings.ByteSizeLong() == 0) return absl::OkStatus();
    const api::ModelSettings before = record.settings();
    RETURN_IF_ERROR(MergeSettings(flags.settings, *record.mutable_settings()));
    ASSIGN_OR_RETURN(const KeptVersion* active, edit.state.Find(0));
    return AdmitGatheringChange(before, *record.mutable_settings(), *active);
  });
}

absl::Status ApplyFlags(Catalog& catalog, const std::string& name,
                        const ModelFlags& flags) {
  const ActingAs author(
      {.action = flags.file.empty() ? "--model-option" : "--model"});
  const auto state = catalog.Find(name);
  if (flags.file.empty()) {
    RETURN_IF_ERROR(Within("--model-option", state.status()));
    return Remember(catalog, name, flags, "");
  }
  ASSIGN_OR_RETURN(const std::string file, ReadCheckpointFile(flags.file));
  api::UploadCheckpointRequest header;
  header.set_sha256(Sha256Hex(file));
  std::string source = header.sha256();
  if (flags.import.gru_fast_tanh) {
    source += *flags.import.gru_fast_tanh ? "+fast" : "+exact";
  }
  for (const auto& [key, value] : flags.import.onnx.Settings()) {
    absl::StrAppend(&source, "+", key, "=", value);
  }
  if (state.ok() && IsKnown(**state, source))
    return Remember(catalog, name, flags, source);
  // An old replica that restarts during a rollout must not undo it for all.
  if (state.ok() && catalog.store().shared() != nullptr &&
      std::ranges::count((*state)->record.earlier_startup_sources(), source) >
          0) {
    Log(LogLevel::kWarning, "model_file_superseded",
        {{"model", name},
         {"remedy",
          "to go back to this file, upload it or activate its version"}});
    return absl::OkStatus();
  }

  header.set_model(name);
  // Whoever changed the flag wants this file.
  header.set_allow_port_change(true);
  *header.mutable_settings() = flags.settings;
  api::UploadCheckpointResponse response;
  bool too_late = false;  // Replicas that start together all get this far.
  const absl::Status added = AddVersion(
      catalog, header, file, flags.import, response, [&](Edit& edit) {
        too_late = edit.state.record.startup_source() == source;
        SetSource(source, edit.state.record);
        return too_late ? absl::AlreadyExistsError("") : absl::OkStatus();
      });
  if (too_late) return Remember(catalog, name, flags, source);
  RETURN_IF_ERROR(Within(Quote(flags.file), added));
  for (const std::string& notice : response.notices()) {
    Log(LogLevel::kInfo, "import_notice",
        {{"model", name}, {"notice", notice}});
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status StartModels(Catalog& catalog,
                         const std::map<std::string, ModelFlags>& flags) {
  ASSIGN_OR_RETURN(const auto models, catalog.store().ReadModels(""));
  for (const auto& [name, stored] : models) {
    const auto flagged = flags.find(name);
    ASSIGN_OR_RETURN(
        ModelState state,
        Within("model " + Quote(name),
               LoadModel(catalog, {.name = name}, stored,
                         flagged == flags.end() ? api::ModelSettings()
                                                : flagged->second.settings)));
    catalog.Adopt(std::move(state));
  }
  for (const auto& [name, model] : flags) {
    RETURN_IF_ERROR(
        Within("model " + Quote(name), ApplyFlags(catalog, name, model)));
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
