#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "server/observe/clock.h"

namespace reflexd {

// A checkpoint is stored, and read back, in pieces of this size.
inline constexpr int64_t kChunkBytes = 1 << 20;
inline constexpr uint64_t kRevisionsKept = 10'000;
inline constexpr int64_t kReceiptSeconds = 24 * 3600;

// Records are messages of reflex/stored/records.proto, opaque to a store.
struct StoredModel {
  std::string record;
  std::map<uint64_t, std::string> versions;
};

// Names a record with some data, such as a dataset or a training job.
struct ObjectKey {
  absl::string_view kind;
  std::string id;
};

// Proof that a request was applied. It is written in that request's own
// transaction, which is ALREADY_EXISTS if the id has a receipt.
struct Receipt {
  std::string request_id;
  std::string record;
};

// One change to one model.
struct StoreChange {
  struct Checkpoint {
    uint64_t version;
    absl::string_view bytes;
  };
  struct Revision {
    uint64_t version;
    uint64_t number;
    std::string record;
  };
  struct Object {
    ObjectKey key;
    std::string record;
  };

  std::string model;
  StoredModel written;  // The model's record, and the versions that changed.
  std::vector<uint64_t> removed_versions;  // With checkpoints and revisions.
  bool remove_sessions = false;
  std::optional<Checkpoint> checkpoint;
  std::optional<Revision> revision;
  std::optional<Receipt> receipt;
  // A record to replace in the same transaction, as PutObject would.
  std::optional<Object> object;
};

struct StoredSession {
  std::string key;
  Duration idle{};
  // A reflex.v1.ExportSessionsResponse, so records may be joined end to end.
  std::string record;
  bool sends_marks = false;  // Then it is kept whichever replica holds its id.
};

// Some of a model's sessions.
struct SessionChunk {
  std::string model;
  std::vector<StoredSession> sessions;
};

class SegmentStore;
class SharedStore;

// What outlives the server. Thread-safe, and slow: keep it off the serving
// threads. A write that returns OK survives a crash; any other is whole or
// absent. A full disk is RESOURCE_EXHAUSTED.
class Store {
 public:
  using Decision = std::function<absl::StatusOr<std::optional<StoreChange>>()>;
  using SessionChunks =
      std::function<absl::StatusOr<std::optional<SessionChunk>>()>;
  using SessionVisitor = std::function<absl::Status(
      const std::string& model, const std::string& records)>;

  virtual ~Store() = default;

  // Null unless other servers may use it too.
  virtual SharedStore* shared() { return nullptr; }
  // For the experience logs. Null if the store keeps nothing.
  virtual SegmentStore* segments() { return nullptr; }

  // Applies the change that `decide` gives, if any. No other server changes the
  // model meanwhile.
  virtual absl::Status Update(const std::string& model,
                              const Decision& decide) = 0;

  // That model if it is there, or with an empty name all.
  virtual absl::StatusOr<std::map<std::string, StoredModel>> ReadModels(
      const std::string& only) = 0;
  // These three are NOT_FOUND for what is not, or no longer, there.
  virtual absl::StatusOr<std::string> ReadChunk(const std::string& model,
                                                uint64_t version,
                                                int64_t index) = 0;
  virtual absl::StatusOr<std::string> ReadRevision(const std::string& model,
                                                   uint64_t version,
                                                   uint64_t revision) = 0;
  virtual absl::StatusOr<std::string> ReadReceipt(
      const std::string& request_id) = 0;

  // The data is all of `parts` in turn. With none, what it has stays.
  virtual absl::Status PutObject(const ObjectKey& key,
                                 const std::string& record,
                                 absl::Span<const absl::string_view> parts,
                                 const std::optional<Receipt>& receipt) = 0;
  virtual absl::Status RemoveObject(const ObjectKey& key,
                                    const std::optional<Receipt>& receipt) = 0;
  // The records, by id.
  virtual absl::StatusOr<std::map<std::string, std::string>> ReadObjects(
      absl::string_view kind) = 0;
  virtual absl::StatusOr<std::string> ReadObject(const ObjectKey& key) = 0;
  // Up to kChunkBytes of the data. NOT_FOUND after the last.
  virtual absl::StatusOr<std::string> ReadObjectChunk(const ObjectKey& key,
                                                      int64_t index) = 0;

  // Saves the chunks that `next` gives until it gives none.
  virtual absl::Status SaveSessions(const SessionChunks& next) = 0;
  // Visits the saved sessions that a starting server should open, and then
  // removes them.
  virtual absl::Status ResumeSessions(const SessionVisitor& visit) = 0;
};

// Keeps everything in `directory`, which it creates, makes private and locks
// against other servers. On a full disk the store still opens, and can still
// remove things and change records. With an empty `directory`, everything is
// gone when the store is closed.
absl::StatusOr<std::unique_ptr<Store>> OpenSqliteStore(
    const std::string& directory);

}  // namespace reflexd
