#include "server/store/postgres_segments.h"

#include <algorithm>
#include <thread>

#include "core/base/status.h"

namespace reflexd {
namespace {

// A killed replica's connection closes at once. One that is frozen or cut off
// counts for as long as a lease would.
#define REFLEXD_WRITER_IS_LIVE            \
  "renewed > now() - interval '6 s' AND " \
  "(backend IS NULL OR backend IN (SELECT pid FROM pg_stat_activity))"

#define REFLEXD_IN_STREAM "model = $1 AND generation = $2 AND stream = $3"

// What a row and its index entries take besides the block.
constexpr int64_t kRowOverheadBytes = 256;
constexpr int64_t kBytesFetchedAtOnce = 8 << 20;

std::string ArrayOfKeys(absl::Span<const uint32_t> keys) {
  return Postgres::ArrayOfIntegers(
      std::vector<int64_t>(keys.begin(), keys.end()));
}

// Blocks of one replica, to be fetched together.
struct BlockList {
  std::string replica;
  std::vector<int64_t> serials;
  int64_t bytes = 0;
};

}  // namespace

absl::Status PostgresSegments::Append(const StreamKey& key,
                                      const StreamBounds& /*bounds*/,
                                      absl::Span<const PackedBlock> blocks) {
  return link_.Use([&](Sql& database) {
    return database.Transaction([&]() -> absl::Status {
      for (const PackedBlock& block : blocks) {
        RETURN_IF_ERROR(database.Run(
            "INSERT INTO log_blocks (model, generation, stream, replica, "
            "serial, first_time, last_time, bytes, keys, data) "
            "VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9::bigint[], $10) "
            "ON CONFLICT DO NOTHING",
            {key.model, key.generation, key.stream, link_.replica(),
             block.serial, block.summary.first_time, block.summary.last_time,
             std::ssize(block.bytes) + kRowOverheadBytes,
             Sql::Blob{ArrayOfKeys(block.summary.keys)},
             Sql::Blob{block.bytes}}));
      }
      return absl::OkStatus();
    });
  });
}

absl::Status PostgresSegments::Read(const StreamKey& key,
                                    const BlockQuery& query,
                                    const Visitor& visit) {
  std::vector<BlockList> lists;
  const auto add = [&](const Sql::Row& row) {
    std::string replica = row.Bytes(0);
    if (lists.empty() || lists.back().replica != replica ||
        lists.back().bytes >= kBytesFetchedAtOnce)
      lists.push_back({std::move(replica)});
    lists.back().serials.push_back(row.Integer(1));
    lists.back().bytes += row.Integer(2);
    return absl::OkStatus();
  };
  std::vector<std::string> known_replicas;
  std::vector<int64_t> known_serials;
  if (query.cursor != nullptr) {
    for (const auto& [replica, serial] : *query.cursor) {
      known_replicas.push_back(replica);
      known_serials.push_back(serial);
    }
  }
  RETURN_IF_ERROR(link_.Use([&](Sql& database) {
    return database.Run(
        "SELECT replica, serial, bytes FROM log_blocks WHERE " REFLEXD_IN_STREAM
        " AND last_time >= $4 AND first_time < $5 "
        "AND (cardinality($6::bigint[]) = 0 OR keys && $6::bigint[]) "
        "AND serial > COALESCE("
        "($8::bigint[])[array_position($7::text[], replica)], -1) "
        "ORDER BY replica, serial",
        {key.model, key.generation, key.stream, query.since, query.until,
         Sql::Blob{ArrayOfKeys(query.keys)},
         Sql::Blob{Postgres::ArrayOfTexts(known_replicas)},
         Sql::Blob{Postgres::ArrayOfIntegers(known_serials)}},
        add);
  }));
  for (const BlockList& list : lists) {
    RETURN_IF_ERROR(link_.Use([&](Sql& database) {
      return database.Run(
          "SELECT data, serial FROM log_blocks WHERE replica = $1 "
          "AND serial = ANY($2::bigint[]) ORDER BY serial",
          {list.replica, Sql::Blob{Postgres::ArrayOfIntegers(list.serials)}},
          [&](const Sql::Row& row) {
            if (query.cursor != nullptr)
              (*query.cursor)[list.replica] = row.Integer(1);
            return visit(row.Bytes(0));
          });
    }));
  }
  return absl::OkStatus();
}

absl::Status PostgresSegments::Trim(const StreamKey& key,
                                    const StreamBounds& bounds) {
  // In pieces, so that no statement outlasts the connection's patience.
  constexpr int64_t kRowsDeletedAtOnce = 1000;
  return link_.Use([&](Sql& database) -> absl::Status {
    ASSIGN_OR_RETURN(
        const int64_t last_too_many,
        database.Integer(
            "SELECT last_time FROM (SELECT last_time, sum(bytes) OVER "
            "(ORDER BY last_time DESC) AS newer FROM log_blocks "
            "WHERE " REFLEXD_IN_STREAM ") AS sums WHERE newer > $4 "
            "ORDER BY last_time DESC LIMIT 1",
            {key.model, key.generation, key.stream, bounds.max_bytes}));
    const int64_t cutoff = std::max(bounds.Cutoff(), last_too_many + 1);
    for (int64_t deleted = kRowsDeletedAtOnce; deleted == kRowsDeletedAtOnce;) {
      ASSIGN_OR_RETURN(
          deleted,
          database.Integer(
              "WITH gone AS (DELETE FROM log_blocks WHERE (replica, "
              "serial) IN (SELECT replica, serial FROM log_blocks "
              "WHERE " REFLEXD_IN_STREAM " AND last_time < $4 LIMIT $5 "
              "FOR UPDATE SKIP LOCKED) RETURNING 1) "
              "SELECT count(*) FROM gone",
              {key.model, key.generation, key.stream, cutoff,
               kRowsDeletedAtOnce}));
    }
    return absl::OkStatus();
  });
}

absl::StatusOr<std::vector<StreamKey>> PostgresSegments::List() {
  std::vector<StreamKey> keys;
  RETURN_IF_ERROR(link_.Use([&](Sql& database) {
    return database.Run(
        "SELECT DISTINCT model, generation, stream FROM log_blocks", {},
        [&](const Sql::Row& row) {
          keys.push_back({row.Bytes(0), static_cast<uint64_t>(row.Integer(1)),
                          row.Bytes(2)});
          return absl::OkStatus();
        });
  }));
  return keys;
}

absl::Status PostgresSegments::AwaitReplicas(TimePoint deadline) {
  std::vector<std::string> replicas;
  std::vector<int64_t> numbers;
  return link_.Use([&](Sql& database) -> absl::Status {
    // Locking the rows in order keeps two replicas that ask from a deadlock.
    RETURN_IF_ERROR(database.Run(
        "UPDATE log_writers SET asked = asked + 1 WHERE replica IN "
        "(SELECT replica FROM log_writers WHERE replica <> $1 "
        "AND " REFLEXD_WRITER_IS_LIVE
        " ORDER BY replica FOR UPDATE) RETURNING replica, asked",
        {link_.replica()}, [&](const Sql::Row& row) {
          replicas.push_back(row.Bytes(0));
          numbers.push_back(row.Integer(1));
          return absl::OkStatus();
        }));
    if (replicas.empty()) return absl::OkStatus();
    RETURN_IF_ERROR(PostgresLink::Notify(database, PostgresLink::kFlushWanted));
    constexpr std::chrono::milliseconds kLongestPause(100);
    for (std::chrono::milliseconds pause(2); Clock().Now() < deadline;
         pause = std::min(pause * 3 / 2, kLongestPause)) {
      std::this_thread::sleep_for(pause);
      ASSIGN_OR_RETURN(
          const int64_t silent,
          database.Integer(
              "SELECT count(*) FROM log_writers JOIN unnest($1::text[], "
              "$2::bigint[]) AS a (replica, number) USING (replica) "
              "WHERE flushed < number AND " REFLEXD_WRITER_IS_LIVE,
              {Sql::Blob{Postgres::ArrayOfTexts(replicas)},
               Sql::Blob{Postgres::ArrayOfIntegers(numbers)}}));
      if (silent == 0) return absl::OkStatus();
    }
    return absl::UnavailableError(
        "another replica has not written its experience log in time; try "
        "again");
  });
}

void PostgresSegments::WhenAskedToFlush(const std::function<void()>& wake) {
  {
    const MutexLock lock(mutex_);
    wake_ = wake;
  }
  // If this fails, the next renewal adds the row, or the row runs out.
  link_
      .Use([&](Sql& database) {
        return database.Run(
            wake ? "INSERT INTO log_writers (replica, renewed) VALUES ($1, "
                   "now()) ON CONFLICT DO NOTHING"
                 : "DELETE FROM log_writers WHERE replica = $1 "
                   "OR renewed < now() - interval '1 h'",
            {link_.replica()});
      })
      .IgnoreError();
}

absl::Status PostgresSegments::AnswerWith(
    const std::function<absl::Status()>& flush) {
  // After a failure here, the next renewal finds the request again.
  int64_t asked = 0;
  if (may_be_asked_.exchange(false)) {
    link_
        .Use([&](Sql& database) -> absl::Status {
          ASSIGN_OR_RETURN(
              asked,
              database.Integer("SELECT asked FROM log_writers WHERE replica "
                               "= $1 AND asked > flushed",
                               {link_.replica()}));
          return absl::OkStatus();
        })
        .IgnoreError();
  }
  RETURN_IF_ERROR(flush());
  if (asked == 0) return absl::OkStatus();
  link_
      .Use([&](Sql& database) {
        return database.Run(
            "UPDATE log_writers SET flushed = $2 WHERE replica = $1",
            {link_.replica(), asked});
      })
      .IgnoreError();
  return absl::OkStatus();
}

void PostgresSegments::OnFlushWanted() {
  may_be_asked_ = true;
  const MutexLock lock(mutex_);
  if (wake_) wake_();
}

absl::Status PostgresSegments::OnRenewal(Sql& database) {
  if (const MutexLock lock(mutex_); !wake_) return absl::OkStatus();
  ASSIGN_OR_RETURN(
      const int64_t unanswered,
      database.Integer(
          "INSERT INTO log_writers (replica, backend, renewed) "
          "VALUES ($1, pg_backend_pid(), now()) ON CONFLICT (replica) "
          "DO UPDATE SET backend = excluded.backend, renewed = now() "
          "RETURNING asked - flushed",
          {link_.replica()}));
  if (unanswered > 0) OnFlushWanted();
  return absl::OkStatus();
}

#undef REFLEXD_IN_STREAM
#undef REFLEXD_WRITER_IS_LIVE

}  // namespace reflexd
