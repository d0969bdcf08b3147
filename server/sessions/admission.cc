#include "server/sessions/admission.h"

#include <algorithm>
#include <utility>

#include "core/base/status.h"
#include "core/ops/keyed_noise.h"
#include "server/sessions/action_kind.h"
#include "server/sessions/replica_lookup.h"
#include "server/sessions/step_rules.h"
#include "server/sessions/step_scan.h"
#include "server/sessions/token_schedule.h"
#include "server/sessions/version_choice.h"

namespace reflexd {
namespace {

// Decides one job's rows, whose sessions it has claimed.
class RowAdmission {
 public:
  RowAdmission(SessionTable& table, const ModelSnapshot& snapshot,
               const VersionPtr& asked, TimePoint now, StepJob& job)
      : table_(table),
        snapshot_(snapshot),
        choice_(snapshot, job.request, asked),
        now_(now),
        job_(job),
        request_(job.request),
        result_(job.result) {}

  // Applies the step table, and chooses the row's version.
  void Decide(size_t index) {
    const StepFacts facts = FactsOf(index);
    const Ruling ruling = RuleOn(facts);
    result_.rows[index].step = ruling.step;
    if (ruling.accepted()) {
      if (absl::Status status = Accept(index, ruling.verdict); !status.ok())
        job_.RefuseRow(index, status);
      return;
    }
    absl::Status status = RefusalFor(facts, ruling);
    if (job_.lookup.may_arrive && (ruling.verdict == Verdict::kLost ||
                                   ruling.verdict == Verdict::kAhead)) {
      status = absl::UnavailableError(
          "its state may be on its way from a replica that is stopping; send "
          "this again, or send its state token");
    }
    if (absl::IsUnavailable(status)) {
      // Clients send a whole request again for this code.
      job_.RefuseRow(index, status);
      result_.refusal = result_.rows[index].refusal;
    } else {
      job_.RefuseRow(index, status,
                     ruling.numbered_wrongly() ? std::optional(ruling.expected)
                                               : std::nullopt);
    }
  }

  // Matches the inputs to the ports of the first version that they suit, and
  // refuses the rows on versions with other ports.
  absl::Status BindInputs() {
    // Last, the versions that refused rows were meant for.
    for (size_t i = 0; i < job_.size(); ++i) {
      if (!result_.rows[i].refused()) continue;
      const Session* session = job_.claims.rows[i].session;
      Hold(session != nullptr && session->open() ? session->version
                                                 : choice_.usual());
    }
    absl::Status first_error;
    for (VersionPtr& version : result_.versions) {
      const absl::Status status = BindTo(*version);
      if (status.ok()) {
        std::swap(version, result_.versions.front());
        if (result_.versions.size() > 1) RefuseOtherPorts();
        RefuseBadValues();
        return status;
      }
      first_error.Update(status);
    }
    return first_error;
  }

  void FindGuards() {
    if (request_.chunk_output) return FindChunkGuards(*request_.chunk_output);
    if (snapshot_.guard_settings.empty() || job_.refused()) return;
    for (const VersionPtr& version : result_.versions) {
      auto guards = snapshot_.GuardsOf(*version);
      if (guards.ok() && (*guards)->needs_chunk_session()) {
        guards = absl::FailedPreconditionError(
            "the action is a chunk, and only the robot can keep "
            "max-action-change from one chunk to the next; use chunk_session, "
            "or remove that guard");
      }
      job_.claims.guards.push_back(guards.value_or(nullptr));
      for (size_t i = 0; i < job_.size(); ++i) {
        if (result_.rows[i].version != version.get()) continue;
        job_.claims.rows[i].guards = job_.claims.guards.back().get();
        if (!guards.ok()) job_.RefuseRow(i, guards.status());
      }
    }
  }

  // For the rows that open a session or move it to another version.
  void TakeQuota() {
    for (size_t i = 0; i < job_.size() && !job_.refused(); ++i) {
      const RowResult& row = result_.rows[i];
      RowClaim& claim = job_.claims.rows[i];
      if (row.refused() || claim.session->version.get() == row.version)
        continue;
      const SessionLoad load = SessionLoad::Of(row.version) -
                               SessionLoad::Of(claim.session->version.get());
      if (const absl::Status status = table_.quota().Take(request_.owner, load);
          status.ok()) {
        claim.quota = load;
      } else {
        job_.RefuseRow(i, status);
      }
    }
  }

