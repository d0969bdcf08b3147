#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <set>
#include <thread>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "core/base/mutex.h"
#include "server/transport/rhythm.h"
#include "server/transport/shared_call.h"

namespace reflexd {

// The thread that serves all steps through shared memory. It polls a call's
// mailbox only while that call's Rhythm expects a request. Otherwise the client
// wakes it through the socket, so an idle server sleeps. Thread-safe.
class SharedDoor final : private SharedCallLoop {
 public:
  static absl::StatusOr<std::unique_ptr<SharedDoor>> Start(
      const SharedCallContext& context, Duration spin);
  ~SharedDoor();  // Refuses, and waits until it has stopped.

  // Ends each call as soon as it has no request in progress.
  void Refuse();
  bool has_stopped() const { return stopped_; }

  // Whether the client that has spoken on `socket` is asking for this door.
  static bool IsAskedFor(int socket);
  // Takes ownership of `socket`.
  void Serve(int socket);

 private:
  struct Watched {
    Watched(SharedDoor& door, int socket)
        : socket(socket),
          call(door.context_, door, socket),
          rhythm(door.spin_) {}

    bool IsWorthPolling(TimePoint now) const {
      return state == kPolled && now < polled_until && !call.has_ended() &&
             !call.client_shares_cpu();
    }

    const int socket;
    SharedCall call;
    Rhythm rhythm;
    enum { kAsleep, kPolled, kBusy } state = kAsleep;
    bool is_listed = false;  // In `polled_`.
    TimePoint polled_until;
    Rhythm::Window expected;  // While it is in `expected_`.
  };
  struct Descriptors {
    int epoll;
    int wake;
    int timer;
  };

  SharedDoor(const SharedCallContext& context, Duration spin,
             Descriptors descriptors);

  bool IsCurrentThread() const override;
  bool serves_one_call() const override { return alone_; }
  void AfterReading(std::function<void()> task) override;
  void Resume(SharedCall& call, TimePoint now) override;

  void Post(std::function<void()> task);

  // The rest is for the door's thread.
  void Run();
  // Starts the waiting requests. Returns whether there were any.
  bool StartRequests();
  void HandleEvents(bool may_sleep);
  void RunPosted();
  void OnAnswered(Watched& watched, TimePoint now);
  void Poll(Watched& watched, TimePoint until);
  // Puts calls to sleep whose window is over, and frees those that have ended.
  void Prune(TimePoint now);
  bool MayWakeAhead(const Rhythm::Window& window, TimePoint now);

  const SharedCallContext context_;
  const Duration spin_;
  const Descriptors descriptors_;

  absl::flat_hash_map<const SharedCall*, std::unique_ptr<Watched>> calls_;
  std::vector<Watched*> polled_;  // Also some that are busy.
  std::set<std::pair<TimePoint, Watched*>> expected_;
  TimePoint timer_ = kNever;
  TimePoint polling_paid_until_;
  std::vector<std::function<void()>> postponed_;
  const Watched* last_served_ = nullptr;
  TimePoint crowded_until_;
  bool alone_ = true;
  bool stopping_ = false;

  std::atomic<bool> stopped_ = false;
  Mutex mutex_;
  std::vector<std::function<void()>> posted_ ABSL_GUARDED_BY(mutex_);
  std::thread thread_;
};

}  // namespace reflexd
