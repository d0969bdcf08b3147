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
  struct Receipt {
    std::string request_id;
    std::string record;
  };

  std::string model;
  StoredModel written;  // The model's record, and the versions that changed.
  std::vector<uint64_t> removed_versions;  // With checkpoints and revisions.
  bool remove_sessions = false;
  std::optional<Checkpoint> checkpoint;
  std::optional<Revision> revision;
  std::optional<Receipt> receipt;
};

// Some of a model's sessions: a reflex.v1.ExportSessionsResponse.
struct SessionChunk {
  std::string model;
  std::string record;
};

// Names a record with some data, such as a dataset or a training job.
struct ObjectKey {
  absl::string_view kind;
  std::string id;
};

// What outlives the server. Thread-safe, and slow: keep it off the serving
// threads. A write that returns OK survives a crash; any other is whole or
// absent. A full disk is RESOURCE_EXHAUSTED.
class Store {
 public:
  virtual ~Store() = default;

  virtual absl::Status Apply(const StoreChange& change) = 0;

  virtual absl::StatusOr<std::map<std::string, StoredModel>> ReadModels() = 0;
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
                                 absl::Span<const absl::string_view> parts) = 0;
  virtual absl::Status RemoveObject(const ObjectKey& key) = 0;
  // The records, by id.
  virtual absl::StatusOr<std::map<std::string, std::string>> ReadObjects(
      absl::string_view kind) = 0;
  // Up to kChunkBytes of the data. NOT_FOUND after the last.
  virtual absl::StatusOr<std::string> ReadObjectChunk(const ObjectKey& key,
                                                      int64_t index) = 0;

  // Replaces all saved sessions with the chunks that `next` gives until it
  // gives none.
  virtual absl::Status SaveSessions(
      const std::function<absl::StatusOr<std::optional<SessionChunk>>()>&
          next) = 0;
  virtual absl::Status ReadSessions(
      const std::function<absl::Status(const SessionChunk&)>& visit) = 0;
};

// Keeps everything in `directory`, which it creates, and locks against other
// servers. With an empty one, everything is gone when the store is closed.
absl::StatusOr<std::unique_ptr<Store>> OpenSqliteStore(
    const std::string& directory);

}  // namespace reflexd
