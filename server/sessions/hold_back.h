#pragma once

#include <functional>
#include <map>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "server/observe/clock.h"

namespace reflexd {

// Tells refused robots when to come back. A refusal costs the transport nearly
// as much as a step, so robots that kept asking would leave no time for steps.
//
// Each refusal takes the next place in a line, and the places are so far apart
// that about one request in ten is a robot that returns. Each token's name has
// a line of its own. Not thread-safe.
class HoldBack {
 public:
  static constexpr std::chrono::seconds kLongest{5};

  // Call it once for each request, whether or not that is refused.
  void NoteRequest(TimePoint now);
  // How long a robot that has just been refused should send nothing. This is
  // zero until refusals have lasted, so a hiccup costs no further steps.
  Duration Refuse(absl::string_view name, TimePoint now);
  // Whether any robot has been told to come back later than `now`.
  bool IsHolding(TimePoint now) const { return last_return_ > now; }

 private:
  struct Line {
    TimePoint end;
    TimePoint last_joined;
  };

  TimePoint last_request_;
  Duration mean_gap_{};  // Between two requests.
  std::map<std::string, Line, std::less<>> lines_;
  TimePoint last_return_;
};

// The time travels with the refusal, so that every protocol can pass it on.
void SetRetryAfter(absl::Status& refusal, Duration time);
// Zero if the status has none.
Duration RetryAfter(const absl::Status& status);

}  // namespace reflexd
