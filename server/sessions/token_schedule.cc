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

double BytesOf(int64_t floats) {
  return static_cast<double>(floats * int64_t{sizeof(float)});
}

// What a token must carry if a log is to follow it.
double StatisticsBytes(const Version& version) {
  return version.recurrent() ? BytesOf(version.revised_values()) : 0;
}

double BareTokenBytes(const Version& version) {
  return StateToken::kOverheadBytes + BytesOf(version.plan().state_size());
}

int64_t IntervalOn(const Version& version, const StepRequest& request,
                   bool is_local_and_alone) {
  // On a GPU, a row's bits may depend on the size of its batch.
  if (!request.logs_steps || version.placement().device != DeviceChoice::kCpu)
    return 1;
  // A log holds values, which a robot that sends frames does not have.
  if (std::ranges::any_of(request.inputs, &InputTensor::frames)) return 1;
  // A log has no keys, and a learning version's earlier weights are gone.
  if (version.recurrent() && version.IsKeyed(request.explore)) return 1;
  constexpr double kFramingBytes = 150;  // Of a message, down to its packet.
  constexpr double kRowNumbersBytes = 8;
  // To send, copy and check a log, in memory that a new server has to fault in.
  const double seconds_per_byte = is_local_and_alone ? 4e-9 : 10e-9;
  const Plan& plan = version.plan();
  const int64_t rows = std::max<int64_t>(std::ssize(request.sessions), 1);
  const double bare = BareTokenBytes(version);
  const double statistics = StatisticsBytes(version);
  const double reply =
      BytesOf(plan.output_size()) + kRowNumbersBytes + kFramingBytes / rows;
  const double input = BytesOf(plan.input_size());
  const double seconds_per_row =
      version.EstimateSeconds(rows) / rows + input * seconds_per_byte;
  const int64_t robots = std::max(version.sessions().load(), rows);
  const double interval = std::floor(std::min(
      {static_cast<double>(StateToken::kMaxLoggedSteps),
       std::ceil((bare + statistics) / (kTokensShare * reply)),
       kLongestReplaySeconds / (robots * seconds_per_row),
       kLongestLogOfRow / input,
       (static_cast<double>(request.max_log_bytes) / rows - statistics) /
           input}));
  // Large statistics can cost more than the log saves.
  return interval * bare > bare + statistics ? static_cast<int64_t>(interval)
                                             : 1;
}

}  // namespace

int64_t TokenBytes(const ModelSnapshot& snapshot, const Version& version,
                   const StepRequest& request) {
  const double statistics = StatisticsBytes(version);
  const bool carries = statistics > 0 && IntervalOn(version, request, true) > 1;
  const double action =
      StateToken::kActionOverheadBytes + BytesOf(version.plan().output_size());
  return static_cast<int64_t>(BareTokenBytes(version) +
                              (carries ? statistics : 0) +
                              (snapshot.bounds_change() ? action : 0));
}

int64_t TokenInterval(const StepJob& job) {
  const bool alone =
      job.receiver != nullptr && job.receiver->serves_one_client();
  int64_t interval = StateToken::kMaxLoggedSteps;
  const auto& guards = job.claims.guards;
  const bool needs_action = std::ranges::any_of(
      guards, [](const auto& each) { return each && each->bounds_change(); });
  for (const VersionPtr& version : job.result.versions) {
    // The steps of a stateless session need not have run on one version.
    if (needs_action && !version->recurrent()) return 1;
    interval = std::min(interval, IntervalOn(*version, job.request, alone));
  }
  return interval;
}

}  // namespace reflexd
