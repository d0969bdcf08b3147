#include "server/lifecycle/versions.h"

#include <algorithm>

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

// The first element of ports of the same shapes that has another name.
std::string DescribeElements(const Version& version, const Version& other) {
  const auto name = [](const ElementNames& names, size_t i) {
    return i < names.size() ? Quote(names[i]) : "unnamed";
  };
  const Graph& graph = version.graph();
  for (const auto& [ports, side] :
       {std::pair{&graph.inputs(), &Interface::inputs},
        {&graph.outputs(), &Interface::outputs}}) {
    for (size_t port = 0; port < ports->size(); ++port) {
      const ElementNames& ours = (version.interface().*side)[port];
      const ElementNames& theirs = (other.interface().*side)[port];
      if (ours == theirs) continue;
      const size_t at = std::ranges::mismatch(ours, theirs).in1 - ours.begin();
      return absl::StrFormat("element %d of %s is %s", at,
                             Quote((*ports)[port].name), name(ours, at));
    }
  }
  return "";
}

std::string DescribeDifference(const Version& version, const Version& other) {
  const std::string ports = DescribePorts(version.graph());
  return ports == DescribePorts(other.graph())
             ? DescribeElements(version, other)
             : ports;
}

void VacateAllButActive(ModelState& state) {
  state.record.clear_vacated_versions();
  for (const auto& [number, kept] : state.versions) {
    if (number != state.record.active_version())
      state.record.add_vacated_versions(number);
  }
}

// What remains is what keeps anything from bringing the model back by itself.
stored::Model RecordAfterDeletion(stored::Model record) {
  record.set_deleted_through(record.last_version());
  record.clear_active_version();
  record.clear_settings();
  record.clear_unstored_startup_source();
  record.clear_vacated_versions();
  record.clear_shadow_version();
  EndCanary(record);
  return record;
}

}  // namespace

absl::Status ActivateVersion(Catalog& catalog,
                             const api::ActivateVersionRequest& request,
                             api::ActivateVersionResponse& response) {
  return catalog.Change(
      request.model(), RequestKey::Of(request), response, [&](Edit& edit) {
        response.set_previous_version(edit.state.record.active_version());
        RETURN_IF_ERROR(
            Activate(request.version(), request.allow_port_change(), edit));
        if (request.now()) VacateAllButActive(edit.state);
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
        if (!request.undo() && number == record.shadow_version())
          record.clear_shadow_version();
        kept->record.set_revoked(!request.undo());
        response.set_sessions(kept->loaded->sessions() +
                              edit.state.used_elsewhere[number]);
        return absl::OkStatus();
      });
}

absl::Status UpdateModel(Catalog& catalog, Devices& devices,
                         const api::UpdateModelRequest& request,
                         api::UpdateModelResponse& response) {
  return catalog.Change(
      request.model(), RequestKey::Of(request), response, [&](Edit& edit) {
        api::ModelSettings& settings = *edit.state.record.mutable_settings();
        const api::ModelSettings before = settings;
        RETURN_IF_ERROR(MergeSettings(request.settings(), settings));
        ASSIGN_OR_RETURN(const KeptVersion* active, edit.state.Find(0));
        RETURN_IF_ERROR(AdmitGatheringChange(before, request.settings(),
                                             settings, *active));
        if (request.settings().apply_every_rows() > 0 &&
            active->record.rolled_back()) {
          ASSIGN_OR_RETURN(KeptVersion * resumed, edit.Change(0));
          resumed->record.clear_rolled_back();
          active = resumed;
        }
        if (settings.device() != before.device() ||
            settings.precision() != before.precision()) {
          // Otherwise the mistake would show only at the next start.
          ASSIGN_OR_RETURN(const PlacementOptions placement,
                           PlacementOf(settings));
          RETURN_IF_ERROR(
              Version::Load(active->loaded->graph(), devices, placement)
                  .status());
        }
        ApplyRetention(catalog.options(), edit.state);
        *response.mutable_settings() = settings;
        return absl::OkStatus();
      });
}

