#include "server/sessions/token_schedule.h"

#include <algorithm>
#include <cmath>

namespace reflexd {
namespace {

// Tokens may add this much to the replies.
constexpr double kTokensShare = 0.2;
// A crash makes all of a version's robots replay at once. With this, they fit
// in a period of 50 Hz even if every log is at its longest.
constexpr double kLongestReplaySeconds = 8e-3;
constexpr double kLongestLogOfRow = 16 << 10;

double IntervalOn(Version& version, const StepRequest& request) {
  // On a GPU, a row's bits may depend on the size of its batch.
  if (version.placement().device != DeviceChoice::kCpu) return 1;
  constexpr double kFramingBytes = 150;  // Of a message, down to its packet.
  constexpr double kRowNumbersBytes = 8;
  constexpr double kSecondsPerByte = 2e-9;  // To send, copy and check it.
  const Plan& plan = version.plan();
  const auto rows = static_cast<int64_t>(request.sessions.size());
  const auto bytes = [](int64_t floats) {
    return static_cast<double>(floats * int64_t{sizeof(float)});
  };
  const double token = static_cast<double>(TokenBytes(version, request));
  const double reply =
      bytes(plan.output_size()) + kRowNumbersBytes + kFramingBytes / rows;
  const double input = bytes(plan.input_size());
  const double seconds_per_row =
      version.EstimateSeconds(rows) / rows + input * kSecondsPerByte;
  const int64_t robots = std::max<int64_t>(version.sessions(), rows);
  return std::min({std::ceil(token / (kTokensShare * reply)),
                   kLongestReplaySeconds / (robots * seconds_per_row),
                   kLongestLogOfRow / input,
                   request.max_log_bytes / (rows * input)});
}

}  // namespace

int64_t TokenBytes(const Version& version, const StepRequest& request) {
  const int64_t statistics =
      request.logs_steps && version.recurrent() ? version.revised_values() : 0;
  return StateToken::kOverheadBytes +
         (version.plan().state_size() + statistics) * int64_t{sizeof(float)};
}

int64_t TokenInterval(const StepJob& job) {
  if (!job.request.logs_steps) return 1;
  double interval = StateToken::kMaxLoggedSteps;
  for (const VersionPtr& version : job.result.versions)
    interval = std::min(interval, IntervalOn(*version, job.request));
  return std::max(static_cast<int64_t>(interval), int64_t{1});
}

}  // namespace reflexd
