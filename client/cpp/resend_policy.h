#pragma once

#include <algorithm>
#include <chrono>
#include <optional>

namespace reflexd::client {

// When a reply is overdue, and whether a session can afford to send its step
// again. docs/api.md states the rules, which the Python client follows too.
class ResendPolicy {
 public:
  using Nanoseconds = std::chrono::nanoseconds;

  // From one sending to the next. It is unset until round trips are known.
  std::optional<Nanoseconds> delay() const {
    if (samples_ < kFirstSamples) return std::nullopt;
    return mean_ + std::max(4 * deviation_, kLeastMargin);
  }

  void NoteRoundTrip(Nanoseconds time) {
    if (const std::optional<Nanoseconds> overdue = delay()) {
      // A lost packet says nothing of the round trip.
      time = std::min(time, *overdue);
      deviation_ += (std::chrono::abs(time - mean_) - deviation_) / 4;
      mean_ += (time - mean_) / 8;
    } else {
      mean_ = ++samples_ == 1 ? time : std::min(mean_, time);
      deviation_ = mean_ / 4;
    }
  }

  bool CanResend(int resends_of_step) const {
    return credit_ >= 1 && credit_to_waste_ >= 1 &&
           resends_of_step < kMostOfAStep;
  }
  void NoteResend() {
    --credit_;
    --credit_to_waste_;
  }

  // `useful_resends` is all of the step's, if one of them brought the answer.
  // A slow server, unlike a lossy link, answers the first sending first.
  void NoteAnswer(int useful_resends) {
    credit_ = std::min(credit_ + 0.25, kMostCredit);
    credit_to_waste_ =
        std::min(credit_to_waste_ + 0.04 + useful_resends, kMostCredit);
  }
  void NoteOverload() { credit_ = 0; }

 private:
  static constexpr int kFirstSamples = 8;
  static constexpr Nanoseconds kLeastMargin = std::chrono::microseconds(1500);
  static constexpr double kMostCredit = 16;
  static constexpr int kMostOfAStep = 4;

  int samples_ = 0;
  Nanoseconds mean_{};
  Nanoseconds deviation_{};
  double credit_ = kMostCredit;
  double credit_to_waste_ = kMostCredit;
};

}  // namespace reflexd::client
