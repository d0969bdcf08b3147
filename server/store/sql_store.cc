#include "server/store/sql_store.h"

#include <algorithm>
#include <ctime>

#include "core/base/status.h"

namespace reflexd {
namespace {

absl::Status RemoveObjectData(Sql& database, const ObjectKey& key) {
  return database.Run("DELETE FROM object_chunks WHERE (kind, id) = ($1, $2)",
                      {key.kind, key.id});
}

absl::Status RemoveWhatGoes(Sql& database, const StoreChange& change,
                            bool with_data) {
  for (const uint64_t version : change.removed_versions) {
    RETURN_IF_ERROR(
        database.Run("DELETE FROM versions WHERE model = $1 AND version = $2",
                     {change.model, version}));
    if (!with_data) continue;
    for (const char* sql :
         {"DELETE FROM chunks WHERE model = $1 AND version = $2",
          "DELETE FROM revisions WHERE model = $1 AND version = $2"}) {
      RETURN_IF_ERROR(database.Run(sql, {change.model, version}));
    }
  }
  if (change.remove_sessions) {
    RETURN_IF_ERROR(
        database.Run("DELETE FROM sessions WHERE model = $1", {change.model}));
  }
  if (change.revision && change.revision->number > kRevisionsKept) {
    RETURN_IF_ERROR(
        database.Run("DELETE FROM revisions WHERE model = $1 AND version = $2 "
                     "AND revision <= $3",
                     {change.model, change.revision->version,
                      change.revision->number - kRevisionsKept}));
  }
  return absl::OkStatus();
}

absl::Status WriteReceipt(Sql& database,
                          const std::optional<Receipt>& receipt) {
  if (!receipt) return absl::OkStatus();
  const Sql::Blob id{receipt->request_id};
  // Only a few at a time, so that the transaction fits on a nearly full disk.
  RETURN_IF_ERROR(database.Run(
      "DELETE FROM receipts WHERE request_id IN "
      "(SELECT request_id FROM receipts WHERE unix_time < $1 LIMIT 8)",
      {std::time(nullptr) - kReceiptSeconds}));
  const absl::Status taken =
      database.Value("SELECT 1 FROM receipts WHERE request_id = $1", {id})
          .status();
  if (taken.ok()) {
    return absl::AlreadyExistsError(
        "another request has just used this request id; give each its own");
  }
  if (!absl::IsNotFound(taken)) return taken;
  return database.Run("INSERT INTO receipts VALUES ($1, $2, $3)",
                      {id, std::time(nullptr), Sql::Blob{receipt->record}});
}

}  // namespace

absl::StatusOr<std::map<std::string, StoredModel>> SqlStore::ReadModels(
    const std::string& only) {
  std::map<std::string, StoredModel> models;
  const auto add = [&](const Sql::Row& row) {
    StoredModel& model = models[row.Bytes(0)];
    const int64_t version = row.Integer(1);
    (version == 0 ? model.record : model.versions[version]) = row.Bytes(2);
    return absl::OkStatus();
  };
  // One statement, so that it sees no change half way.
  RETURN_IF_ERROR(Use([&](Sql& database) {
    return database.Run(
        "SELECT name, 0, record FROM models WHERE $1 IN ('', name) UNION ALL "
        "SELECT model, version, record FROM versions WHERE $1 IN ('', model)",
        {only}, add);
  }));
  return models;
}

absl::StatusOr<std::string> SqlStore::ReadChunk(const std::string& model,
                                                uint64_t version,
                                                int64_t index) {
  return Value(
      "SELECT data FROM chunks WHERE (model, version, position) = ($1, $2, $3)",
      {model, version, index});
}

absl::StatusOr<std::string> SqlStore::ReadRevision(const std::string& model,
                                                   uint64_t version,
                                                   uint64_t revision) {
  return Value(
      "SELECT record FROM revisions "
      "WHERE (model, version, revision) = ($1, $2, $3)",
      {model, version, revision});
}

absl::StatusOr<std::string> SqlStore::ReadReceipt(
    const std::string& request_id) {
  return Value("SELECT record FROM receipts WHERE request_id = $1",
               {Sql::Blob{request_id}});
}

absl::StatusOr<std::map<std::string, std::string>> SqlStore::ReadObjects(
    absl::string_view kind) {
  std::map<std::string, std::string> records;
  RETURN_IF_ERROR(Use([&](Sql& database) {
    return database.Run("SELECT id, record FROM objects WHERE kind = $1",
                        {kind}, [&](const Sql::Row& row) {
                          records[row.Bytes(0)] = row.Bytes(1);
                          return absl::OkStatus();
                        });
  }));
  return records;
}

absl::StatusOr<std::string> SqlStore::ReadObject(const ObjectKey& key) {
  return Value("SELECT record FROM objects WHERE (kind, id) = ($1, $2)",
               {key.kind, key.id});
}

absl::StatusOr<std::string> SqlStore::ReadObjectChunk(const ObjectKey& key,
                                                      int64_t index) {
  return Value(
      "SELECT data FROM object_chunks "
      "WHERE (kind, id, position) = ($1, $2, $3)",
      {key.kind, key.id, index});
}

absl::Status SqlStore::WriteChange(Sql& database, const StoreChange& change,
                                   DataRemoval removal) {
  using Blob = Sql::Blob;
  RETURN_IF_ERROR(
      RemoveWhatGoes(database, change, removal == DataRemoval::kNow));
  const std::string& model = change.model;
  RETURN_IF_ERROR(
      database.Run("INSERT INTO models VALUES ($1, $2) "
                   "ON CONFLICT (name) DO UPDATE SET record = excluded.record",
                   {model, Blob{change.written.record}}));
  for (const auto& [version, record] : change.written.versions) {
    RETURN_IF_ERROR(database.Run(
        "INSERT INTO versions VALUES ($1, $2, $3) "
        "ON CONFLICT (model, version) DO UPDATE SET record = excluded.record",
        {model, version, Blob{record}}));
  }
  if (const auto& checkpoint = change.checkpoint) {
    RETURN_IF_ERROR(WriteChunks(database, model, *checkpoint, 0,
                                std::ssize(checkpoint->bytes)));
  }
  if (const auto& revision = change.revision) {
    RETURN_IF_ERROR(database.Run(
        "INSERT INTO revisions VALUES ($1, $2, $3, $4)",
        {model, revision->version, revision->number, Blob{revision->record}}));
  }
  if (const auto& object = change.object)
    RETURN_IF_ERROR(WriteObject(database, object->key, object->record, {}, {}));
  return WriteReceipt(database, change.receipt);
}

absl::Status SqlStore::WriteChunks(Sql& database, const std::string& model,
                                   const StoreChange::Checkpoint& checkpoint,
                                   int64_t offset, int64_t size) {
  // An upload that failed half way may have left some under this number.
  if (offset == 0) {
    RETURN_IF_ERROR(
        database.Run("DELETE FROM chunks WHERE model = $1 AND version = $2",
                     {model, checkpoint.version}));
  }
  const int64_t end =
      std::min<int64_t>(offset + size, std::ssize(checkpoint.bytes));
  for (; offset < end; offset += kChunkBytes) {
    RETURN_IF_ERROR(database.Run(
        "INSERT INTO chunks VALUES ($1, $2, $3, $4)",
        {model, checkpoint.version, offset / kChunkBytes,
         Sql::Blob{checkpoint.bytes.substr(offset, kChunkBytes)}}));
  }
  return absl::OkStatus();
}

absl::Status SqlStore::WriteObject(Sql& database, const ObjectKey& key,
                                   const std::string& record,
                                   absl::Span<const absl::string_view> parts,
                                   const std::optional<Receipt>& receipt) {
  // First, so that two writers of one object take turns.
  RETURN_IF_ERROR(database.Run(
      "INSERT INTO objects VALUES ($1, $2, $3) "
      "ON CONFLICT (kind, id) DO UPDATE SET record = excluded.record",
      {key.kind, key.id, Sql::Blob{record}}));
  if (!parts.empty()) RETURN_IF_ERROR(RemoveObjectData(database, key));
  int64_t position = 0;
  for (absl::string_view part : parts) {
    for (; !part.empty(); part = absl::ClippedSubstr(part, kChunkBytes)) {
      RETURN_IF_ERROR(
          database.Run("INSERT INTO object_chunks VALUES ($1, $2, $3, $4)",
                       {key.kind, key.id, position++,
                        Sql::Blob{part.substr(0, kChunkBytes)}}));
    }
  }
  return WriteReceipt(database, receipt);
}

absl::Status SqlStore::EraseObject(Sql& database, const ObjectKey& key,
                                   const std::optional<Receipt>& receipt,
                                   DataRemoval removal) {
  RETURN_IF_ERROR(database.Run(
      "DELETE FROM objects WHERE (kind, id) = ($1, $2)", {key.kind, key.id}));
  if (removal == DataRemoval::kNow)
    RETURN_IF_ERROR(RemoveObjectData(database, key));
  return WriteReceipt(database, receipt);
}

absl::Status SqlStore::CheckSchemaVersion(uint64_t found, size_t latest) {
  if (found <= latest) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrFormat("a newer reflexd wrote it: its schema is version %d, and "
                      "this one reads up to %d; upgrade the server",
                      found, latest));
}

absl::StatusOr<std::string> SqlStore::Value(const char* sql,
                                            Sql::Arguments arguments) {
  std::string value;
  RETURN_IF_ERROR(Use([&](Sql& database) -> absl::Status {
    ASSIGN_OR_RETURN(value, database.Value(sql, arguments));
    return absl::OkStatus();
  }));
  return value;
}

}  // namespace reflexd
