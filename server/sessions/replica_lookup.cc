#include "server/sessions/replica_lookup.h"

#include <algorithm>
#include <utility>

namespace reflexd {
namespace {

using Need = SessionSource::Need;

// Whether the robot has been elsewhere since this copy's last step.
bool IsBehindRobot(const Session& session, const StepJob& job, size_t row) {
  const StateToken* token = job.scan.rows[row].token;
  return job.request.step(row) > session.last.number + 1 &&
         (token == nullptr || token->step > session.last.number);
}

Need NeedWithoutMark(const Session* session, const StepJob& job, size_t row) {
  if (job.request.step(row) == 0U) return Need::kOpen;
  if (job.request.reset(row) || job.scan.rows[row].token != nullptr)
    return job.request.steps.empty() ? Need::kOpen : Need::kTake;
  return session == nullptr ? Need::kFind : Need::kKeep;
}

}  // namespace

std::optional<SessionSource::FetchRequest> ReplicaLookup::RequestFor(
    SessionTable& table, const ModelSnapshot& snapshot, TimePoint now,
    StepJob& job) {
  const StepRequest& request = job.request;
  if (std::exchange(job.lookup.slow, false)) NoteSlowAnswer(job, now);
  if (job.lookup.asked) return std::nullopt;

  const bool has_state =
      snapshot.bounds_change() ||
      (snapshot.learning != nullptr && snapshot.learning->recurrent()) ||
      std::ranges::any_of(snapshot.versions, [](const auto& kept) {
        return kept.second->recurrent();
      });
  const auto find = [&](size_t row) -> const Session* {
    const Session* session = table.Find({request.owner, request.sessions[row]},
                                        job.claims.positions[row]);
    return session != nullptr && !table.HasExpired(session->last_used, now)
               ? session
               : nullptr;
  };
  const auto needs_holder = [&](size_t row) {
    return has_state && request.mark(row) == 0;
  };
  const auto must_ask = [&](size_t row) {
    if (job.result.rows[row].refused()) return false;
    const Session* session = find(row);
    return session == nullptr || IsBehindRobot(*session, job, row) ||
           (needs_holder(row) && !IsSurelyHeld(*session, now));
  };
  job.claims.positions.resize(job.size());
  size_t first = 0;
  while (first < job.size() && !must_ask(first)) ++first;
  if (first == job.size()) return std::nullopt;

  SessionSource::FetchRequest fetch{.owner = request.owner};
  for (size_t row = 0; row < job.size(); ++row) {
    if (job.result.rows[row].refused()) continue;
    // The answer holds for the whole job, so all such rows are asked about.
    if (needs_holder(row)) {
      const Session* session = find(row);
      fetch.sessions.push_back(
          {request.sessions[row], NeedWithoutMark(session, job, row)});
      fetch.newcomer |=
          session == nullptr || session->arrival.channel != request.channel;
    } else if (must_ask(row)) {
      fetch.sessions.push_back({request.sessions[row], Need::kSaved});
    }
    const StateToken* token = job.scan.rows[row].token;
    if (token != nullptr &&
        token->version > snapshot.versions.rbegin()->first &&
        snapshot.Kept(token->version) == nullptr)
      fetch.lacks_weights = true;
  }
  job.lookup.asked = true;
  if (AnswerInstead(fetch, now, job.lookup)) return std::nullopt;
  return fetch;
}

void ReplicaLookup::NoteSlowAnswer(const StepJob& job, TimePoint now) {
  if (now >= slow_until_) {
    slow_.clear();
    slow_until_ = now + std::chrono::seconds(2);
  }
  const bool settled = job.lookup.confirmed && !job.lookup.may_arrive;
  for (const absl::string_view id : job.request.sessions) {
    slow_[absl::HashOf(job.request.owner, id)] =
        settled ? now + kHolderTrust : now;
  }
}

bool ReplicaLookup::AnswerInstead(const SessionSource::FetchRequest& request,
                                  TimePoint now, LookupOutcome& outcome) const {
  if (now >= slow_until_) return false;
  bool holds = true;
  for (const auto& [id, need] : request.sessions) {
    const auto found = slow_.find(absl::HashOf(request.owner, id));
    if (found == slow_.end()) return false;
    holds &= now < found->second;
  }
  outcome.confirmed = holds;
  outcome.may_arrive = !holds;
  return true;
}

}  // namespace reflexd
