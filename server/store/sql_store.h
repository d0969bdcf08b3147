#pragma once

#include "server/store/sql.h"
#include "server/store/store.h"

namespace reflexd {

// The tables and statements that SQLite and PostgreSQL have in common.
class SqlStore : public Store {
 public:
  absl::StatusOr<std::map<std::string, StoredModel>> ReadModels(
      const std::string& only) final;
  absl::StatusOr<std::string> ReadChunk(const std::string& model,
                                        uint64_t version, int64_t index) final;
  absl::StatusOr<std::string> ReadRevision(const std::string& model,
                                           uint64_t version,
                                           uint64_t revision) final;
  absl::StatusOr<std::string> ReadReceipt(const std::string& request_id) final;
  absl::StatusOr<std::map<std::string, std::string>> ReadObjects(
      absl::string_view kind) final;
  absl::StatusOr<std::string> ReadObject(const ObjectKey& key) final;
  absl::StatusOr<std::string> ReadObjectChunk(const ObjectKey& key,
                                              int64_t index) final;

 protected:
  using Work = std::function<absl::Status(Sql&)>;

  // Lends `work` a connection.
  virtual absl::Status Use(const Work& work) = 0;

  // When the chunks and revisions of a removed version or object are deleted.
  enum class DataRemoval { kNow, kLeftToCaller };

  // These belong in a transaction.
  static absl::Status WriteChange(Sql& database, const StoreChange& change,
                                  DataRemoval removal = DataRemoval::kNow);
  // Writes part of a version's checkpoint, from a multiple of kChunkBytes.
  static absl::Status WriteChunks(Sql& database, const std::string& model,
                                  const StoreChange::Checkpoint& checkpoint,
                                  int64_t offset, int64_t size);
  static absl::Status WriteObject(Sql& database, const ObjectKey& key,
                                  const std::string& record,
                                  absl::Span<const absl::string_view> parts,
                                  const std::optional<Receipt>& receipt);
  static absl::Status EraseObject(Sql& database, const ObjectKey& key,
                                  const std::optional<Receipt>& receipt,
                                  DataRemoval removal = DataRemoval::kNow);

  static absl::Status CheckSchemaVersion(uint64_t found, size_t latest);

 private:
  absl::StatusOr<std::string> Value(const char* sql, Sql::Arguments arguments);
};

}  // namespace reflexd