 private:
  void FindChunkGuards(absl::string_view output) {
    for (size_t i = 0; i < job_.size() && !job_.refused(); ++i) {
      const RowResult& row = result_.rows[i];
      if (row.refused()) continue;
      const auto guards =
          job_.size() == 1
              ? snapshot_.ChunkGuardsOf(*row.version, output)
              : Invalid("a request for a chunk takes one session, not %d",
                        job_.size());
      if (!guards.ok()) {
        job_.RefuseRow(i, guards.status());
        continue;
      }
      result_.chunk_guards = job_.claims.guards.emplace_back(*guards);
      job_.claims.rows[i].guards = guards->get();
    }
  }

  // Where a row's state came from, if it has one.
  struct Origin {
    const VersionPtr* version = nullptr;
    uint64_t steps = 0;  // Of its episode.
  };

  StepFacts FactsOf(size_t index) const {
    const Session& session = *job_.claims.rows[index].session;
    const RequestScan::Row& scanned = job_.scan.rows[index];
    StepFacts facts{.number = request_.step(index),
                    .reset = request_.reset(index)};
    if (scanned.token != nullptr) facts.token_step = scanned.token->step;
    if (session.version == nullptr) {
      // Without a number, a new robot and one whose state is gone look alike.
      facts.may_open =
          !request_.opens_only_at_reset &&
          (facts.number || !HasState(*choice_.ForNewEpisode(session.id)));
      return facts;
    }
    facts.last = session.last.number;
    Fingerprint request = scanned.fingerprint;
    if (session.version->IsKeyed(request_.explore))
      request += FingerprintOfNoise(request_);
    facts.repeats_last =
        request == session.last.request && !session.last.outputs.empty();
    facts.doubt = DoubtAbout(session, index);
    return facts;
  }

  bool HasState(const Version& version) const {
    return version.recurrent() || snapshot_.bounds_change();
  }

  Doubt DoubtAbout(const Session& session, size_t index) const {
    if (const uint32_t mark = request_.mark(index); mark != 0)
      return mark == session.last.mark ? Doubt::kNone : Doubt::kOtherMark;
    if (!HasState(*session.version)) return Doubt::kNone;
    if (session.last.needs_mark) return Doubt::kCopied;
    const bool restored = session.arrival.proof == Arrival::Proof::kRestored;
    if (!restored && session.arrival.channel == request_.channel)
      return Doubt::kNone;

    const std::optional<uint64_t> number = request_.step(index);
    if (!number && restored) return Doubt::kMoved;
    if (!number && snapshot_.require_steps) return Doubt::kOtherStream;
    // A retry may come from a client that never saw its step's reply.
    const uint64_t earlier_step = std::max<uint64_t>(number.value_or(0), 1) - 1;
    if (table_.HasLost(session, request_.channel, earlier_step))
      return Doubt::kTakenOver;
    if (job_.lookup.asked && !job_.lookup.confirmed &&
        !IsSurelyHeld(session, now_))
      return Doubt::kUnconfirmed;
    if (!restored && session.last_used < job_.lookup.outage_ended)
      return Doubt::kAfterOutage;
    return Doubt::kNone;
  }

