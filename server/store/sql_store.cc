#include "server/store/sql_store.h"

#include <ctime>

#include "core/base/status.h"

namespace reflexd {
namespace {

absl::Status RemoveObjectData(Sql& database, const ObjectKey& key) {
  return database.Run("DELETE FROM object_chunks WHERE (kind, id) = ($1, $2)",
                      {key.kind, key.id});
}

absl::Status RemoveWhatGoes(Sql& database, const StoreChange& change) {
  for (const uint64_t version : change.removed_versions) {
    for (const char* sql :
         {"DELETE FROM versions WHERE model = $1 AND version = $2",
          "DELETE FROM chunks WHERE model = $1 AND version = $2",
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
  return database.Run("DELETE FROM receipts WHERE unix_time < $1",
                      {std::time(nullptr) - kReceiptSeconds});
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

absl::Status SqlStore::WriteChange(Sql& database, const StoreChange& change) {
  using Blob = Sql::Blob;
  RETURN_IF_ERROR(RemoveWhatGoes(database, change));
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
    for (int64_t i = 0; i * kChunkBytes < std::ssize(checkpoint->bytes); ++i) {
      RETURN_IF_ERROR(database.Run(
          "INSERT INTO chunks VALUES ($1, $2, $3, $4)",
          {model, checkpoint->version, i,
           Blob{checkpoint->bytes.substr(i * kChunkBytes, kChunkBytes)}}));
    }
  }
  if (const auto& revision = change.revision) {
    RETURN_IF_ERROR(database.Run(
        "INSERT INTO revisions VALUES ($1, $2, $3, $4)",
        {model, revision->version, revision->number, Blob{revision->record}}));
  }
  if (!change.receipt) return absl::OkStatus();
  return database.Run("INSERT INTO receipts VALUES ($1, $2, $3)",
                      {Blob{change.receipt->request_id}, std::time(nullptr),
                       Blob{change.receipt->record}});
}

absl::Status SqlStore::WriteObject(Sql& database, const ObjectKey& key,
                                   const std::string& record,
                                   absl::Span<const absl::string_view> parts) {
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
  return absl::OkStatus();
}

absl::Status SqlStore::EraseObject(Sql& database, const ObjectKey& key) {
  RETURN_IF_ERROR(database.Run(
      "DELETE FROM objects WHERE (kind, id) = ($1, $2)", {key.kind, key.id}));
  return RemoveObjectData(database, key);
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
