#include "server/sessions/hold_back.h"

#include <algorithm>
#include <cstdint>
#include <tuple>
#include <utility>

#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace reflexd {
namespace {

constexpr int kRequestsPerReturn = 10;
// A line that is not in use begins this far in the past. Its first places
// therefore mean no wait.
constexpr std::chrono::seconds kHeadStart(1);
// After this long without a refusal the server has room, or those in the line
// have left. The next robot need not wait behind them.
constexpr std::chrono::milliseconds kLongestLull(300);
// Requests come in bursts, so their mean gap is taken over many. A longer gap
// is a stall or a silence, which says nothing about the flood that follows it.
constexpr int kGapsInMean = 256;
constexpr std::chrono::milliseconds kLongestGap(25);
// Even refusing every request would cost little if they were rarer than this.
constexpr std::chrono::milliseconds kLongestMeanGap(1);

constexpr absl::string_view kRetryAfterKey = "reflexd/retry_after";

}  // namespace

void HoldBack::NoteRequest(TimePoint now) {
  const auto gap =
      std::clamp<Duration>(now - last_request_, Duration::zero(), kLongestGap);
  last_request_ = std::max(last_request_, now);
  mean_gap_ = std::min<Duration>(mean_gap_ + (gap - mean_gap_) / kGapsInMean,
                                 kLongestMeanGap);
}

Duration HoldBack::Refuse(absl::string_view name, TimePoint now) {
  const std::string_view key(name.data(), name.size());
  auto line = lines_.find(key);
  if (line == lines_.end()) line = lines_.emplace(key, Line()).first;
  auto& [end, last_joined] = line->second;
  if (now - std::exchange(last_joined, now) > kLongestLull)
    end = std::min(end, now);
  end = std::max(end, now - kHeadStart) + kRequestsPerReturn * mean_gap_;
  end = std::min(end, now + kLongest);
  last_return_ = std::max(last_return_, end);
  return std::max(end - now, Duration::zero());
}

void SetRetryAfter(absl::Status& refusal, Duration time) {
  if (time == Duration::zero()) return;
  refusal.SetPayload(kRetryAfterKey, absl::Cord(absl::StrCat(time.count())));
}

Duration RetryAfter(const absl::Status& status) {
  auto payload = status.GetPayload(kRetryAfterKey);
  int64_t count = 0;
  if (payload) std::ignore = absl::SimpleAtoi(payload->Flatten(), &count);
  return Duration(count);
}

}  // namespace reflexd
