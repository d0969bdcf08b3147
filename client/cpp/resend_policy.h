#pragma once

#include <algorithm>
#include <chrono>

namespace reflexd::client {

// When a reply is overdue, and whether a session can afford to send its step
// again. docs/api.md states the rules, which the Python client follows too.
class ResendPolicy {
 public:
  using Nanoseconds = std::chrono::nanoseconds;
  using Time = std::chrono::steady_clock::time_point;

  bool knows_round_trips() const { return samples_ == kFirstSamples; }

  // When a sending at `now` is overdue, if another could still be in time.
  Time NextTime(Time now, Time began, Time deadline) const {
    if (!knows_round_trips()) return Time::max();
    // However uneven the link, a short deadline leaves time for several tries.
    const Nanoseconds timeout = deadline - began;
    const Nanoseconds margin = std::min(4 * deviation_, timeout / 4 - mean_);
    // A long one can wait out the stalls of a busy computer.
    const Nanoseconds least =
        std::clamp(timeout / 8, kLeastMargin, kUsualStall);
    const Time time = now + mean_ + std::max(margin, least);
    return time + mean_ < deadline ? time : Time::max();
  }

  void NoteRoundTrip(Nanoseconds time) {
    if (!knows_round_trips()) {
      mean_ = ++samples_ == 1 ? time : std::min(mean_, time);
      deviation_ = mean_ / 4;
      return;
    }
    // A lost packet says nothing of the round trip.
    const Nanoseconds error =
        std::min(time - mean_, std::max(4 * deviation_, kLeastMargin));
    deviation_ += (std::chrono::abs(error) - deviation_) / 4;
    mean_ += error / 8;
  }

  bool CanResend(int resends_of_step) const {
    return credit_ >= 1 && credit_to_waste_ >= 1 &&
           resends_of_step < kMostResendsOfAStep;
  }
  void NoteResend() {
    --credit_;
    --credit_to_waste_;
  }

  // `useful_resends` is all of the step's, if one of them brought the answer.
  // A slow server, unlike a lossy link, answers the first sending first.
  void NoteAnswer(int useful_resends) {
    credit_ = std::min(credit_ + 1.0 / 3, kMostCredit);
    credit_to_waste_ =
        std::min(credit_to_waste_ + 0.1 + useful_resends, kMostCredit);
  }
  void NoteOverload() { credit_ = 0; }

 private:
  static constexpr int kFirstSamples = 8;
  static constexpr Nanoseconds kLeastMargin = std::chrono::microseconds(1500);
  static constexpr Nanoseconds kUsualStall = std::chrono::milliseconds(5);
  static constexpr double kMostCredit = 16;
  static constexpr int kMostResendsOfAStep = 4;

  int samples_ = 0;
  Nanoseconds mean_{};
  Nanoseconds deviation_{};
  double credit_ = kMostCredit;
  double credit_to_waste_ = kMostCredit;
};

}  // namespace reflexd::client
