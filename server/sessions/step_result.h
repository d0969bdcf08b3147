#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "server/models/guards.h"
#include "server/models/version.h"

namespace reflexd {

struct Refusal {
  absl::Status status;
  std::optional<uint32_t> row;
  std::optional<uint64_t> expected_step;
};

// What became of one row. The rest is valid unless it was refused.
struct RowResult {
  Refusal refusal;
  Version* version = nullptr;  // One of StepResult::versions.
  uint64_t step = 0;
  uint64_t revision = 0;
  uint64_t step_key = 0;   // For ops::DrawNoise, if it ran and is keyed.
  int64_t batch_rows = 0;  // Of the batch that ran it.
  uint32_t mark = 0;
  bool started = false;     // It ran from the initial state.
  bool repeated = false;    // It was a retry, and got the stored reply.
  GuardSet clamped = 0;     // The guards that changed its input or its action.
  GuardSet refused_by = 0;  // Valid also if it was refused.

  bool refused() const { return !refusal.status.ok(); }
  bool runs() const { return !refused() && !repeated; }
};

struct StepResult {
  Refusal refusal;  // Of the whole request. If it is OK, the rest is valid.
  std::vector<RowResult> rows;
  // Those that the rows use. The first has the ports of `outputs`.
  std::vector<VersionPtr> versions;
  // For each port, [rows, size], in the versions' order of joints.
  std::vector<std::vector<float>> outputs;
  bool broke_guards = false;  // Whether any row has `clamped` or `refused_by`.
  // Valid if the request has `chunk_output`, and its row was not refused.
  std::shared_ptr<const Guards> chunk_guards;
  absl::Status report_error;
  // The rows that get a token, and as many tokens; any further strings are only
  // kept for their memory. Unless the request logs steps, a refused row gets an
  // empty one.
  std::vector<uint32_t> state_rows;
  std::vector<std::string> states;
  TimePoint arrived;
  TimePoint admitted;

  bool refused() const { return !refusal.status.ok(); }
};

}  // namespace reflexd
