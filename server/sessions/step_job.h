#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "core/base/receiver.h"
#include "server/models/joint_order.h"
#include "server/sessions/fair_queue.h"
#include "server/sessions/outcomes.h"
#include "server/sessions/session_table.h"
#include "server/sessions/share_ledger.h"
#include "server/sessions/state_token.h"
#include "server/sessions/step_request.h"
#include "server/sessions/step_result.h"

namespace reflexd {

// What ScanRequest finds in a request, before any session is looked at.
struct RequestScan {
  struct Row {
    Fingerprint fingerprint;  // The same for a retry.
    StateToken* token = nullptr;
  };
  std::vector<Row> rows;
  std::vector<StateToken> tokens;
  Fingerprint joints;        // Zero without any. It is a part of each row's.
  int64_t logged_steps = 0;  // Of all tokens, until they have been replayed.
};

// A job's share of the StepQueue's memory.
struct QueueCharge {
  ShareLedger::Account* account = nullptr;
  int64_t bytes = 0;
};

// What came of asking the other replicas about a job's sessions.
struct LookupOutcome {
  bool asked = false;
  // No other replica holds a session that the job steps without a mark.
  bool confirmed = false;
  // A session that was not found may be on its way from a stopping replica.
  bool may_arrive = false;
  TimePoint outage_ended = TimePoint::min();
  bool slow = false;  // The store's answer took until after the deadline.
};

// What a row holds from its admission until its commit.
struct RowClaim {
  Session* session = nullptr;
  const Guards* guards = nullptr;  // One of JobClaims::guards.
  // The version that its token's log runs on, if that has to be replayed.
  Version* replays_on = nullptr;
  // Taken to put the session on the row's version.
  std::optional<SessionLoad> quota;
  std::optional<SlotPair> new_slots;
  Slot token_slot = kInitialSlot;  // Holds a token's state.
  uint64_t episode_steps = 0;      // With this one.
  uint32_t earlier_mark = 0;       // Unless the request names the state itself.
  uint32_t statistics = 0;         // The StatisticsId that it runs with.
  bool follows_action = false;     // The robot has had one since its reset.
  bool finite = true;              // Whether all that it computed is.
  bool log_may_follow = false;     // Its token, if it gets one.
  // If it gets a token: where its state starts in JobClaims::token_states.
  std::optional<size_t> token_state;
};

struct JobClaims {
  std::vector<RowClaim> rows;
  // To the ports of the result's first version, and in its order of joints.
  BoundInputs inputs;
  JointOrder order;
  std::vector<float> ordered_inputs;
  // For each of the result's versions, or empty if the model has none.
  std::vector<std::shared_ptr<const Guards>> guards;
  ClampedInputs clamped_inputs;  // What runs in place of `inputs`.
  std::vector<float> pose;
  int64_t token_interval = 1;
  // Where each row's session was in the table last time, since a stream tends
  // to name the same ones.
  std::vector<uint32_t> positions;
  std::vector<float> token_states;  // The first `token_floats` are in use.
  size_t token_floats = 0;
};

// A request on its way through a Stepper. Its door fills in `request` and
// `done`, leaves the job alone from Submit until `done` is called, on any
// thread, and then reads `result`. In between one stage at a time has it.
// Reusing a job allocates nothing once its buffers have grown.
struct StepJob {
  StepRequest request;
  StepResult result;
  std::function<void()> done;
  const Receiver* receiver = nullptr;  // As given to Submit.

  RequestScan scan;         // step_scan.h
  QueueLink<StepJob> link;  // step_queue.h
  QueueCharge charge;       // step_queue.h
  LookupOutcome lookup;     // replica_lookup.h
  JobClaims claims;         // admission.h
  Outcomes outcomes;        // outcomes.h

  size_t size() const { return request.sessions.size(); }
  bool refused() const { return result.refused(); }

  // Where a row's state is once it is committed.
  Slot next_slot(size_t row) const {
    const RowClaim& claim = claims.rows[row];
    if (claim.new_slots) return (*claim.new_slots)[1];
    return claim.session->slots[result.rows[row].runs() ? 1 : 0];
  }

  // Makes room for the state that goes into a row's token, which may move the
  // other rows' states.
  void ReserveTokenState(size_t row) {
    claims.rows[row].token_state = claims.token_floats;
    claims.token_floats += result.rows[row].version->plan().state_size();
    if (claims.token_floats > claims.token_states.size())
      claims.token_states.resize(claims.token_floats);
  }
  // Null for a row that gets no token.
  float* token_state(size_t row) {
    const std::optional<size_t> start = claims.rows[row].token_state;
    return start ? claims.token_states.data() + *start : nullptr;
  }

  // Keeps a row's first refusal. Without `partial`, the lowest refused row's
  // becomes the request's.
  void RefuseRow(size_t row, const absl::Status& status,
                 std::optional<uint64_t> expected_step = {});
};

}  // namespace reflexd
