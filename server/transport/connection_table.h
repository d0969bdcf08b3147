#pragma once

// Decides which connections stay when there are too many.
//
// A connection starts out silent, is unidentified once it has sent a byte, and
// is admitted with its first authorized call. The limit is on admitted ones.
// The others use what those leave, and a small headroom beyond the limit. When
// that is full, each new connection displaces one that is not admitted. So a
// robot or a probe can always connect, and no stranger displaces a robot.

#include <sys/types.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "core/base/mutex.h"
#include "server/observe/clock.h"
#include "server/observe/metrics.h"
#include "server/transport/arrival_meter.h"

namespace reflexd {

// For a connection or a stream.
inline uint64_t NewChannelId() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

// An accepted socket. Whatever serves it owns the descriptor, and may close it
// without notice.
class Connection {
 public:
  struct Origin {
    const void* server = nullptr;  // What serves it.
    std::string source;            // The client's IP address, or its process.
    std::string peer;  // Tells it from that server's other connections.
  };

  Connection(int descriptor, Origin origin);

  // No two connections of a process have the same.
  uint64_t id() const { return id_; }
  const std::string& source() const { return origin_.source; }
  ArrivalMeter& arrivals() { return arrivals_; }
  // Ends a call that ConnectionTable::Admit began. Thread-safe.
  void EndCall();

 private:
  friend class ConnectionTable;
  enum Stage { kSilent, kUnidentified, kAdmitted, kClosing, kStages };

  bool IsOpen() const;
  // Makes both the client and the descriptor's owner see the end.
  void ShutDown() const;
  TimePoint idle_since() const { return calls_ > 0 ? kNever : used_.load(); }

  const uint64_t id_ = NewChannelId();
  const int descriptor_;
  const std::pair<dev_t, ino_t> file_;
  const Origin origin_;
  ArrivalMeter arrivals_;
  std::atomic<int> calls_ = 0;
  std::atomic<TimePoint> used_;

  // The table's mutex guards these.
  Stage stage_ = kSilent;
  TimePoint since_;     // When it reached that stage.
  std::string client_;  // Its token's name, or else its source.
  std::list<Connection*>::iterator position_;
};

using ConnectionPtr = std::shared_ptr<Connection>;

struct ConnectionLimits {
  int64_t admitted = 0;  // The process's file limit lowers it where it must.
  int64_t arriving_bytes = 0;  // Of their requests that are not yet complete.
};

// The connections of all the process's listeners. Thread-safe.
class ConnectionTable {
 public:
  explicit ConnectionTable(ConnectionLimits limits);

  // Enters a silent connection, and displaces another if there is no room.
  ConnectionPtr Add(int descriptor, Connection::Origin origin);
  // Notes its first byte. Returns false if it has been displaced meanwhile.
  bool NoteFirstByte(Connection& connection);
  // Counts an authorized call, which the caller ends with Connection::EndCall.
  // At the limit, the first one displaces an idle connection or one of a client
  // that has more, or else is refused. The result is null for an unknown peer.
  absl::StatusOr<ConnectionPtr> Admit(const void* server, std::string peer,
                                      const std::string& name);

  // Displaces a connection that is not admitted, if there is one.
  void MakeRoom();
  // Whether so many displaced connections are still open that a new one must
  // wait for their descriptors.
  bool IsBackedUp();
  // Forgets closed connections, and ends those that have long been silent or
  // hold too many bytes of unfinished requests. Call it often, from the thread
  // that calls Add: it does nothing if it ran a moment ago.
  void Sweep();
  void ShutDownAll(const void* server);

  int64_t limit() const;
  bool is_half_full() const;  // Of admitted connections.
  void Collect(MetricSink& sink) const;

 private:
  // The connections of one stage, by client and then oldest first.
  class Group {
   public:
    using Members = std::list<Connection*>;

    void Add(Connection& connection);
    void Remove(Connection& connection);
    int64_t size() const { return size_; }
    const Members& Of(const std::string& client) const;
    // Those of the client with the most. The group must not be empty.
    const Members& OfLargest() const { return Of(sizes_.rbegin()->second); }

   private:
    std::map<std::string, Members> members_;
    std::set<std::pair<size_t, std::string>> sizes_;
    int64_t size_ = 0;
  };

  int64_t OpenCount() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // For connections that are not admitted.
  int64_t FreePlaces() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Move(Connection& connection, Connection::Stage stage, std::string client)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Displace(Connection& connection) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void DisplaceStranger() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // An admitted connection that should give way to `client`, or null.
  Connection* FindSurplus(const std::string& client) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Displaces those of `stage`, from the clients whose unfinished requests
  // take the most, until the rest take at most `limit` bytes.
  void LimitArrivals(const std::vector<ConnectionPtr>& connections,
                     Connection::Stage stage, int64_t limit)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Forget(int descriptor) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const ConnectionLimits wanted_;
  mutable Mutex mutex_;
  int64_t limit_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<int, ConnectionPtr> by_descriptor_
      ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<std::pair<const void*, std::string>, ConnectionPtr>
      by_peer_ ABSL_GUARDED_BY(mutex_);
  std::array<Group, Connection::kStages> stages_ ABSL_GUARDED_BY(mutex_);
  TimePoint swept_ ABSL_GUARDED_BY(mutex_);
  int64_t displaced_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace reflexd