  absl::Status Accept(size_t index, Verdict verdict) {
    RowResult& row = result_.rows[index];
    RowClaim& claim = job_.claims.rows[index];
    const Session& session = *claim.session;
    const LastStep& last = session.last;
    if (verdict == Verdict::kRetry) {
      RETURN_IF_ERROR(choice_.CheckAsked(session.version));
      row.version = Hold(session.version);
      row.revision = last.revision;
      row.mark = last.mark;
      row.started = last.started;
      row.clamped = last.clamped;
      row.repeated = true;
      result_.broke_guards |= last.clamped != 0;
      claim.episode_steps = last.episode_steps;
      claim.statistics = last.statistics;
      return absl::OkStatus();
    }

    ASSIGN_OR_RETURN(const Origin origin, OriginOf(index, verdict));
    const bool stays = origin.version != nullptr &&
                       !choice_.MustLeave(**origin.version, session.id);
    if (stays) {
      RETURN_IF_ERROR(choice_.CheckAsked(*origin.version));
      RETURN_IF_ERROR(choice_.CheckNotRevoked(**origin.version));
      row.version = Hold(*origin.version);
      row.started = snapshot_.reset_every != 0 &&
                    origin.steps % snapshot_.reset_every == 0;
      claim.episode_steps = origin.steps + 1;
    } else {
      const VersionPtr& next = choice_.ForNewEpisode(session.id);
      if (request_.explore)
        RETURN_IF_ERROR(CheckKeepsItsKind(snapshot_, job_, index, *next));
      row.version = Hold(next);
      row.started = verdict == Verdict::kRestart || row.version->recurrent() ||
                    origin.version != nullptr;
      claim.episode_steps = 1;
    }
    if (row.version->IsKeyed(request_.explore)) {
      row.step_key = ops::StepKey(request_.noise_key, session.id, row.step);
      job_.scan.rows[index].fingerprint += FingerprintOfNoise(request_);
    }
    claim.follows_action = verdict != Verdict::kRestart;
    // A new episode needs no state, but may need the log's last action.
    const StateToken* token = job_.scan.rows[index].token;
    if (origin.version != nullptr && token != nullptr && token->log.steps > 0 &&
        (!row.started || snapshot_.bounds_change()))
      claim.replays_on = Hold(*origin.version);
    return absl::OkStatus();
  }

  absl::StatusOr<Origin> OriginOf(size_t index, Verdict verdict) {
    RowClaim& claim = job_.claims.rows[index];
    const Session& session = *claim.session;
    const LastStep& last = session.last;
    if (verdict == Verdict::kContinue && session.version->recurrent()) {
      if (request_.mark(index) == 0) claim.earlier_mark = last.mark;
      return Origin{&session.version, last.episode_steps};
    }
    const StateToken* token = job_.scan.rows[index].token;
    if (verdict != Verdict::kResume || token->state.empty()) return Origin();
    ASSIGN_OR_RETURN(const VersionPtr* version, choice_.ForToken(*token));
    if (version == nullptr) return Origin();
    // A step that was missed, but never ran, must not cost a replay.
    if (token->log.steps > 0 && last.mark != 0 &&
        token->log.last_mark == last.mark &&
        request_.mark(index) == last.mark && session.version == *version) {
      job_.scan.logged_steps -= token->log.steps;
      job_.scan.rows[index].token = nullptr;
    }
    return Origin{version, token->episode_steps};
  }

  // Keeps the version alive for as long as the result.
  Version* Hold(const VersionPtr& version) {
    if (std::exchange(last_held_, version.get()) != version.get() &&
        std::ranges::find(result_.versions, version) == result_.versions.end())
      result_.versions.push_back(version);
    return version.get();
  }

  absl::Status BindTo(const Version& version) {
    BoundInputs& inputs = job_.claims.inputs;
    RETURN_IF_ERROR(inputs.Bind(snapshot_, version, request_.inputs));
    RETURN_IF_ERROR(CheckOutputNames(version, request_.outputs));
    const int64_t rows = std::ssize(result_.rows);
    if (inputs.leading.back() != rows || ElementCount(inputs.leading) != rows) {
      return Invalid(
          "the inputs hold %s rows for %d sessions; send one row of %d values "
          "for each, or call Evaluate for a sequence",
          ShapeText(inputs.leading), rows, version.plan().inputs[0].size);
    }
    JointOrder& order = job_.claims.order;
    RETURN_IF_ERROR(order.Prepare(version, request_.joints));
    order.InputsToModel(absl::MakeSpan(inputs.ports),
                        job_.claims.ordered_inputs);
    const int64_t token_floats = TokenBytes(snapshot_, version, request_) / 4;
    return CheckReplySize(rows,
                          version.plan().output_size() +
                              (request_.return_states ? token_floats : 0));
  }

  void RefuseOtherPorts() {
    const Version& bound = *result_.versions.front();
    for (size_t i = 0; i < job_.size(); ++i) {
      const RowResult& row = result_.rows[i];
      if (row.refused() || row.version->HasSamePorts(bound)) continue;
      job_.RefuseRow(
          i, absl::FailedPreconditionError(absl::StrFormat(
                 "it is on version %d, whose ports differ from version %d's; "
                 "step it in a request of its own, or reset it",
                 row.version->number(), bound.number())));
    }
  }

