#include "server/store/postgres_sessions.h"

#include <algorithm>
#include <iterator>
#include <utility>
#include <vector>

#include "core/base/status.h"

namespace reflexd {

absl::Status SaveSessionChunk(Sql& database, const std::string& replica,
                              SessionChunk& chunk) {
  std::vector<std::string> keys;
  std::vector<int64_t> idle;
  std::vector<std::string> records;
  std::vector<int64_t> sends_marks;
  for (StoredSession& session : chunk.sessions) {
    keys.push_back(std::move(session.key));
    idle.push_back(InMilliseconds(session.idle));
    records.push_back(std::move(session.record));
    sends_marks.push_back(session.sends_marks ? 1 : 0);
  }
  // A replica that a robot has left still has a copy, so the latest one wins.
  // One that another replica holds is written as if from a backup, so that only
  // a mark can go on from it.
  return database.Run(
      "INSERT INTO sessions SELECT $1, k, "
      "clock_timestamp() - i * interval '1 ms', r, "
      "CASE WHEN ours THEN txid_current() ELSE -1 END "
      "FROM unnest($2::bytea[], $3::bigint[], $4::bytea[], $6::bigint[]) "
      "AS s (k, i, r, marks), LATERAL (SELECT coalesce((SELECT replica FROM "
      "session_holders WHERE model = $1 AND key = k), $5) = $5) AS h (ours) "
      "WHERE ours OR marks = 1 "
      "ON CONFLICT (model, key) DO UPDATE SET used = excluded.used, "
      "record = excluded.record, written = excluded.written "
      "WHERE excluded.used > sessions.used",
      {chunk.model, Sql::Blob{Postgres::ArrayOfBlobs(keys)},
       Sql::Blob{Postgres::ArrayOfIntegers(idle)},
       Sql::Blob{Postgres::ArrayOfBlobs(records)}, replica,
       Sql::Blob{Postgres::ArrayOfIntegers(sends_marks)}});
}

absl::Status ForgetOldSessions(Sql& database, Duration session_ttl) {
  if (session_ttl == Duration::zero()) return absl::OkStatus();
  RETURN_IF_ERROR(database.Run(
      "DELETE FROM sessions WHERE used < now() - $1 * interval '1 ms'",
      {InMilliseconds(session_ttl)}));
  // By then, any copy that is older than the holder's has expired.
  return database.Run(
      "DELETE FROM session_holders "
      "WHERE renewed < now() - interval '15 min' - $1 * interval '1 ms'",
      {InMilliseconds(session_ttl)});
}

absl::Status SessionClaim::Run(Duration ttl) {
  constexpr std::chrono::seconds kPatience(1);
  constexpr std::chrono::microseconds kPatiencePerKey(200);
  const Duration patience = kPatience + kPatiencePerKey * query_.keys.size();
  database_.set_patience(patience);
  // First, since a draining replica gives its lease back once it has saved.
  RETURN_IF_ERROR(ReadHolders());
  // A statement of its own, or the next would not see what it waited for.
  database_.set_patience(kPatience);
  RETURN_IF_ERROR(
      database_.Run("SELECT pg_advisory_xact_lock_shared("
                    "hashtextextended('reflexd:' || $1, 0))",
                    {kSessionsLock}));
  database_.set_patience(patience);
  RETURN_IF_ERROR(ClaimSaved(ttl));
  return BecomeHolder();
}

absl::Status SessionClaim::ReadHolders() {
  if (query_.watched.empty()) return absl::OkStatus();
  return database_.Run(
      "SELECT key, (replica = $3)::integer, (holder IS NOT NULL)::integer, "
      "(renewed > now() - interval '1 min' AND NOT "
      "coalesce(changed_hands > now() - interval '1 s', false))::integer "
      "FROM session_holders LEFT JOIN leases "
      "ON name = $4 || replica AND expires > now() "
      "WHERE model = $1 AND key = ANY($2::bytea[])",
      {model_, Sql::Blob{Postgres::ArrayOfBlobs(query_.watched)}, replica_,
       kDrainLease},
      [&](const Sql::Row& row) {
        if (row.Integer(1) == 0) {
          news_.foreign.insert(row.Bytes(0));
          if (row.Integer(2) != 0) news_.leaving.insert(row.Bytes(0));
        } else if (row.Integer(3) != 0) {
          renewed_.insert(row.Bytes(0));
        }
        return absl::OkStatus();
      });
}

absl::Status SessionClaim::ClaimSaved(Duration ttl) {
  // xmin is the transaction that wrote a row. If `written` names another, the
  // row comes from a backup, and its robot may have run on since.
  return database_.Run(
      "WITH claimed AS (DELETE FROM sessions WHERE model = $1 AND "
      "key = ANY($2::bytea[]) RETURNING key, used, record, "
      "written % 4294967296 = xmin::text::bigint AS original) "
      "SELECT key, record, coalesce(original, true)::integer FROM claimed "
      "WHERE $3 = 0 OR used > now() - $3 * interval '1 ms'",
      {model_, Sql::Blob{Postgres::ArrayOfBlobs(query_.keys)},
       InMilliseconds(ttl)},
      [&](const Sql::Row& row) {
        if (row.Integer(2) != 0) claimed_.insert(row.Bytes(0));
        news_.leaving.erase(row.Bytes(0));
        (row.Integer(2) != 0 ? news_.records : news_.copied_records) +=
            row.Bytes(1);
        return absl::OkStatus();
      });
}

absl::Status SessionClaim::BecomeHolder() {
  std::set<std::string> wanted;  // Sorted, so that no two replicas deadlock.
  for (const std::string& key : query_.watched) {
    if (renewed_.contains(key)) continue;
    if (query_.taken.contains(key) || claimed_.contains(key) ||
        (query_.kept.contains(key) && !news_.foreign.contains(key)))
      wanted.insert(key);
  }
  if (wanted.empty()) return absl::OkStatus();
  const std::vector<std::string> keys(wanted.begin(), wanted.end());
  const std::vector<std::string> claimed(claimed_.begin(), claimed_.end());
  std::vector<std::string> under_way;
  std::ranges::set_difference(query_.under_way, claimed_,
                              std::back_inserter(under_way));
  // A holder that has saved the session has stopped, so none need wait for it.
  return database_.Run(
      "WITH held AS (INSERT INTO session_holders AS old "
      "SELECT $1, k, $3, CASE WHEN k IN (SELECT unnest($5::bytea[])) "
      "THEN now() END, now() FROM unnest($2::bytea[]) AS k "
      "ON CONFLICT (model, key) DO UPDATE SET replica = $3, renewed = now(), "
      "changed_hands = CASE WHEN old.replica = $3 OR "
      "old.key IN (SELECT unnest($4::bytea[])) "
      "THEN old.changed_hands ELSE now() END RETURNING key, changed_hands) "
      "SELECT key, (1e6 * extract(epoch FROM now() - changed_hands))::bigint "
      "FROM held WHERE changed_hands > now() - interval '1 s'",
      {model_, Sql::Blob{Postgres::ArrayOfBlobs(keys)}, replica_,
       Sql::Blob{Postgres::ArrayOfBlobs(claimed)},
       Sql::Blob{Postgres::ArrayOfBlobs(under_way)}},
      [&](const Sql::Row& row) {
        const std::chrono::microseconds ago(row.Integer(1));
        if (ago.count() == 0) news_.foreign.insert(row.Bytes(0));
        news_.changed_hands[row.Bytes(0)] = ago;
        return absl::OkStatus();
      });
}

}  // namespace reflexd
