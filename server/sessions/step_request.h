#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "server/models/inputs.h"
#include "server/observe/clock.h"
#include "server/sessions/report.h"

namespace reflexd {

inline constexpr int64_t kMaxRowsPerStep = 65'536;

// One step of some sessions, in any protocol. It borrows from the message.
struct StepRequest {
  uint64_t version = 0;
  absl::string_view owner;  // Of all its sessions.
  std::vector<absl::string_view> sessions;
  std::vector<InputTensor> inputs;
  // Each of these four is empty, or has an entry for every session.
  absl::Span<const uint64_t> steps;
  absl::Span<const bool> resets;
  absl::Span<const uint32_t> marks;
  std::vector<absl::string_view> states;
  std::vector<absl::string_view> joints;  // The order of its tensors, if any.
  absl::Span<const Report> reports;
  bool return_states = false;
  // Whether the robots log their steps, so that tokens can be few, and then the
  // longest of their logs. See token_schedule.h.
  bool logs_steps = false;
  int64_t logged_steps = 0;
  int64_t max_log_bytes =
      0;  // Of all its robots, so that one request holds it.
  bool partial = false;
  // Set if its one robot plays that output as a chunk; empty for the action.
  std::optional<absl::string_view> chunk_output;
  bool explore = false;
  bool simulated = false;
  uint64_t noise_key = 0;
  uint64_t last_version = 0;  // Of its robots' last actions; 0 if not given.
  TimePoint deadline = kNever;
  // Identifies its stream, or the connection of a single call. That is all
  // that tells two clients apart when they send no marks.
  uint64_t channel = 0;

  // The rest is for sequences, as the Open Inference Protocol has them.
  std::vector<absl::string_view> outputs;  // Names that the version must have.
  bool opens_only_at_reset = false;
  bool deadline_limits_only_the_wait = false;
  bool closes = false;  // Its sessions, once they have stepped.
  bool order_stands_for_numbers = false;  // `channel` is such a stream.

  std::optional<uint64_t> step(size_t row) const {
    return steps.empty() ? std::nullopt : std::optional(steps[row]);
  }
  bool reset(size_t row) const { return !resets.empty() && resets[row]; }
  bool has_state(size_t row) const {
    return !states.empty() && !states[row].empty();
  }
  uint32_t mark(size_t row) const { return marks.empty() ? 0 : marks[row]; }
};

}  // namespace reflexd