  void RefuseBadValues() {
    const auto restricts = [](const VersionPtr& version) {
      return RestrictsValues(*version);
    };
    if (std::ranges::none_of(result_.versions, restricts)) return;
    for (int64_t i = 0; i < std::ssize(result_.rows); ++i) {
      const RowResult& row = result_.rows[i];
      if (row.refused()) continue;
      const absl::Status status =
          job_.claims.inputs.CheckValues(*row.version, i, 1);
      if (!status.ok()) job_.RefuseRow(i, status);
    }
  }

  SessionTable& table_;
  const ModelSnapshot& snapshot_;
  const VersionChoice choice_;
  const TimePoint now_;
  StepJob& job_;
  const StepRequest& request_;
  StepResult& result_;
  const Version* last_held_ = nullptr;
};

absl::Status CheckRequest(const ModelSnapshot& snapshot,
                          const StepRequest& request, TimePoint now) {
  if (snapshot.require_steps && request.steps.empty() &&
      !request.order_stands_for_numbers) {
    return Invalid(
        "model '%s' requires numbered steps; fill in 'steps', such as "
        "\"steps\":[0] for the first",
        snapshot.name);
  }
  if (now > request.deadline) {
    return absl::DeadlineExceededError(
        "the step's time ran out before it could run; no session moved");
  }
  return absl::OkStatus();
}

// Returns false if another job holds one of the sessions.
bool FindSessions(SessionTable& table, TimePoint now, StepJob& job) {
  JobClaims& claims = job.claims;
  // Copying this is several times quicker than building each claim.
  static constexpr RowClaim kBlank;
  claims.rows.assign(job.size(), kBlank);
  claims.positions.resize(job.size());
  for (size_t i = 0; i < job.size(); ++i) {
    Session* session = table.Find({job.request.owner, job.request.sessions[i]},
                                  claims.positions[i]);
    if (session == nullptr) continue;
    if (session->claim != nullptr) {
      claims.rows.clear();
      return false;
    }
    if (!table.RemoveIfExpired(*session, now)) claims.rows[i].session = session;
  }
  return true;
}

void ClaimSessions(SessionTable& table, StepJob& job) {
  for (size_t i = 0; i < job.size(); ++i) {
    RowClaim& claim = job.claims.rows[i];
    const absl::string_view id = job.request.sessions[i];
    // A row that is already refused still counts as naming its session.
    if (job.result.rows[i].refused() && !CheckSessionId(id).ok()) continue;
    if (claim.session == nullptr)
      claim.session = &table.FindOrAdd({job.request.owner, id});
    if (claim.session->claim == nullptr) {
      claim.session->claim = &claim;
      continue;
    }
    const size_t first = claim.session->claim - job.claims.rows.data();
    claim.session = nullptr;
    const absl::Status twice = Invalid(
        "the session is named twice, in rows %d and %d; send its steps one "
        "after the other",
        first, i);
    job.RefuseRow(first, twice);
    job.RefuseRow(i, twice);
  }
}

}  // namespace

bool Admit(SessionTable& table, const ModelSnapshot& snapshot, TimePoint now,
           StepJob& job) {
  const absl::StatusOr<VersionPtr> asked = snapshot.Find(job.request.version);
  job.result.refusal = {asked.ok() ? CheckRequest(snapshot, job.request, now)
                                   : asked.status()};
  if (job.refused()) return true;
  if (!FindSessions(table, now, job)) return false;
  ClaimSessions(table, job);
  if (job.refused()) return true;

  RowAdmission rows(table, snapshot, *asked, now, job);
  for (size_t i = 0; i < job.size(); ++i) {
    if (!job.result.rows[i].refused()) rows.Decide(i);
  }
  if (absl::Status status = rows.BindInputs(); !status.ok())
    job.result.refusal = {std::move(status)};
  rows.FindGuards();
  rows.TakeQuota();
  job.claims.token_interval = TokenInterval(job);
  return true;
}

bool AwaitsExplorer(const StepJob& job) {
  return job.request.explore && !job.refused() &&
         !std::ranges::all_of(job.result.versions, &Version::ready_to_explore);
}

}  // namespace reflexd
