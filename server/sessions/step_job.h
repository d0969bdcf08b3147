#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "server/models/inputs.h"
#include "server/sessions/session_table.h"
#include "server/sessions/state_token.h"
#include "server/sessions/step_rules.h"

namespace reflexd {

inline constexpr int64_t kMaxRowsPerStep = 65'536;

absl::Status CheckSessionId(absl::string_view id);

// One step of some sessions, in any protocol. It borrows from the message.
struct StepRequest {
  uint64_t version = 0;
  absl::string_view owner;  // Of all its sessions.
  std::vector<absl::string_view> sessions;
  std::vector<InputTensor> inputs;
  // Each of these three is empty, or has an entry for every session.
  absl::Span<const uint64_t> steps;
  absl::Span<const bool> resets;
  std::vector<absl::string_view> states;
  bool return_states = false;
  bool partial = false;
  TimePoint deadline = kNever;

  // The rest is for sequences, as the Open Inference Protocol has them.
  std::vector<absl::string_view> outputs;  // Names that the version must have.
  bool opens_only_at_reset = false;
  bool closes = false;  // Its sessions, once they have stepped.
  // The id of a stream whose order may stand in for step numbers, or 0.
  uint64_t stream = 0;
};

struct Refusal {
  absl::Status status;
  std::optional<uint32_t> row;
  std::optional<uint64_t> expected_step;
};

// A row on its way through the stepper, and at the end its result.
struct StepRow {
  Refusal refusal;
  Ruling ruling;
  // The job keeps it alive. May be null for a refused row.
  Version* version = nullptr;
  uint64_t revision = 0;
  bool started = false;
  int64_t batch_rows = 0;  // Of the batch that ran it.

  Fingerprint fingerprint;  // Of its input, reset and state.
  const StateToken* token = nullptr;
  Session* session = nullptr;
  std::optional<SessionLoad> quota;  // Taken to put it on `version`.
  // Slots taken for this step: a pair if the session is new to `version`, and
  // one for a token's state.
  std::optional<SlotPair> new_slots;
  Slot token_slot = kInitialSlot;

  bool refused() const { return !refusal.status.ok(); }
  bool runs() const { return !refused() && ruling.verdict != Verdict::kRetry; }
  // Where the session's state is once the row is committed.
  Slot next_slot() const {
    return new_slots ? (*new_slots)[1] : session->slots[runs() ? 1 : 0];
  }
};

// A request with its result. The caller fills in `request` and `done`, and
// leaves the job alone from Submit until `done` is called, on any thread.
// Reusing a job allocates nothing once its buffers have grown.
struct StepJob {
  StepRequest request;
  std::function<void()> done;

  Refusal refusal;  // Of the whole request. If it is OK, the rest is valid.
  std::vector<StepRow> rows;
  // Those that the rows use. The first has the ports of `inputs` and `outputs`.
  std::vector<VersionPtr> versions;
  std::vector<std::vector<float>> outputs;  // For each port, [rows, size].
  std::vector<std::string> states;          // If asked for.

  BoundInputs inputs;
  std::vector<StateToken> tokens;
  // Where each row's session was in the table last time, since a stream tends
  // to name the same ones.
  std::vector<uint32_t> positions;
  bool fetched = false;  // Whether the sessions that it lacked were looked for.
  Duration cost{};       // What the backlog counts it as.
  TimePoint arrival;
  TimePoint admitted;
  StepJob* next_in_queue = nullptr;

  // Clears the last result, and checks all that needs no session or version.
  void Prepare();

  bool refused() const { return !refusal.status.ok(); }
  // Keeps a row's first refusal. Without `partial`, the lowest refused row's
  // becomes the request's.
  void RefuseRow(size_t row, const absl::Status& status,
                 std::optional<uint64_t> expected_step = {});
  Version* Hold(const VersionPtr& version);
};

}  // namespace reflexd
