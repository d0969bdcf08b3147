#include "server/transport/connection_table.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "absl/strings/str_format.h"

namespace reflexd {
namespace {

constexpr int64_t kMostClosing = 16;
// Of all unidentified connections, which have no reason to send much.
constexpr int64_t kMostStrangersBytes = 64 << 20;
constexpr std::chrono::seconds kLongestSilence(120);
// A connection that has had no call for this long may give way at the limit.
constexpr std::chrono::seconds kIdleTime(2);
// gRPC may leak a descriptor, which must not hold up accepting for ever.
constexpr std::chrono::seconds kLongestClosing(1);

// Another thread may be closing the descriptor. ThreadSanitizer would take that
// for a mistake if this used fstat.
std::pair<dev_t, ino_t> FileOf(int descriptor) {
  struct stat file {};
  fstatat(descriptor, "", &file, AT_EMPTY_PATH);
  return {file.st_dev, file.st_ino};
}

int64_t HeadroomAbove(int64_t limit) {
  return std::max<int64_t>(limit / 16, 8);
}

// Checking a connection takes about a microsecond. At the limit, a closed one
// must not keep its place for long.
Duration SweepPeriod(int64_t count, int64_t limit) {
  if (count >= limit) return count * std::chrono::microseconds(10);
  return std::max<Duration>(count * std::chrono::microseconds(100),
                            std::chrono::milliseconds(50));
}

// Leaves descriptors for the headroom, the store, imports and devices.
int64_t LimitWithinFiles(int64_t wanted) {
  rlimit files{};
  if (getrlimit(RLIMIT_NOFILE, &files) != 0) return wanted;
  const auto all =
      static_cast<int64_t>(std::min<rlim_t>(files.rlim_cur, 1 << 30));
  const int64_t sockets =
      all - std::clamp<int64_t>(all / 4, 32, 256) - kMostClosing;
  return std::clamp<int64_t>(sockets - HeadroomAbove(sockets), 1, wanted);
}

}  // namespace

Connection::Connection(int descriptor, Origin origin)
    : descriptor_(descriptor),
      file_(FileOf(descriptor)),
      origin_(std::move(origin)),
      used_(Clock().Now()),
      since_(used_),
      client_(origin_.source) {}

void Connection::EndCall() {
  used_ = Clock().Now();
  --calls_;
}

bool Connection::IsOpen() const { return FileOf(descriptor_) == file_; }

void Connection::ShutDown() const {
  if (!IsOpen()) return;
  // The owner may close the descriptor at any moment, and another file take its
  // number. A copy stays the same file from the check to the shutdown.
  const int copy = fcntl(descriptor_, F_DUPFD_CLOEXEC, 0);
  if (copy < 0) {
    // With no descriptor to spare, freeing one matters more.
    if (IsOpen()) shutdown(descriptor_, SHUT_RDWR);
    return;
  }
  if (FileOf(copy) == file_) shutdown(copy, SHUT_RDWR);
  close(copy);
}

void ConnectionTable::Group::Add(Connection& connection) {
  Members& members = members_[connection.client_];
  sizes_.erase({members.size(), connection.client_});
  connection.position_ = members.insert(members.end(), &connection);
  sizes_.emplace(members.size(), connection.client_);
  ++size_;
}

void ConnectionTable::Group::Remove(Connection& connection) {
  Members& members = members_[connection.client_];
  sizes_.erase({members.size(), connection.client_});
  members.erase(connection.position_);
  if (members.empty()) {
    members_.erase(connection.client_);
  } else {
    sizes_.emplace(members.size(), connection.client_);
  }
  --size_;
}

const ConnectionTable::Group::Members& ConnectionTable::Group::Of(
    const std::string& client) const {
  static const Members kNone;
  const auto found = members_.find(client);
  return found == members_.end() ? kNone : found->second;
}

ConnectionTable::ConnectionTable(ConnectionLimits limits)
    : wanted_(limits),
      limit_(LimitWithinFiles(limits.admitted)),
      swept_(Clock().Now()) {}

ConnectionPtr ConnectionTable::Add(int descriptor, Connection::Origin origin) {
  auto connection = std::make_shared<Connection>(descriptor, std::move(origin));
  const MutexLock lock(mutex_);
  Forget(descriptor);  // Whatever had this number has been closed.
  if (FreePlaces() <= 0) DisplaceStranger();
  by_descriptor_[descriptor] = connection;
  by_peer_[{connection->origin_.server, connection->origin_.peer}] = connection;
  stages_[Connection::kSilent].Add(*connection);
  return connection;
}

bool ConnectionTable::NoteFirstByte(Connection& connection) {
  const MutexLock lock(mutex_);
  if (connection.stage_ != Connection::kSilent) return false;
  Move(connection, Connection::kUnidentified, connection.client_);
  return true;
}

absl::StatusOr<ConnectionPtr> ConnectionTable::Admit(const void* server,
                                                     std::string peer,
                                                     const std::string& name) {
  const MutexLock lock(mutex_);
  const auto found = by_peer_.find(std::pair(server, std::move(peer)));
  if (found == by_peer_.end()) return ConnectionPtr();
  Connection& connection = *found->second;
  if (connection.stage_ == Connection::kUnidentified) {
    const std::string& client = name.empty() ? connection.origin_.source : name;
    if (stages_[Connection::kAdmitted].size() >= limit_) {
      Connection* const surplus = FindSurplus(client);
      if (surplus == nullptr) {
        return absl::ResourceExhaustedError(absl::StrFormat(
            "the server has its limit of %d connections; share one among "
            "several sessions, or raise %s",
            limit_,
            limit_ < wanted_.admitted ? "its file limit (ulimit -Hn)"
                                      : "--max-connections"));
      }
      Displace(*surplus);
    }
    Move(connection, Connection::kAdmitted, client);
  }
  ++connection.calls_;
  connection.arrivals_.NoteCall();
  return found->second;
}

Connection* ConnectionTable::FindSurplus(const std::string& client) const {
  const Group& admitted = stages_[Connection::kAdmitted];
  const Group::Members& own = admitted.Of(client);
  const Group::Members& largest = admitted.OfLargest();
  const bool has_fewer = own.size() + 1 < largest.size();
  const Group::Members& members = has_fewer || own.empty() ? largest : own;
  // Of those that are all busy, this is the newest.
  Connection* const idlest = *std::min_element(
      members.rbegin(), members.rend(), [](const auto* a, const auto* b) {
        return a->idle_since() < b->idle_since();
      });
  return has_fewer || idlest->idle_since() < Clock().Now() - kIdleTime
             ? idlest
             : nullptr;
}

void ConnectionTable::MakeRoom() {
  const MutexLock lock(mutex_);
  DisplaceStranger();
}

void ConnectionTable::DisplaceStranger() {
  const Group& silent = stages_[Connection::kSilent];
  const Group& unidentified = stages_[Connection::kUnidentified];
  // A robot too is silent for a moment, so the newest few are spared.
  const Group& group =
      silent.size() > HeadroomAbove(limit_) / 2 || unidentified.size() == 0
          ? silent
          : unidentified;
  if (group.size() > 0) Displace(*group.OfLargest().front());
}

void ConnectionTable::Displace(Connection& connection) {
  if (connection.IsOpen()) ++displaced_;
  connection.ShutDown();
  Move(connection, Connection::kClosing, "");
}

void ConnectionTable::Move(Connection& connection, Connection::Stage stage,
                           std::string client) {
  stages_[connection.stage_].Remove(connection);
  connection.stage_ = stage;
  connection.since_ = Clock().Now();
  connection.client_ = std::move(client);
  stages_[stage].Add(connection);
}

void ConnectionTable::Forget(int descriptor) {
  const auto entry = by_descriptor_.extract(descriptor);
  if (entry.empty()) return;
  Connection& connection = *entry.mapped();
  stages_[connection.stage_].Remove(connection);
  const auto named = by_peer_.find(
      std::pair(connection.origin_.server, connection.origin_.peer));
  if (named != by_peer_.end() && named->second == entry.mapped())
    by_peer_.erase(named);
}

bool ConnectionTable::IsBackedUp() {
  const MutexLock lock(mutex_);
  const Group& closing = stages_[Connection::kClosing];
  if (closing.size() < kMostClosing) return false;
  const TimePoint overdue = Clock().Now() - kLongestClosing;
  for (const Connection* connection : Group::Members(closing.Of(""))) {
    if (connection->since_ < overdue || !connection->IsOpen())
      Forget(connection->descriptor_);
  }
  return closing.size() >= kMostClosing;
}

void ConnectionTable::Sweep() {
  const TimePoint now = Clock().Now();
  const int64_t limit = LimitWithinFiles(wanted_.admitted);
  std::vector<ConnectionPtr> connections;
  Duration since_last;
  {
    const MutexLock lock(mutex_);
    limit_ = limit;  // prlimit may have changed it.
    since_last = now - swept_;
    if (since_last < SweepPeriod(OpenCount(), limit_)) return;
    swept_ = now;
    connections.reserve(by_descriptor_.size());
    for (const auto& [descriptor, connection] : by_descriptor_) {
      if (connection->stage_ == Connection::kSilent &&
          connection->since_ < now - kLongestSilence) {
        Displace(*connection);
      }
      connections.push_back(connection);
    }
  }
  // The system calls are made without the lock, which new calls need. Only the
  // open connections with unfinished requests are left.
  std::erase_if(connections, [&](const ConnectionPtr& connection) {
    connection->arrivals_.Measure(connection->descriptor_, since_last);
    if (connection->IsOpen()) return connection->arrivals_.bytes() == 0;
    const MutexLock lock(mutex_);
    const auto found = by_descriptor_.find(connection->descriptor_);
    if (found != by_descriptor_.end() && found->second == connection)
      Forget(connection->descriptor_);
    return true;
  });
  const MutexLock lock(mutex_);
  LimitArrivals(connections, Connection::kUnidentified, kMostStrangersBytes);
  LimitArrivals(connections, Connection::kAdmitted, wanted_.arriving_bytes);
  while (FreePlaces() < 0) DisplaceStranger();  // The limit has fallen.
}

void ConnectionTable::LimitArrivals(
    const std::vector<ConnectionPtr>& connections, Connection::Stage stage,
    int64_t limit) {
  int64_t total = 0;
  for (const ConnectionPtr& connection : connections) {
    if (connection->stage_ == stage) total += connection->arrivals_.bytes();
  }
  if (total <= limit) return;
  // A connection ranks by its bytes plus those of its client's smaller ones. So
  // the highest is always the largest of the client that has the most left.
  std::vector<std::pair<int64_t, Connection*>> ranked;
  for (const ConnectionPtr& connection : connections) {
    if (connection->stage_ == stage)
      ranked.emplace_back(connection->arrivals_.bytes(), connection.get());
  }
  std::ranges::sort(ranked);
  absl::flat_hash_map<std::string, int64_t> sums;
  for (auto& [rank, connection] : ranked)
    rank = sums[connection->client_] += rank;
  std::ranges::sort(ranked);
  for (; total > limit; ranked.pop_back()) {
    total -= ranked.back().second->arrivals_.bytes();
    Displace(*ranked.back().second);
  }
}

void ConnectionTable::ShutDownAll(const void* server) {
  const MutexLock lock(mutex_);
  for (const auto& [descriptor, connection] : by_descriptor_) {
    if (connection->origin_.server != server) continue;
    connection->ShutDown();
    Move(*connection, Connection::kClosing, "");
  }
}

int64_t ConnectionTable::OpenCount() const {
  return std::ssize(by_descriptor_) - stages_[Connection::kClosing].size();
}

int64_t ConnectionTable::FreePlaces() const {
  const int64_t unused = limit_ - stages_[Connection::kAdmitted].size();
  return std::max<int64_t>(unused, 0) + HeadroomAbove(limit_) -
         stages_[Connection::kSilent].size() -
         stages_[Connection::kUnidentified].size();
}

int64_t ConnectionTable::limit() const {
  const MutexLock lock(mutex_);
  return limit_;
}

bool ConnectionTable::is_half_full() const {
  const MutexLock lock(mutex_);
  return 2 * stages_[Connection::kAdmitted].size() >= limit_;
}

void ConnectionTable::Collect(MetricSink& sink) const {
  const MutexLock lock(mutex_);
  for (const auto& [stage, name] : {std::pair{Connection::kSilent, "silent"},
                                    {Connection::kUnidentified, "unidentified"},
                                    {Connection::kAdmitted, "admitted"}}) {
    sink.AddGauge("reflexd_connections_open", "Connections of all listeners.",
                  {{"stage", name}},
                  static_cast<double>(stages_[stage].size()));
  }
  sink.AddGauge("reflexd_connections_limit", "The most admitted connections.",
                {}, static_cast<double>(limit_));
  sink.AddCounter("reflexd_connections_displaced_total",
                  "Connections that were closed to make room.", {}, displaced_);
}

}  // namespace reflexd
