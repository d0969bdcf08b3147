#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "core/base/mutex.h"
#include "reflex/stored/records.pb.h"
#include "server/lifecycle/receipts.h"
#include "server/lifecycle/transfer.h"
#include "server/sessions/dispatcher.h"
#include "server/store/store.h"

namespace reflexd {

namespace api = ::reflex::v1;
namespace stored = ::reflex::stored;

struct KeptVersion {
  stored::Version record;
  VersionPtr loaded;
  RevisionPtr revision;  // The one that `record` names.
};

// A model as the store has it, with its versions loaded.
struct ModelState {
  std::string name;
  stored::Model record;
  // Shared between snapshots, so that a change copies only what it changes.
  std::map<uint64_t, std::shared_ptr<const KeptVersion>> versions;

  // Only during a change: the versions that other replicas have lately used,
  // with their sessions there.
  std::map<uint64_t, int64_t> used_elsewhere;

  bool exists() const { return record.active_version() != 0; }
  // 0 means the active one.
  absl::StatusOr<const KeptVersion*> Find(uint64_t version) const;
};

// A change in the making, to a copy of a model's state.
struct Edit {
  ModelState state;
  std::optional<StoreChange::Checkpoint> checkpoint;
  std::optional<StoreChange::Revision> revision;
  std::optional<StoreChange::Object> object;

  // A copy of that version, in its place, to be changed.
  absl::StatusOr<KeptVersion*> Change(uint64_t version);

  // If a person is the author, counts this as an operator's change, which holds
  // back the jobs that started before it. `what` is such as "activated version
  // 3". The catalog counts any change to what is served that its editor has not
  // counted, so an editor calls this only to say it better, or because the
  // person has confirmed what was already so.
  void CountOperatorChange(const std::string& what);
};

struct CatalogOptions {
  int64_t max_upload_bytes = 0;
  int64_t max_model_bytes = 0;
  Duration recent{};  // Retention spares a version that ran within this.
  bool require_steps = false;  // Whatever a model's settings say.
};

// The server's models. Every change goes to the store first and to the robots
// second, so what they see is durable. Thread-safe. Changes to one model take
// turns; they wait for no other model, and reading never waits for them.
class Catalog {
 public:
  using Editor = std::function<absl::Status(Edit&)>;
  enum class IfAbsent { kRefuse, kCreate };

  Catalog(const CatalogOptions& options, Store& store, Devices& devices,
          Dispatcher& dispatcher);

  absl::StatusOr<std::shared_ptr<const ModelState>> Find(
      const std::string& name) const;
  // The same for any name. A model that was deleted still has its record.
  std::shared_ptr<const ModelState> StateOrBlank(const std::string& name) const;
  // Sorted by name.
  std::vector<std::shared_ptr<const ModelState>> List() const;

  // Runs `editor`, which also fills in `response`, and commits and logs its
  // edit. For a request that was applied before, it only fills in that
  // response. Slow.
  absl::Status Change(const std::string& name, const RequestKey& key,
                      google::protobuf::Message& response, const Editor& editor,
                      IfAbsent if_absent = IfAbsent::kRefuse);

  // Whether the request was applied before; if so, with that response. The
  // model is then up to date here, even if another replica applied it.
  absl::StatusOr<bool> Recall(const std::string& name, const RequestKey& key,
                              google::protobuf::Message& response);

  // Takes up what other replicas have done to a model. Slow.
  absl::Status Refresh(const std::string& name);

  // Serves a model that the store already holds.
  void Adopt(ModelState state);

  const CatalogOptions& options() const { return options_; }

 private:
  class ModelLock;

  // These two need the model's lock.
  absl::Status CatchUp(const std::string& name);
  // The change to write, if the edit makes one.
  absl::StatusOr<std::optional<StoreChange>> Decide(
      const RequestKey& key, google::protobuf::Message& response,
      const Editor& editor, IfAbsent if_absent, Edit& edit);

  const CatalogOptions options_;
  Store& store_;
  Devices& devices_;
  Dispatcher& dispatcher_;

  mutable Mutex mutex_;
  // The models whose ModelLock is held.
  std::set<std::string> locked_ ABSL_GUARDED_BY(mutex_);
  CondVar unlocked_;
  // Deleted models too.
  std::map<std::string, std::shared_ptr<const ModelState>> models_
      ABSL_GUARDED_BY(mutex_);
};

}  // namespace reflexd
