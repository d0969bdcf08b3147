#include "server/lifecycle/stored_models.h"

#include <utility>

#include "core/base/sha256.h"
#include "core/base/status.h"
#include "core/formats/native.h"
#include "server/lifecycle/revisions.h"
#include "server/lifecycle/settings.h"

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
        "its stored checkpoint is damaged; restore the store from a backup");
  }
  ASSIGN_OR_RETURN(Checkpoint checkpoint, ReadNative(file.bytes()));
  return std::move(checkpoint.graph);
}

absl::StatusOr<std::shared_ptr<const KeptVersion>> LoadVersion(
    Store& store, Devices& devices, const ModelState& known, uint64_t number,
    const std::string& record, const PlacementOptions& placement) {
  auto kept = std::make_shared<KeptVersion>();
  RETURN_IF_ERROR(ParseRecord(record, kept->record));
  const auto old = known.versions.find(number);
  if (old != known.versions.end() &&
      old->second->record.native_sha256() == kept->record.native_sha256()) {
    if (old->second->record.SerializeAsString() == record) return old->second;
    kept->loaded = old->second->loaded;
  } else {
    ASSIGN_OR_RETURN(Graph graph,
                     ReadGraph(store, known.name, number, kept->record));
    ASSIGN_OR_RETURN(kept->loaded,
                     Version::Load(std::move(graph), devices, placement));
    kept->loaded->set_number(number);
    kept->loaded->MarkUsed(Clock().Now());  // Robots may hold its tokens.
  }
  const uint64_t revision = kept->record.revision();
  ASSIGN_OR_RETURN(Graph revised,
                   ReadRevision(store, known.name, *kept->loaded, revision));
  kept->revision =
      std::make_shared<const Revision>(revision, std::move(revised));
  return kept;
}

}  // namespace

absl::StatusOr<ModelState> LoadModel(Store& store, Devices& devices,
                                     const ModelState& known,
                                     const StoredModel& stored,
                                     const api::ModelSettings& flagged) {
  ModelState state{.name = known.name};
  RETURN_IF_ERROR(ParseRecord(stored.record, state.record));
  api::ModelSettings settings = state.record.settings();
  RETURN_IF_ERROR(GuardSettingsOf(settings).status());
  RETURN_IF_ERROR(MergeSettings(flagged, settings));
  ASSIGN_OR_RETURN(const PlacementOptions placement, PlacementOf(settings));
  for (const auto& [number, record] : stored.versions) {
    ASSIGN_OR_RETURN(
        state.versions[number],
        Within(absl::StrFormat("stored version %d", number),
               LoadVersion(store, devices, known, number, record, placement)));
  }
  if (state.exists()) RETURN_IF_ERROR(state.Find(0).status());
  return state;
}

}  // namespace reflexd
