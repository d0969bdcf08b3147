#include "server/lifecycle/catalog.h"

#include <google/protobuf/text_format.h>

#include <tuple>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "server/lifecycle/guard_fit.h"
#include "server/lifecycle/settings.h"
#include "server/lifecycle/stored_models.h"
#include "server/observe/audit.h"
#include "server/store/shared_store.h"

namespace reflexd {
namespace {

ModelSnapshot ModelSnapshotOf(const ModelState& state, bool require_steps) {
  const stored::Model& record = state.record;
  ModelSnapshot snapshot{
      .name = state.name,
      .canary_share = record.canary_share(),
      .canary_sessions = {record.canary_sessions().begin(),
                          record.canary_sessions().end()},
      .canary_serial = record.canary_serial(),
      .shadow_serial = record.shadow_serial(),
      .vacated = {record.vacated_versions().begin(),
                  record.vacated_versions().end()},
      .require_steps = require_steps || record.settings().require_steps(),
      .record = record.settings().record(),
      .record_rows = record.settings().record_rows(),
      .reset_every = record.settings().reset_every(),
      .deleted_through = record.deleted_through(),
      // They were checked when they were set or loaded.
      .guard_settings = *GuardSettingsOf(record.settings())};
  for (const auto& [number, kept] : state.versions) {
    snapshot.versions[number] = kept->loaded;
    if (kept->record.revoked()) snapshot.revoked.insert(number);
    if (number == record.active_version()) snapshot.active = kept->loaded;
    if (number == record.canary_version()) snapshot.canary = kept->loaded;
    if (number == record.shadow_version()) snapshot.shadow = kept->loaded;
  }
  return snapshot;
}

StoreChange Difference(const ModelState& before, Edit& edit) {
  const ModelState& after = edit.state;
  StoreChange change{.model = after.name,
                     .written = {after.record.SerializeAsString()},
                     .remove_sessions = !after.exists(),
                     .checkpoint = edit.checkpoint,
                     .revision = std::move(edit.revision),
                     .object = std::move(edit.object)};
  for (const auto& [number, kept] : after.versions) {
    const auto old = before.versions.find(number);
    if (old == before.versions.end() || old->second != kept) {
      change.written.versions[number] = kept->record.SerializeAsString();
    }
  }
  for (const auto& [number, kept] : before.versions) {
    if (!after.versions.contains(number))
      change.removed_versions.push_back(number);
  }
  return change;
}

bool IsSame(const ModelState& a, const ModelState& b) {
  return a.versions == b.versions &&
         a.record.SerializeAsString() == b.record.SerializeAsString();
}

// What a change does to the versions, the canary or the statistics. Settings,
// and the versions that retention removes by them, are none of those.
std::optional<std::string> ChangeToWhatIsServed(const ModelState& before,
                                                const ModelState& after) {
  if (!after.exists() && before.exists()) return "deleted the model";
  for (const auto& [number, kept] : after.versions) {
    const auto old = before.versions.find(number);
    if (old == before.versions.end())
      return absl::StrCat("uploaded version ", number);
    if (old->second == kept) continue;
    const stored::Version& was = old->second->record;
    const stored::Version& is = kept->record;
    if (is.revoked() != was.revoked()) {
      return absl::StrCat(is.revoked() ? "revoked" : "reinstated", " version ",
                          number);
    }
    if (is.frozen() != was.frozen()) {
      return absl::StrCat(is.frozen() ? "frozen" : "unfrozen",
                          " the statistics of version ", number);
    }
    if (is.revision() != was.revision())
      return absl::StrCat("changed the statistics of version ", number);
  }
  const auto routing = [](const stored::Model& record) {
    return std::tuple(record.active_version(), record.canary_version(),
                      record.canary_share());
  };
  if (routing(before.record) != routing(after.record))
    return "changed which versions are served";
  return std::nullopt;
}

// How the model stands after a change, with the versions that it touched.
std::string Summary(const StoreChange& change, const ModelState& after) {
  if (!after.exists()) return "deleted";
  const stored::Model& record = after.record;
  std::string text = absl::StrCat("active version ", record.active_version());
  if (record.canary_version() != 0) {
    absl::StrAppendFormat(&text, "; canary %d at %g", record.canary_version(),
                          record.canary_share());
  }
  if (const int named = record.canary_sessions_size(); named > 0)
    absl::StrAppend(&text, " and for ", named, " named sessions");
  if (record.shadow_version() != 0)
    absl::StrAppend(&text, "; shadow ", record.shadow_version());
  if (!record.vacated_versions().empty()) {
    absl::StrAppend(&text, "; sessions leave versions ",
                    absl::StrJoin(record.vacated_versions(), ", "));
  }
  if (record.settings().ByteSizeLong() > 0) {
    // Current Protobuf puts a link before every debug string.
    google::protobuf::TextFormat::Printer printer;
    printer.SetSingleLineMode(true);
    std::string settings;
    std::ignore = printer.PrintToString(record.settings(), &settings);
    absl::StrAppend(&text, "; ", absl::StripAsciiWhitespace(settings));
  }
  for (const auto& [number, unused] : change.written.versions) {
    const stored::Version& version = after.versions.at(number)->record;
    absl::StrAppendFormat(&text, "; version %d (SHA-256 %s) at revision %d%s%s",
                          number, version.uploaded_sha256(), version.revision(),
                          version.frozen() ? ", frozen" : "",
                          version.revoked() ? ", revoked" : "");
  }
  for (const uint64_t number : change.removed_versions)
    absl::StrAppend(&text, "; removed version ", number);
  return text;
}

}  // namespace

absl::StatusOr<const KeptVersion*> ModelState::Find(uint64_t version) const {
  const auto found =
      versions.find(version == 0 ? record.active_version() : version);
  if (found != versions.end()) return found->second.get();
  return NoSuchVersion(name, version, record.active_version());
}

absl::StatusOr<KeptVersion*> Edit::Change(uint64_t version) {
  ASSIGN_OR_RETURN(const KeptVersion* old, state.Find(version));
  auto copy = std::make_shared<KeptVersion>(*old);
  state.versions[copy->loaded->number()] = copy;
  return copy.get();
}

void Edit::CountOperatorChange(const std::string& what) {
  if (!ActingAs::Current().is_person) return;
  state.record.set_operator_changes(state.record.operator_changes() + 1);
  state.record.set_last_operator_change(what);
}

// Held from reading a model's state to publishing its next one.
class Catalog::ModelLock {
 public:
  ModelLock(Catalog& catalog, std::string name)
      : catalog_(catalog), name_(std::move(name)) {
    const MutexLock lock(catalog_.mutex_);
    while (!catalog_.locked_.insert(name_).second)
      catalog_.unlocked_.wait(catalog_.mutex_);
  }
  ~ModelLock() {
    const MutexLock lock(catalog_.mutex_);
    catalog_.locked_.erase(name_);
    catalog_.unlocked_.notify_all();
  }
  ModelLock(const ModelLock&) = delete;

