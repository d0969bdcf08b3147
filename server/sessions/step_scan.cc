#include "server/sessions/step_scan.h"

#include "core/base/status.h"

namespace reflexd {
namespace {

// Seeds that keep the parts of a fingerprint apart. Stored sessions rely on
// fingerprints staying the same.
constexpr uint64_t kResetSeed = 1;
constexpr uint64_t kStateSeed = 2;
constexpr uint64_t kNoiseSeed = 4;   // To 7.
constexpr uint64_t kJointSeed = 16;  // And upward.

absl::Status CheckCounts(const StepRequest& request) {
  const size_t rows = request.sessions.size();
  if (rows == 0) {
    return Invalid(
        "the request names no session; give an id for each row in 'sessions', "
        "or call Evaluate");
  }
  if (rows > kMaxRowsPerStep) {
    return Invalid("the request names %d sessions; the limit is %d", rows,
                   kMaxRowsPerStep);
  }
  for (const auto& [field, count] : {std::pair{"steps", request.steps.size()},
                                     {"resets", request.resets.size()},
                                     {"marks", request.marks.size()},
                                     {"states", request.states.size()}}) {
    if (count != 0 && count != rows) {
      return Invalid(
          "'%s' has %d entries for %d sessions; give one each or none", field,
          count, rows);
    }
  }
  if (request.logs_steps && request.marks.empty()) {
    return Invalid(
        "'logged_steps' needs 'marks', by which a log is checked; send both, "
        "or neither");
  }
  return absl::OkStatus();
}

Fingerprint FingerprintOfJoints(absl::Span<const absl::string_view> joints) {
  Fingerprint all;
  for (size_t i = 0; i < joints.size(); ++i)
    all += Fingerprint::Of(joints[i].data(), joints[i].size(), kJointSeed + i);
  return all;
}

void ScanInput(const Version& active, const InputTensor& input, StepJob& job) {
  const size_t size = input.values.size() / job.size();
  // A wrong size is reported later, against the version's ports.
  if (size == 0 || input.values.size() % job.size() != 0) return;
  const uint64_t seed = SeedOfInput(input.name, job.request.inputs.size());
  const bool clean = !input.values.FindNonFinite();
  for (size_t row = 0; row < job.size() && !job.refused(); ++row) {
    const InputValues values = input.values.row(row, size);
    job.scan.rows[row].fingerprint += Fingerprint::OfValues(values, seed);
    if (const auto index = clean ? std::nullopt : values.FindNonFinite()) {
      job.RefuseRow(row, NonFiniteInput(active, {input.name, {}, values},
                                        *index, job.request.joints));
    }
  }
}

absl::Status ScanRow(size_t index, StepJob& job) {
  const StepRequest& request = job.request;
  RequestScan::Row& row = job.scan.rows[index];
  const absl::string_view id = request.sessions[index];
  RETURN_IF_ERROR(CheckSessionId(id));
  const bool reset = request.reset(index);
  if (reset) row.fingerprint += Fingerprint::Of("", 0, kResetSeed);
  row.fingerprint += FingerprintOfMark(request.mark(index));
  row.fingerprint += job.scan.joints;
  if (!request.has_state(index)) return absl::OkStatus();
  if (reset) return Invalid("it has both a reset and a state; send only one");
  const absl::string_view state = request.states[index];
  // A mark names the state already, so adding the token makes no other step.
  if (request.mark(index) == 0)
    row.fingerprint += Fingerprint::Of(state.data(), state.size(), kStateSeed);
  job.scan.tokens.reserve(job.size());  // Rows point into it.
  ASSIGN_OR_RETURN(StateToken token, StateToken::Decode(state, id));
  job.scan.logged_steps += token.log.steps;
  row.token = &job.scan.tokens.emplace_back(std::move(token));
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckSessionId(absl::string_view id) {
  constexpr size_t kMaxBytes = 256;
  if (!id.empty() && id.size() <= kMaxBytes) return absl::OkStatus();
  return Invalid("a session id must have 1 to %d bytes, not %d", kMaxBytes,
                 id.size());
}

Fingerprint FingerprintOfNoise(const StepRequest& request) {
  return Fingerprint::Of(
      &request.noise_key, sizeof(request.noise_key),
      kNoiseSeed + (request.explore ? 1 : 0) + (request.simulated ? 2 : 0));
}

void ScanRequest(const Version& active, StepJob& job) {
  job.result.refusal = {CheckCounts(job.request)};
  if (job.refused()) return;
  job.result.rows.clear();
  job.result.rows.resize(job.size());
  job.scan.rows.clear();
  job.scan.rows.resize(job.size());
  job.scan.tokens.clear();
  job.scan.joints = FingerprintOfJoints(job.request.joints);
  for (size_t row = 0; row < job.size() && !job.refused(); ++row) {
    if (absl::Status status = ScanRow(row, job); !status.ok()) {
      job.RefuseRow(row, status);
    }
  }
  for (const InputTensor& input : job.request.inputs)
    ScanInput(active, input, job);
}

}  // namespace reflexd
