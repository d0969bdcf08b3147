#include "server/lifecycle/catalog.h"

#include <utility>

#include "core/base/sha256.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "server/lifecycle/stored_models.h"
#include "server/observe/audit.h"
#include "server/store/shared_store.h"

namespace reflexd {
namespace {

constexpr size_t kMaxRequestIdBytes = 256;

Lineup LineupOf(const ModelState& state, bool require_steps) {
  const stored::Model& record = state.record;
  Lineup lineup{
      .name = state.name,
      .canary_share = record.canary_share(),
      .require_steps = require_steps || record.settings().require_steps(),
      .record_rows = record.settings().record_rows()};
  for (const auto& [number, kept] : state.versions) {
    lineup.versions[number] = kept->loaded;
    if (kept->record.revoked()) lineup.revoked.insert(number);
    if (number == record.active_version()) lineup.active = kept->loaded;
    if (number == record.canary_version()) lineup.canary = kept->loaded;
  }
  return lineup;
}

StoreChange Difference(const ModelState& before, Edit& edit) {
  const ModelState& after = edit.state;
  StoreChange change{.model = after.name,
                     .written = {after.record.SerializeAsString()},
                     .remove_sessions = !after.exists(),
                     .checkpoint = edit.checkpoint,
                     .revision = std::move(edit.revision)};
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

// How the model stands after a change, with the versions that it touched.
std::string Summary(const StoreChange& change, const ModelState& after) {
  if (!after.exists()) return "deleted";
  const stored::Model& record = after.record;
  std::string text = absl::StrCat("active version ", record.active_version());
  if (record.canary_version() != 0) {
    absl::StrAppendFormat(&text, "; canary %d at %g", record.canary_version(),
                          record.canary_share());
  }
  if (record.settings().ByteSizeLong() > 0)
    absl::StrAppend(&text, "; ", record.settings().ShortDebugString());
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

RequestKey RequestKey::Of(const std::string& id,
                          const google::protobuf::Message& request) {
  if (id.empty()) return {};
  // No request has a map, so equal ones serialize alike.
  return {id,
          Sha256Hex(request.GetTypeName() + "/" + request.SerializeAsString())};
}

Catalog::Catalog(const CatalogOptions& options, Store& store, Devices& devices,
                 Dispatcher& dispatcher)
    : options_(options),
      store_(store),
      devices_(devices),
      dispatcher_(dispatcher),
      transfers_(std::max(2 * options.max_upload_bytes, int64_t{1} << 30)) {}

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
  const MutexLock lock(changing_);
  // Most of it before the other replicas have to wait.
  CatchUp(name).IgnoreError();
  Edit edit{{.name = name}};
  std::optional<std::string> summary;
  const absl::Status status =
      store_.Update(name, [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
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
  ASSIGN_OR_RETURN(const bool done_before, Recall(key, response));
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
  StoreChange change = Difference(*before, edit);
  if (!key.id.empty()) {
    stored::Receipt receipt;
    receipt.set_request_sha256(key.sha256);
    receipt.set_response(response.SerializeAsString());
    change.receipt = {key.id, receipt.SerializeAsString()};
  } else if (IsSame(*before, edit.state)) {
    return std::nullopt;
  }
  return change;
}

absl::Status Catalog::Refresh(const std::string& name) {
  const MutexLock lock(changing_);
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
                   LoadModel(*this, *known, stored.begin()->second));
  if (IsSame(*known, state)) return absl::OkStatus();
  // Sessions must not outlive a deletion, even if the name is back in use.
  if (state.record.deleted_through() != known->record.deleted_through())
    dispatcher_.Remove(name);
  Adopt(std::move(state));
  return absl::OkStatus();
}

absl::StatusOr<bool> Catalog::Recall(const RequestKey& key,
                                     google::protobuf::Message& response) {
  if (key.id.empty()) return false;
  if (key.id.size() > kMaxRequestIdBytes) {
    return Invalid("a request id may have %d bytes, not %d", kMaxRequestIdBytes,
                   key.id.size());
  }
  const absl::StatusOr<std::string> bytes = store_.ReadReceipt(key.id);
  if (absl::IsNotFound(bytes.status())) return false;
  RETURN_IF_ERROR(bytes.status());
  stored::Receipt receipt;
  RETURN_IF_ERROR(ParseRecord(*bytes, receipt));
  if (receipt.request_sha256() != key.sha256) {
    return absl::AlreadyExistsError(absl::StrFormat(
        "request id %s was used for a different request; give each its own",
        Quote(key.id)));
  }
  RETURN_IF_ERROR(ParseRecord(receipt.response(), response));
  return true;
}

void Catalog::Adopt(ModelState state) {
  for (const auto& [number, kept] : state.versions) {
    kept->loaded->set_revision(kept->revision);
    kept->loaded->set_gathering(state.record.settings().gather_statistics());
  }
  state.exists() ? dispatcher_.Publish(LineupOf(state, options_.require_steps))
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

absl::Status ParseRecord(const std::string& bytes,
                         google::protobuf::Message& record) {
  if (record.ParseFromString(bytes)) return absl::OkStatus();
  return absl::DataLossError("the store holds a damaged " +
                             record.GetTypeName() +
                             "; restore it from a backup");
}

}  // namespace reflexd
