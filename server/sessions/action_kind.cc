#include "server/sessions/action_kind.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace reflexd {
namespace {

// The version of the robot's last action. It is 0 for a new robot, and for one
// that is known not to have explored.
uint64_t LastVersionOf(const StepJob& job, size_t row) {
  const StepRequest& request = job.request;
  if (request.last_version != 0) return request.last_version;
  const Session& session = *job.claims.rows[row].session;
  const StateToken* token = job.scan.rows[row].token;
  // The session here may be out of date, or an earlier program's.
  const uint32_t mark = request.mark(row);
  if (session.version != nullptr &&
      (mark != 0 ? mark == session.last.mark : token == nullptr))
    return session.last.explored ? session.version->number() : 0;
  for (const Report& report : request.reports) {
    if (row < report.versions.size() && report.versions[row] != 0)
      return report.versions[row];
  }
  return token != nullptr ? token->version : 0;
}

uint64_t OutputSizesIdOf(uint64_t number, const ModelSnapshot& snapshot,
                         const Session& session) {
  if (IsLearningVersion(number)) return OutputSizesIdOfLearning(number);
  const Version* version =
      session.version != nullptr && session.version->number() == number
          ? session.version.get()
          : snapshot.Kept(number);
  // The active version has taken the place of one that is gone.
  return (version != nullptr ? *version : *snapshot.active).output_sizes_id();
}

}  // namespace

absl::Status CheckKeepsItsKind(const ModelSnapshot& snapshot,
                               const StepJob& job, size_t row,
                               const Version& next) {
  if (job.request.version != 0) return absl::OkStatus();
  const uint64_t last = LastVersionOf(job, row);
  if (last == 0 || last == next.number() ||
      OutputSizesIdOf(last, snapshot, *job.claims.rows[row].session) ==
          next.output_sizes_id())
    return absl::OkStatus();

  const std::string outputs = absl::StrFormat(
      "outputs of size %s, unlike those that this exploring session got",
      absl::StrJoin(next.plan().outputs, " and ",
                    [](std::string* text, const auto& port) {
                      absl::StrAppend(text, port.size);
                    }));
  if (next.learning()) {
    return absl::FailedPreconditionError(
        absl::StrFormat("a learning job has started whose policy has %s; close "
                        "the session and open a new one",
                        outputs));
  }
  if (IsLearningVersion(last)) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "its learning job has ended without activating its policy, and version "
        "%d has %s; `reflexctl job list` says why. Resume the job, activate "
        "its version, or close the session and open a new one",
        next.number(), outputs));
  }
  return absl::FailedPreconditionError(
      absl::StrFormat("version %d has %s; close the session and open a new one",
                      next.number(), outputs));
}

}  // namespace reflexd
