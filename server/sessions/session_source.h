#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "absl/strings/string_view.h"
#include "server/observe/clock.h"

namespace reflexd {

class Stepper;

// Where a replica learns what the others have done with a session: whether one
// saved it when it stopped, and whether one has taken it over. Thread-safe.
class SessionSource {
 public:
  // The store names one replica as the holder of each session that is stepped
  // without marks. A mark proves a state by itself, and needs no holder.
  enum class Need {
    kSaved,  // Only a saved copy, if there is one.
    kFind,   // That, or else whether its holder is about to save one.
    kKeep,   // That this replica is still the holder.
    kOpen,   // To become the holder at step 0, once the last would ask again.
    kTake,   // The same at a later step.
  };

  struct Answer {
    bool confirmed = false;  // Every need was met.
    bool may_arrive = false;
    // When the store last came back in reach. Before that, another replica may
    // have taken a session over without telling it.
    TimePoint outage_ended = TimePoint::min();
    TimePoint answered;  // By the store, before any wait for the last holder.
  };

  struct FetchRequest {
    struct Entry {
      absl::string_view id;
      Need need;
    };

    std::shared_ptr<Stepper> stepper;
    // The owner and the ids last until `then`.
    absl::string_view owner;
    std::vector<Entry> sessions;
    // Whether a token is for a version that this replica may not know yet.
    bool lacks_weights = false;
    // Whether a robot without a mark may have come from another replica.
    bool newcomer = false;
    std::function<void(const Answer&)> then;
  };

  // Closes the stepper's copies of sessions that another replica has held, and
  // restores the saved ones. Calls `then` once, on another thread.
  virtual void Fetch(FetchRequest request) = 0;

 protected:
  ~SessionSource() = default;
};

}  // namespace reflexd
