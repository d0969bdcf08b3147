#include "server/lifecycle/start_up.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/formats/native.h"
#include "server/lifecycle/normalization.h"
#include "server/lifecycle/settings.h"
#include "server/lifecycle/upload.h"
#include "server/observe/audit.h"
#include "server/observe/log.h"

namespace reflexd {
namespace {

absl::StatusOr<Graph> ReadGraph(Store& store, const std::string& model,
                                uint64_t version,
                                const stored::Version& record) {
  GrowingBuffer file;
  for (int64_t index = 0; file.bytes().size() < record.native_size(); ++index) {
    ASSIGN_OR_RETURN(const std::string chunk,
                     store.ReadChunk(model, version, index));
    RETURN_IF_ERROR(file.Append(chunk));
  }
  if (Sha256Hex(file.bytes()) != record.native_sha256()) {
    return absl::DataLossError(
        "its stored checkpoint is damaged; restore the data directory from a "
        "backup");
  }
  ASSIGN_OR_RETURN(Checkpoint checkpoint, ReadNative(file.bytes()));
  return std::move(checkpoint.graph);
}

absl::Status LoadVersion(Catalog& catalog, uint64_t number,
                         const std::string& record,
                         const PlacementOptions& placement, ModelState& state) {
  auto kept = std::make_shared<KeptVersion>();
  RETURN_IF_ERROR(ParseRecord(record, kept->record));
  ASSIGN_OR_RETURN(Graph graph, ReadGraph(catalog.store(), state.name, number,
                                          kept->record));
  ASSIGN_OR_RETURN(kept->loaded, Version::Load(std::move(graph),
                                               catalog.devices(), placement));
  kept->loaded->set_number(number);
  kept->loaded->MarkUsed(Clock().Now());  // Robots may hold its tokens.
  const uint64_t revision = kept->record.revision();
  ASSIGN_OR_RETURN(Graph revised, ReadRevision(catalog.store(), state.name,
                                               *kept->loaded, revision));
  kept->revision =
      std::make_shared<const Revision>(revision, std::move(revised));
  state.versions[number] = std::move(kept);
  return absl::OkStatus();
}

absl::Status LoadStored(Catalog& catalog, const std::string& name,
                        const StoredModel& stored,
                        const api::ModelSettings& flagged) {
  ModelState state{.name = name};
  RETURN_IF_ERROR(ParseRecord(stored.record, state.record));
  api::ModelSettings settings = state.record.settings();
  RETURN_IF_ERROR(MergeSettings(flagged, settings));
  ASSIGN_OR_RETURN(const PlacementOptions placement, PlacementOf(settings));
  for (const auto& [number, record] : stored.versions) {
    RETURN_IF_ERROR(
        Within(absl::StrFormat("stored version %d", number),
               LoadVersion(catalog, number, record, placement, state)));
  }
  if (state.exists()) RETURN_IF_ERROR(state.Find(0).status());
  catalog.Adopt(std::move(state));
  return absl::OkStatus();
}

// Whether the file has been dealt with, whatever was uploaded after it.
bool IsKnown(const ModelState& state, const std::string& source) {
  if (!state.record.startup_source().empty())
    return state.record.startup_source() == source;
  return std::ranges::any_of(state.versions, [&](const auto& entry) {
    return entry.second->record.uploaded_sha256() == source;
  });
}

// Writes to the store only if something differs, so a full disk can start.
absl::Status Remember(Catalog& catalog, const ModelState& state,
                      const ModelFlags& flags, const std::string& source) {
  stored::Model record = state.record;
  if (flags.settings.ByteSizeLong() > 0) {
    RETURN_IF_ERROR(MergeSettings(flags.settings, *record.mutable_settings()));
  }
  if (!source.empty()) record.set_startup_source(source);
  if (record.SerializeAsString() == state.record.SerializeAsString())
    return absl::OkStatus();
  api::UpdateModelResponse unused;
  return catalog.Change(state.name, {}, unused, [&](Edit& edit) {
    edit.state.record = record;
    return absl::OkStatus();
  });
}

absl::Status ApplyFlags(Catalog& catalog, const std::string& name,
                        const ModelFlags& flags) {
  const ActingAs author(
      {.action = flags.file.empty() ? "--model-option" : "--model"});
  const auto state = catalog.Find(name);
  if (flags.file.empty()) {
    RETURN_IF_ERROR(Within("--model-option", state.status()));
    return Remember(catalog, **state, flags, "");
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
    return Remember(catalog, **state, flags, source);

  header.set_model(name);
  header.set_allow_port_change(
      true);  // Whoever changed the flag wants this file.
  *header.mutable_settings() = flags.settings;
  api::UploadCheckpointResponse response;
  RETURN_IF_ERROR(Within(Quote(flags.file),
                         AddVersion(catalog, header, file, flags.import,
                                    response, [&](Edit& edit) {
                                      edit.state.record.set_startup_source(
                                          source);
                                      return absl::OkStatus();
                                    })));
  for (const std::string& notice : response.notices()) {
    Log(LogLevel::kInfo, "import_notice",
        {{"model", name}, {"notice", notice}});
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status StartModels(Catalog& catalog,
                         const std::map<std::string, ModelFlags>& flags) {
  ASSIGN_OR_RETURN(const auto models, catalog.store().ReadModels());
  for (const auto& [name, stored] : models) {
    const auto flagged = flags.find(name);
    RETURN_IF_ERROR(
        Within("model " + Quote(name),
               LoadStored(catalog, name, stored,
                          flagged == flags.end() ? api::ModelSettings()
                                                 : flagged->second.settings)));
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
