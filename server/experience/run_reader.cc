#include "server/experience/run_reader.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd {
namespace {

constexpr int64_t kNanosInSecond = 1'000'000'000;
// Nearly every session is settled within the first of these.
constexpr int64_t kSecondsToLookAhead[] = {1, 10, 60, 600};

// With what the later stages keep for each of its steps.
int64_t MemoryOf(const LoggedRun& run) {
  constexpr size_t kBytesPerRun = 512;
  constexpr size_t kBytesPerStep = 224;
  return static_cast<int64_t>(kBytesPerRun + run.values.size() * sizeof(float) +
                              run.steps.size() * kBytesPerStep +
                              run.events.size() * sizeof(RunEvent));
}

// Whether the last thing known of a session is a step that `selection` has.
bool AwaitsNextMessage(const std::vector<LoggedRun>& runs,
                       const StepSelection& selection) {
  int64_t last_step = 0;
  int64_t last_event = 0;
  for (const LoggedRun& run : runs) {
    if (!run.steps.empty())
      last_step = std::max(last_step, run.steps.back().time);
    if (!run.events.empty())
      last_event = std::max(last_event, run.events.back().time);
  }
  return last_step >= selection.since && last_step < selection.until &&
         last_event < last_step;
}

class RunReader {
 public:
  RunReader(const ExperienceLog& log, const std::string& model,
            const std::string& stream, MemoryBudget::Share& share)
      : log_(log), model_(model), stream_(stream), share_(share) {}

  // With no `ids`, it reads every session's runs. It skips the blocks that
  // begin before `read_until`.
  absl::Status Read(absl::Span<const std::string> ids, BlockQuery query,
                    int64_t read_until) {
    const absl::flat_hash_set<absl::string_view> wanted(ids.begin(), ids.end());
    for (const std::string& id : ids) query.keys.push_back(BlockKeyOf(id));
    std::ranges::sort(query.keys);
    const auto is_wanted = [&](absl::string_view id) {
      return wanted.empty() || wanted.contains(id);
    };
    const auto add = [&](const LogBlock& block) -> absl::Status {
      if (block.summary.first_time < read_until) return absl::OkStatus();
      ASSIGN_OR_RETURN(auto runs, DecodeSteps(block, is_wanted));
      for (LoggedRun& run : runs) RETURN_IF_ERROR(Keep(std::move(run)));
      return absl::OkStatus();
    };
    ASSIGN_OR_RETURN(const int64_t damaged,
                     log_.Read(model_, stream_, query, add));
    sessions_.damaged_blocks = std::max(sessions_.damaged_blocks, damaged);
    return absl::OkStatus();
  }

  LoggedSessions& sessions() { return sessions_; }

 private:
  absl::Status Keep(LoggedRun run) {
    const int64_t bytes = MemoryOf(run);
    if (share_.bytes() + bytes > kMaxRecordingBytes) {
      return absl::ResourceExhaustedError(absl::StrFormat(
          "these steps would take more than %s of memory; select fewer "
          "sessions or a shorter time (--session, --since and --until)",
          FormatBytes(kMaxRecordingBytes)));
    }
    RETURN_IF_ERROR(share_.Grow(bytes));
    auto& runs = sessions_.runs[{run.head.owner, run.head.session}];
    runs.push_back(std::move(run));
    return absl::OkStatus();
  }

  const ExperienceLog& log_;
  const std::string& model_;
  const std::string& stream_;
  MemoryBudget::Share& share_;
  LoggedSessions sessions_;
};

}  // namespace

absl::StatusOr<LoggedSessions> ReadRuns(const ExperienceLog& log,
                                        const std::string& model,
                                        const std::string& stream,
                                        const StepSelection& selection,
                                        MemoryBudget::Share& share) {
  RunReader reader(log, model, stream, share);
  RETURN_IF_ERROR(reader.Read(selection.sessions,
                              {selection.since, selection.until},
                              /*read_until=*/0));
  int64_t read_until = selection.until;
  for (const int64_t seconds : kSecondsToLookAhead) {
    // Another replica's clock may be ahead.
    if (read_until > UnixNanos() + 60 * kNanosInSecond) break;
    std::vector<std::string> unsettled;
    for (const auto& [key, runs] : reader.sessions().runs) {
      if (AwaitsNextMessage(runs, selection)) unsettled.push_back(key.second);
    }
    if (unsettled.empty()) break;
    const int64_t until = selection.until + seconds * kNanosInSecond;
    RETURN_IF_ERROR(reader.Read(unsettled, {read_until, until}, read_until));
    read_until = until;
  }
  return std::move(reader.sessions());
}

}  // namespace reflexd
