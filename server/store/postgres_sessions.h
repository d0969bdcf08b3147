#pragma once

// The statements on saved sessions and their holders.

#include <string>

#include "server/store/postgres.h"
#include "server/store/shared_store.h"

namespace reflexd {

// Held alone by a replica that saves its sessions.
inline constexpr char kSessionsLock[] = "/sessions";
// With a replica's name, the lease that it has while it drains.
inline constexpr char kDrainLease[] = "drain/";

inline int64_t InMilliseconds(Duration duration) {
  return std::chrono::ceil<std::chrono::milliseconds>(duration).count();
}

// Leaves out the sessions that another replica has taken over, unless they
// have marks.
absl::Status SaveSessionChunk(Sql& database, const std::string& replica,
                              SessionChunk& chunk);

absl::Status ForgetOldSessions(Sql& database, Duration session_ttl);

// One run of SharedStore::ClaimSessions.
class SessionClaim {
 public:
  SessionClaim(Postgres& database, const std::string& replica,
               const std::string& model, const SharedStore::SessionQuery& query,
               SharedStore::SessionNews& news)
      : database_(database),
        replica_(replica),
        model_(model),
        query_(query),
        news_(news) {}

  absl::Status Run(Duration ttl);

 private:
  absl::Status ReadHolders();
  absl::Status ClaimSaved(Duration ttl);
  absl::Status BecomeHolder();

  Postgres& database_;
  const std::string& replica_;
  const std::string& model_;
  const SharedStore::SessionQuery& query_;
  SharedStore::SessionNews& news_;

  std::set<std::string> renewed_;  // This replica holds them, as of lately.
  std::set<std::string> claimed_;
};

}  // namespace reflexd
