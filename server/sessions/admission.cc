#include "server/sessions/admission.h"

#include <algorithm>
#include <utility>

#include "core/base/status.h"

namespace reflexd {
namespace {

absl::StatusOr<const VersionPtr*> VersionOfToken(const Lineup& lineup,
                                                 const StateToken& token,
                                                 uint64_t asked) {
  const VersionPtr* version = lineup.FindWeights(
      token.digest_prefix, asked != 0 ? asked : token.version);
  if (version != nullptr &&
      (*version)->plan().state_size() == std::ssize(token.state)) {
    return version;
  }
  return absl::FailedPreconditionError(absl::StrFormat(
      "its state token is for weights that model '%s' does not have: another "
      "model's, or a removed version's; reset the session",
      lineup.name));
}

bool IsInCanary(const Lineup& lineup, const std::string& session) {
  if (lineup.canary == nullptr) return false;
  const uint64_t hash = Fingerprint::Of(session.data(), session.size()).low;
  return static_cast<double>(hash >> 11) * 0x1p-53 < lineup.canary_share;
}

// Decides one job's rows.
class Judge {
 public:
  Judge(const Lineup& lineup, const VersionPtr& asked, StepJob& job)
      : lineup_(lineup), asked_(asked), job_(job), request_(job.request) {}

  // Sets the row's ruling and version.
  void Decide(size_t index) {
    StepRow& row = job_.rows[index];
    const Session& session = *row.session;
    StepFacts facts{.repeats_last = row.fingerprint == session.last.request &&
                                    !session.last.outputs.empty(),
                    .reset = !request_.resets.empty() && request_.resets[index],
                    .may_open = !request_.opens_only_at_reset};
    if (session.version != nullptr) facts.last = session.last.number;
    if (!request_.steps.empty()) facts.number = request_.steps[index];
    if (row.token != nullptr) facts.token_step = row.token->step;
    row.ruling = RuleOn(facts);

    if (!row.ruling.accepted()) {
      const bool numbered_wrongly =
          row.ruling.verdict != Verdict::kLost &&
          row.ruling.verdict != Verdict::kOutOfNumbers;
      job_.RefuseRow(
          index, RefusalFor(row.ruling),
          numbered_wrongly ? std::optional(row.ruling.expected) : std::nullopt);
    } else if (MayBeStale(row)) {
      job_.RefuseRow(
          index,
          absl::FailedPreconditionError(
              "its last step did not come on this stream, so this server's "
              "copy may be out of date; start it again, or number its steps"));
    } else if (absl::Status status = ChooseVersion(row); !status.ok()) {
      job_.RefuseRow(index, status);
    }
  }

  // Matches the inputs to the ports of the first version that they suit, and
  // refuses the rows on versions with other ports.
  absl::Status BindInputs() {
    // Last, the versions that refused rows were meant for.
    for (const StepRow& row : job_.rows) {
      if (!row.refused()) continue;
      const bool open = row.session != nullptr && row.session->open();
      job_.Hold(open ? row.session->version : asked_);
    }
    absl::Status first_error;
    for (VersionPtr& version : job_.versions) {
      const absl::Status status = BindTo(*version);
      if (status.ok()) {
        std::swap(version, job_.versions.front());
        if (job_.versions.size() > 1) RefuseOtherPorts();
        RefuseBadWholeNumbers();
        return status;
      }
      first_error.Update(status);
    }
    return first_error;
  }

 private:
  // A stream stays on one server and keeps its order. Between two streams, a
  // session may have stepped elsewhere, which only numbers would show.
  bool MayBeStale(const StepRow& row) const {
    return lineup_.require_steps && request_.steps.empty() &&
           row.ruling.verdict == Verdict::kContinue &&
           row.session->stream != request_.stream;
  }