 private:
  Catalog& catalog_;
  const std::string name_;
};

Catalog::Catalog(const CatalogOptions& options, Store& store, Devices& devices,
                 Dispatcher& dispatcher)
    : options_(options),
      store_(store),
      devices_(devices),
      dispatcher_(dispatcher) {}

absl::StatusOr<std::shared_ptr<const ModelState>> Catalog::Find(
    const std::string& name) const {
  std::shared_ptr<const ModelState> state = StateOrBlank(name);
  if (state->exists()) return state;
  return dispatcher_.NoSuchModel(name);
}

std::vector<std::shared_ptr<const ModelState>> Catalog::List() const {
  std::vector<std::shared_ptr<const ModelState>> states;
  const MutexLock lock(mutex_);
  for (const auto& [name, state] : models_) {
    if (state->exists()) states.push_back(state);
  }
  return states;
}

absl::Status Catalog::Change(const std::string& name, const RequestKey& key,
                             google::protobuf::Message& response,
                             const Editor& editor, IfAbsent if_absent) {
  const ModelLock lock(*this, name);
  // Most of the catching up is done here, before other replicas have to wait.
  CatchUp(name).IgnoreError();
  Edit edit{{.name = name}};
  std::optional<std::string> summary;
  const absl::Status status = store_.Update(name, [&] {
    auto change = Decide(key, response, editor, if_absent, edit);
    if (change.ok() && *change) summary = Summary(**change, edit.state);
    return change;
  });
  // The commit may have been made, and only its reply lost.
  if (summary && absl::IsUnavailable(status))
    LogChange("model_changed", "model", name, "unconfirmed: " + *summary);
  if (!status.ok() || !summary) return status;
  LogChange("model_changed", "model", name, *summary);
  edit.state.used_elsewhere.clear();
  Adopt(std::move(edit.state));
  return absl::OkStatus();
}

absl::StatusOr<std::optional<StoreChange>> Catalog::Decide(
    const RequestKey& key, google::protobuf::Message& response,
    const Editor& editor, IfAbsent if_absent, Edit& edit) {
  const std::string name = edit.state.name;
  RETURN_IF_ERROR(CatchUp(name));
  ASSIGN_OR_RETURN(const bool done_before, WasApplied(store_, key, &response));
  if (done_before) return std::nullopt;
  const std::shared_ptr<const ModelState> before = StateOrBlank(name);
  if (!before->exists() && if_absent == IfAbsent::kRefuse) {
    return dispatcher_.NoSuchModel(name);
  }

  edit.state = *before;
  if (SharedStore* shared = store_.shared()) {
    ASSIGN_OR_RETURN(edit.state.used_elsewhere,
                     shared->ReadUse(name, options_.recent));
  }
  RETURN_IF_ERROR(editor(edit));
  RETURN_IF_ERROR(KeepGuardsFitting(*before, edit.state));
  if (edit.state.record.operator_changes() ==
      before->record.operator_changes()) {
    if (const auto what = ChangeToWhatIsServed(*before, edit.state))
      edit.CountOperatorChange(*what);
  }
  StoreChange change = Difference(*before, edit);
  change.receipt = key.ToReceipt(&response);
  if (!change.receipt && !change.object && IsSame(*before, edit.state))
    return std::nullopt;
  return change;
}

absl::Status Catalog::Refresh(const std::string& name) {
  if (store_.shared() == nullptr) return absl::OkStatus();
  const ModelLock lock(*this, name);
  return CatchUp(name);
}

absl::Status Catalog::CatchUp(const std::string& name) {
  if (store_.shared() == nullptr || !CheckModelName(name).ok())
    return absl::OkStatus();
  ASSIGN_OR_RETURN(const auto stored, store_.ReadModels(name));
  if (stored.empty()) return absl::OkStatus();
  const std::shared_ptr<const ModelState> known = StateOrBlank(name);
  // Another replica may have sessions on these that it has yet to report.
  for (const uint64_t number :
       {known->record.active_version(), known->record.canary_version()}) {
    if (const auto kept = known->Find(number); kept.ok())
      (*kept)->loaded->MarkUsed(Clock().Now());
  }
  ASSIGN_OR_RETURN(ModelState state,
                   LoadModel(store_, devices_, *known, stored.begin()->second));
  if (IsSame(*known, state)) return absl::OkStatus();
  // Sessions must not outlive a deletion, even if the name is back in use.
  if (state.record.deleted_through() != known->record.deleted_through())
    dispatcher_.Remove(name);
  Adopt(std::move(state));
  return absl::OkStatus();
}

absl::StatusOr<bool> Catalog::Recall(const std::string& name,
                                     const RequestKey& key,
                                     google::protobuf::Message& response) {
  ASSIGN_OR_RETURN(const bool applied, WasApplied(store_, key, &response));
  if (applied) RETURN_IF_ERROR(Refresh(name));
  return applied;
}

void Catalog::Adopt(ModelState state) {
  for (const auto& [number, kept] : state.versions) {
    kept->loaded->set_revision(kept->revision);
    kept->loaded->set_gathering(state.record.settings().gather_statistics());
  }
  state.exists()
      ? dispatcher_.Publish(ModelSnapshotOf(state, options_.require_steps))
      : dispatcher_.Remove(state.name);
  // The old state is freed after the lock.
  auto shared = std::make_shared<const ModelState>(std::move(state));
  const MutexLock lock(mutex_);
  models_[shared->name].swap(shared);
}

std::shared_ptr<const ModelState> Catalog::StateOrBlank(
    const std::string& name) const {
  const MutexLock lock(mutex_);
  const auto found = models_.find(name);
  if (found != models_.end()) return found->second;
  return std::make_shared<const ModelState>(ModelState{.name = name});
}

}  // namespace reflexd
