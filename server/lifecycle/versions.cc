#include "server/lifecycle/versions.h"

#include "core/base/status.h"
#include "server/lifecycle/automatic_normalization.h"
#include "server/lifecycle/settings.h"
#include "server/observe/audit.h"

namespace reflexd {
namespace {

std::string DescribePorts(const Graph& graph) {
  return PortsText(graph, graph.inputs()) + " -> " +
         PortsText(graph, graph.outputs());
}

// For a request that names a version to serve.
absl::StatusOr<const Version*> FindServable(const ModelState& state,
                                            uint64_t version) {
  if (version == 0) return Invalid("name a version; they count from 1");
  ASSIGN_OR_RETURN(const KeptVersion* kept, state.Find(version));
  if (!kept->record.revoked()) return kept->loaded.get();
  return absl::FailedPreconditionError(
      absl::StrFormat("model '%s' version %d is revoked; undo that first",
                      state.name, version));
}

void EndCanary(stored::Model& record) {
  record.clear_canary_version();
  record.clear_canary_share();
}

}  // namespace

absl::Status ActivateVersion(Catalog& catalog,
                             const api::ActivateVersionRequest& request,
                             api::ActivateVersionResponse& response) {
  return catalog.Change(
      request.model(), RequestKey::Of(request), response, [&](Edit& edit) {
        ASSIGN_OR_RETURN(const Version* version,
                         FindServable(edit.state, request.version()));
        if (!request.allow_port_change())
          RETURN_IF_ERROR(CheckSamePorts(edit.state, *version));
        response.set_previous_version(edit.state.record.active_version());
        MakeActive(request.version(), edit.state);
        return absl::OkStatus();
      });
}

absl::Status SetCanary(Catalog& catalog, const api::SetCanaryRequest& request,
                       api::SetCanaryResponse& response) {
  if (!(request.share() >= 0 && request.share() <= 1)) {
    return Invalid("a canary's share is from 0 to 1, not %g", request.share());
  }
  return catalog.Change(
      request.model(), RequestKey::Of(request), response, [&](Edit& edit) {
        stored::Model& record = edit.state.record;
        EndCanary(record);
        if (request.share() == 0) return absl::OkStatus();
        ASSIGN_OR_RETURN(const Version* version,
                         FindServable(edit.state, request.version()));
        if (request.version() == record.active_version()) {
          return absl::FailedPreconditionError(absl::StrFormat(
              "version %d is the active one; upload a canary with 'hold'",
              request.version()));
        }
        RETURN_IF_ERROR(CheckSamePorts(edit.state, *version));
        record.set_canary_version(request.version());
        record.set_canary_share(request.share());
        return absl::OkStatus();
      });
}

absl::Status RevokeVersion(Catalog& catalog,
                           const api::RevokeVersionRequest& request,
                           api::RevokeVersionResponse& response) {
  return catalog.Change(
      request.model(), RequestKey::Of(request), response, [&](Edit& edit) {
        stored::Model& record = edit.state.record;
        ASSIGN_OR_RETURN(KeptVersion * kept, edit.Change(request.version()));
        const uint64_t number = kept->loaded->number();
        if (!request.undo() && number == record.active_version()) {
          return absl::FailedPreconditionError(absl::StrFormat(
              "version %d is the active one; activate another, then revoke it",
              number));
        }
        if (!request.undo() && number == record.canary_version())
          EndCanary(record);
        kept->record.set_revoked(!request.undo());
        response.set_sessions(kept->loaded->sessions() +
                              edit.state.used_elsewhere[number]);
        return absl::OkStatus();
      });
}

absl::Status UpdateModel(Catalog& catalog,
                         const api::UpdateModelRequest& request,
                         api::UpdateModelResponse& response) {
  return catalog.Change(
      request.model(), RequestKey::Of(request), response, [&](Edit& edit) {
        api::ModelSettings& settings = *edit.state.record.mutable_settings();
        const api::ModelSettings before = settings;
        RETURN_IF_ERROR(MergeSettings(request.settings(), settings));
        ASSIGN_OR_RETURN(const KeptVersion* active, edit.state.Find(0));
        RETURN_IF_ERROR(AdmitGatheringChange(before, settings, *active));
        if (settings.device() != before.device() ||
            settings.precision() != before.precision()) {
          // Otherwise the mistake would show only at the next start.
          ASSIGN_OR_RETURN(const PlacementOptions placement,
                           PlacementOf(settings));
          RETURN_IF_ERROR(Version::Load(active->loaded->graph(),
                                        catalog.devices(), placement)
                              .status());
        }
        ApplyRetention(catalog.options(), edit.state);
        *response.mutable_settings() = settings;
        return absl::OkStatus();
      });
}

absl::Status DeleteModel(Catalog& catalog,
                         const api::DeleteModelRequest& request,
                         api::DeleteModelResponse& response) {
  return catalog.Change(
      request.model(), RequestKey::Of(request), response, [&](Edit& edit) {
        ASSIGN_OR_RETURN(const auto stepper,
                         catalog.dispatcher().Find(request.model()));
        int64_t open = stepper->open_sessions();
        for (const auto& [number, sessions] : edit.state.used_elsewhere) {
          if (edit.state.versions.contains(number)) open += sessions;
        }
        if (open > 0 && !request.force()) {
          return absl::FailedPreconditionError(
              absl::StrFormat("model '%s' has %d open sessions; close them, or "
                              "force the deletion",
                              request.model(), open));
        }
        const uint64_t last_version = edit.state.record.last_version();
        edit.state = {.name = request.model()};
        edit.state.record.set_last_version(last_version);
        edit.state.record.set_deleted_through(last_version);
        return absl::OkStatus();
      });
}

absl::Status CheckSamePorts(const ModelState& state, const Version& candidate) {
  ASSIGN_OR_RETURN(const KeptVersion* active, state.Find(0));
  if (candidate.HasSamePorts(*active->loaded)) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrFormat(
      "version %d has other ports (%s) than the active version %d (%s); once "
      "the robots are ready, activate it with allow_port_change",
      candidate.number(), DescribePorts(candidate.graph()),
      active->loaded->number(), DescribePorts(active->loaded->graph())));
}