  absl::Status ChooseVersion(StepRow& row) {
    const Session& session = *row.session;
    const Verdict verdict = row.ruling.verdict;
    // The version that the row's state, or its stored reply, came from.
    const VersionPtr* origin = nullptr;
    if (verdict == Verdict::kResume) {
      ASSIGN_OR_RETURN(origin,
                       VersionOfToken(lineup_, *row.token, request_.version));
    } else if (verdict != Verdict::kRestart) {
      origin = &session.version;
    }

    if (verdict == Verdict::kRetry ||
        (origin != nullptr && (*origin)->recurrent())) {
      if (request_.version != 0 && *origin != asked_) {
        return absl::FailedPreconditionError(absl::StrFormat(
            "it is on version %d, not %d; a session changes version at a reset",
            (*origin)->number(), request_.version));
      }
      if (verdict != Verdict::kRetry &&
          lineup_.revoked.contains((*origin)->number())) {
        return absl::FailedPreconditionError(absl::StrFormat(
            "it is on version %d, which is revoked; reset the session",
            (*origin)->number()));
      }
      row.version = job_.Hold(*origin);
      row.revision = session.last.revision;  // Unless it runs.
      row.started = verdict == Verdict::kRetry && session.last.started;
    } else {
      const bool canary =
          request_.version == 0 && IsInCanary(lineup_, session.id);
      row.version = job_.Hold(canary ? lineup_.canary : asked_);
      row.started = verdict == Verdict::kRestart || row.version->recurrent();
    }
    return absl::OkStatus();
  }

  absl::Status BindTo(const Version& version) {
    RETURN_IF_ERROR(job_.inputs.Bind(lineup_, version, request_.inputs));
    RETURN_IF_ERROR(CheckOutputNames(version, request_.outputs));
    const Shape& leading = job_.inputs.leading;
    const int64_t rows = std::ssize(job_.rows);
    if (leading.back() != rows || ElementCount(leading) != rows) {
      return Invalid(
          "the inputs hold %s rows for %d sessions; send one row of %d values "
          "for each, or call Evaluate for a sequence",
          ShapeText(leading), rows, version.plan().inputs[0].size);
    }
    const int64_t token_floats =
        version.plan().state_size() + StateToken::kOverheadBytes / 4;
    return CheckReplySize(rows,
                          version.plan().output_size() +
                              (request_.return_states ? token_floats : 0));
  }

  void RefuseOtherPorts() {
    const Version& bound = *job_.versions.front();
    for (size_t i = 0; i < job_.rows.size(); ++i) {
      const StepRow& row = job_.rows[i];
      if (row.refused() || row.version->HasSamePorts(bound)) continue;
      job_.RefuseRow(
          i, absl::FailedPreconditionError(absl::StrFormat(
                 "it is on version %d, whose ports differ from version %d's; "
                 "step it in a request of its own, or reset it",
                 row.version->number(), bound.number())));
    }
  }

  void RefuseBadWholeNumbers() {
    const auto takes_whole_numbers = [](const VersionPtr& version) {
      return std::ranges::any_of(version->plan().inputs, &PlannedPort::whole);
    };
    if (std::ranges::none_of(job_.versions, takes_whole_numbers)) return;
    for (int64_t i = 0; i < std::ssize(job_.rows); ++i) {
      const StepRow& row = job_.rows[i];
      if (row.refused()) continue;
      const absl::Status status =
          job_.inputs.CheckWholeNumbers(*row.version, i, 1);
      if (!status.ok()) job_.RefuseRow(i, status);
    }
  }