absl::Status DeleteModel(Catalog& catalog, const Dispatcher& dispatcher,
                         const api::DeleteModelRequest& request,
                         api::DeleteModelResponse& response) {
  return catalog.Change(
      request.model(), RequestKey::Of(request), response, [&](Edit& edit) {
        ASSIGN_OR_RETURN(const auto stepper, dispatcher.Find(request.model()));
        int64_t open = stepper->sessions().open();
        for (const auto& [number, sessions] : edit.state.used_elsewhere) {
          if (edit.state.versions.contains(number)) open += sessions;
        }
        if (open > 0 && !request.force()) {
          return absl::FailedPreconditionError(
              absl::StrFormat("model '%s' has %d open sessions; close them, or "
                              "force the deletion",
                              request.model(), open));
        }
        edit.state = {.name = request.model(),
                      .record = RecordAfterDeletion(edit.state.record)};
        return absl::OkStatus();
      });
}

absl::Status Activate(uint64_t version, bool allow_port_change, Edit& edit) {
  ASSIGN_OR_RETURN(const Version* candidate, FindServable(edit.state, version));
  if (!allow_port_change)
    RETURN_IF_ERROR(CheckSamePorts(edit.state, *candidate));
  MakeActive(version, edit.state);
  edit.CountOperatorChange(absl::StrCat("activated version ", version));
  return absl::OkStatus();
}

absl::StatusOr<const Version*> FindServable(const ModelState& state,
                                            uint64_t version) {
  if (version == 0) return Invalid("name a version; they count from 1");
  ASSIGN_OR_RETURN(const KeptVersion* kept, state.Find(version));
  if (!kept->record.revoked()) return kept->loaded.get();
  return absl::FailedPreconditionError(
      absl::StrFormat("model '%s' version %d is revoked; undo that first",
                      state.name, version));
}

absl::Status CheckSamePorts(const ModelState& state, const Version& candidate) {
  ASSIGN_OR_RETURN(const KeptVersion* active, state.Find(0));
  if (candidate.HasSamePorts(*active->loaded)) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrFormat(
      "version %d has other ports (%s) than the active version %d (%s); once "
      "the robots are ready, activate it with allow_port_change",
      candidate.number(), DescribeDifference(candidate, *active->loaded),
      active->loaded->number(),
      DescribeDifference(*active->loaded, candidate)));
}

void MakeActive(uint64_t version, ModelState& state) {
  state.record.set_active_version(version);
  EndCanary(state.record);
  if (version == state.record.last_canary_version())
    state.record.clear_last_canary_version();
  SetVacated(version, false, state);
  const auto shadow = state.versions.find(state.record.shadow_version());
  if (shadow != state.versions.end() &&
      (shadow->first == version || !shadow->second->loaded->HasSamePorts(
                                       *state.versions.at(version)->loaded)))
    state.record.clear_shadow_version();
}

void EndCanary(stored::Model& record) {
  record.clear_canary_version();
  record.clear_canary_share();
  record.clear_canary_sessions();
  record.clear_canary_rules();
  record.clear_ended_canary();
}

void SetVacated(uint64_t version, bool vacated, ModelState& state) {
  auto& numbers = *state.record.mutable_vacated_versions();
  numbers.erase(std::remove_if(numbers.begin(), numbers.end(),
                               [&](uint64_t number) {
                                 return number == version ||
                                        !state.versions.contains(number);
                               }),
                numbers.end());
  if (vacated && state.versions.contains(version)) numbers.Add(version);
}

bool ApplyRetention(const CatalogOptions& options, ModelState& state) {
  const stored::Model& record = state.record;
  const size_t keep = record.settings().keep_versions();
  if (keep == 0 || state.versions.size() <= keep) return false;
  // A robot may hold a token of a version that has no session here.
  const TimePoint recently = Clock().Now() - options.recent;
  std::vector<uint64_t> removed;
  size_t newer = 0;
  size_t newer_from_people = 0;
  for (auto entry = state.versions.rbegin(); entry != state.versions.rend();
       ++entry) {
    const auto& [number, kept] = *entry;
    // A job's versions do not push out one that a person has put by for later.
    const bool put_by = kept->record.held_by_operator();
    if ((put_by ? newer_from_people : newer) >= keep &&
        number != record.active_version() &&
        number != record.canary_version() &&
        number != record.shadow_version() &&
        !state.used_elsewhere.contains(number) &&
        kept->loaded->sessions() == 0 && kept->loaded->last_used() < recently) {
      removed.push_back(number);
    }
    ++newer;
    if (put_by || !kept->record.has_provenance()) ++newer_from_people;
  }
  for (const uint64_t number : removed) state.versions.erase(number);
  return !removed.empty();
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
