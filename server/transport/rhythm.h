#pragma once

#include <optional>

#include "server/observe/clock.h"

namespace reflexd {

// Learns when one client's next request will come, so that the server polls
// only around then. Not thread-safe.
class Rhythm {
 public:
  struct Window {
    TimePoint from;
    TimePoint until;
  };

  // No window is longer than twice `spin`.
  explicit Rhythm(Duration spin) : spin_(spin) {}

  void NoteRequest(TimePoint now);
  // When to poll for the next request, if that is worth it.
  std::optional<Window> NoteReply(TimePoint now);

 private:
  const Duration spin_;
  std::optional<TimePoint> request_;
  TimePoint reply_;
  int long_pauses_ = 0;  // In a row, from a reply to the next request.
  Duration period_{};
  Duration jitter_{};
  int beats_ = 0;  // Requests in a row that came about a period apart.
};

}  // namespace reflexd