  const Lineup& lineup_;
  const VersionPtr& asked_;
  StepJob& job_;
  const StepRequest& request_;
};

void Claim(SessionTable& table, StepJob& job) {
  for (size_t i = 0; i < job.rows.size(); ++i) {
    StepRow& row = job.rows[i];
    const absl::string_view id = job.request.sessions[i];
    // A row that is already refused still counts as naming its session.
    if (row.refused() && !CheckSessionId(id).ok()) continue;
    if (row.session == nullptr)
      row.session = &table.FindOrAdd({job.request.owner, id});
    if (row.session->claim == nullptr) {
      row.session->claim = &row;
      continue;
    }
    const size_t first = row.session->claim - job.rows.data();
    row.session = nullptr;
    const absl::Status twice = Invalid(
        "the session is named twice, in rows %d and %d; send its steps one "
        "after the other",
        first, i);
    job.RefuseRow(first, twice);
    job.RefuseRow(i, twice);
  }
}

void Keep(SessionTable& table, const StepJob& job, size_t index, StepRow& row) {
  Session& session = *row.session;
  if (row.new_slots) {
    table.Assign(
        session,
        *std::ranges::find(job.versions, row.version, &VersionPtr::get),
        *std::exchange(row.new_slots, std::nullopt));
    row.quota.reset();
  }
  std::swap(session.slots[0], session.slots[1]);
  session.stream = job.request.stream;
  session.last.number = row.ruling.step;
  session.last.request = row.fingerprint;
  session.last.started = row.started;
  session.last.revision = row.revision;
  session.last.outputs.resize(row.version->plan().output_size());
  float* kept = session.last.outputs.data();
  for (size_t port = 0; port < job.outputs.size(); ++port) {
    const int64_t size = row.version->plan().outputs[port].size;
    kept = std::copy_n(job.outputs[port].data() + index * size, size, kept);
  }
}

}  // namespace

bool Admission::MustWait(SessionTable& table, const StepJob& job) {
  return std::ranges::any_of(job.request.sessions, [&](absl::string_view id) {
    const Session* session = table.Find({job.request.owner, id});
    return session != nullptr && session->claim != nullptr;
  });
}

bool Admission::Admit(const Lineup& lineup, StepJob& job) const {
  const StepRequest& request = job.request;
  const absl::StatusOr<VersionPtr> asked = lineup.Find(request.version);
  if (stopped) {
    job.refusal = {CheckNotStopped()};
  } else if (!asked.ok()) {
    job.refusal = {asked.status()};
  } else if (lineup.require_steps && request.steps.empty() &&
             request.stream == 0) {
    job.refusal = {Invalid(
        "model '%s' requires numbered steps; fill in 'steps'", lineup.name)};
  } else if (now > request.deadline) {
    job.refusal = {absl::DeadlineExceededError(
        "the step's time ran out before it could run; no session moved")};
  }
  if (job.refused()) {
    job.rows.clear();
    return true;
  }

  for (size_t i = 0; i < job.rows.size(); ++i) {
    Session* session =
        table.Find({request.owner, request.sessions[i]}, job.positions[i]);
    if (session != nullptr && session->claim != nullptr) return false;
    if (session != nullptr && RemoveIfExpired(*session)) session = nullptr;
    job.rows[i].session = session;
  }
  Claim(table, job);
  if (job.refused()) return true;

  Judge judge(lineup, *asked, job);
  for (size_t i = 0; i < job.rows.size(); ++i) {
    if (!job.rows[i].refused()) judge.Decide(i);
  }
  if (absl::Status status = judge.BindInputs(); !status.ok()) {
    job.refusal = {std::move(status)};
  }
  for (size_t i = 0; i < job.rows.size() && !job.refused(); ++i) {
    StepRow& row = job.rows[i];
    if (row.refused() || row.session->version.get() == row.version) continue;
    const SessionLoad load = SessionLoad::Of(row.version) -
                             SessionLoad::Of(row.session->version.get());
    if (const absl::Status status = table.quota().Take(load); status.ok()) {
      row.quota = load;
    } else {
      job.RefuseRow(i, status);
    }
  }
  return true;
}

void Admission::Commit(StepJob& job) const {
  int64_t steps = 0;
  int64_t retries = 0;
  for (size_t i = 0; i < job.rows.size(); ++i) {
    StepRow& row = job.rows[i];
    if (row.session == nullptr) continue;
    Session& session = *row.session;
    if (!job.refused() && !row.refused()) {
      if (row.runs()) Keep(table, job, i, row);
      ++(row.runs() ? steps : retries);
      session.last_used = now;
      if (job.request.closes) session.closing = true;
    }
    if (row.new_slots) row.version->executable().slab().Free(*row.new_slots);
    if (row.token_slot != kInitialSlot) {
      row.version->executable().slab().Free({row.token_slot});
    }
    if (row.quota) table.quota().Return(*row.quota);
    session.claim = nullptr;
    if (!session.open()) table.Remove(session);
  }
  for (const VersionPtr& version : job.versions) version->MarkUsed(now);
  metrics.steps.Add(steps);
  if (retries > 0) metrics.retries.Add(retries);
}

absl::Status Admission::CheckNotStopped() const {
  if (!stopped) return absl::OkStatus();
  return absl::UnavailableError(
      "the server is stopping and no session moved; send this again to its "
      "successor");
}

bool Admission::RemoveIfExpired(Session& session) const {
  if (session.last_used >= expired_before || session.claim != nullptr) {
    return false;
  }
  table.Remove(session);
  metrics.expired.Add();
  return true;
}

}  // namespace reflexd