void MakeActive(uint64_t version, ModelState& state) {
  state.record.set_active_version(version);
  EndCanary(state.record);
}

bool ApplyRetention(const CatalogOptions& options, ModelState& state) {
  const stored::Model& record = state.record;
  const size_t keep = record.settings().keep_versions();
  if (keep == 0 || state.versions.size() <= keep) return false;
  const uint64_t oldest_kept =
      std::prev(state.versions.end(), static_cast<int64_t>(keep))->first;
  // A robot may hold a token of a version that has no session here.
  const TimePoint recently = Clock().Now() - options.recent;
  return 0 < std::erase_if(state.versions, [&](const auto& entry) {
           Version& version = *entry.second->loaded;
           return entry.first < oldest_kept &&
                  entry.first != record.active_version() &&
                  entry.first != record.canary_version() &&
                  !state.used_elsewhere.contains(entry.first) &&
                  version.sessions() == 0 && version.last_used() < recently;
         });
}

absl::Status EnforceRetention(Catalog& catalog, const ModelState& state) {
  if (state.record.settings().keep_versions() == 0) return absl::OkStatus();
  if (ModelState trial = state; !ApplyRetention(catalog.options(), trial)) {
    return absl::OkStatus();
  }
  const ActingAs author({.action = "keep-versions"});
  api::UpdateModelResponse unused;
  return catalog.Change(state.name, {}, unused, [&](Edit& edit) {
    ApplyRetention(catalog.options(), edit.state);
    return absl::OkStatus();
  });
}

}  // namespace reflexd
