#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/base/mutex.h"
#include "reflex/stored/records.pb.h"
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

  // A copy of that version, in its place, to be changed.
  absl::StatusOr<KeptVersion*> Change(uint64_t version);
};

// What makes a change happen once, however often it is sent.
struct RequestKey {
  std::string id;  // Empty for none.
  std::string sha256;

  template <typename Request>
  static RequestKey Of(const Request& request) {
    return Of(request.request_id(), request);
  }
  static RequestKey Of(const std::string& id,
                       const google::protobuf::Message& request);
};

struct CatalogOptions {
  int64_t max_upload_bytes = 0;
  int64_t max_model_bytes = 0;
  Duration recent{};  // Retention spares a version that ran within this.
  bool require_steps = false;  // Whatever a model's settings say.
};

// The server's models. Every change goes to the store first and to the robots
// second, so what they see is durable. Thread-safe; changes take turns, and
// reading never waits for one.
class Catalog {
 public:
  using Editor = std::function<absl::Status(Edit&)>;
  enum class IfAbsent { kRefuse, kCreate };

  Catalog(const CatalogOptions& options, Store& store, Devices& devices,
          Dispatcher& dispatcher);

  absl::StatusOr<std::shared_ptr<const ModelState>> Find(
      const std::string& name) const;
  // Sorted by name.
  std::vector<std::shared_ptr<const ModelState>> List() const;

  // Runs `editor`, which also fills in `response`, and commits and logs its
  // edit. For a request that was applied before, it only fills in that
  // response. Slow.
  absl::Status Change(const std::string& name, const RequestKey& key,
                      google::protobuf::Message& response, const Editor& editor,
                      IfAbsent if_absent = IfAbsent::kRefuse);

  // Whether the request was applied before; if so, with that response.
  absl::StatusOr<bool> Recall(const RequestKey& key,
                              google::protobuf::Message& response);

  // Takes up what other replicas have done to a model. Slow.
  absl::Status Refresh(const std::string& name);

  // Serves a model that the store already holds.
  void Adopt(ModelState state);

  const CatalogOptions& options() const { return options_; }
  Store& store() { return store_; }
  Devices& devices() { return devices_; }
  Dispatcher& dispatcher() { return dispatcher_; }
  MemoryBudget& transfers() { return transfers_; }

 private:
  std::shared_ptr<const ModelState> StateOrBlank(const std::string& name) const;
  absl::Status CatchUp(const std::string& name)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(changing_);
  // The change to write, if the edit makes one.
  absl::StatusOr<std::optional<StoreChange>> Decide(
      const RequestKey& key, google::protobuf::Message& response,
      const Editor& editor, IfAbsent if_absent, Edit& edit)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(changing_);

  const CatalogOptions options_;
  Store& store_;
  Devices& devices_;
  Dispatcher& dispatcher_;
  MemoryBudget transfers_;

  Mutex changing_;  // Held from reading a state to publishing the next.
  mutable Mutex mutex_ ABSL_ACQUIRED_AFTER(changing_);
  // Deleted models too.
  std::map<std::string, std::shared_ptr<const ModelState>> models_
      ABSL_GUARDED_BY(mutex_);
};

// Parses what a store returned.
absl::Status ParseRecord(const std::string& bytes,
                         google::protobuf::Message& record);

}  // namespace reflexd
