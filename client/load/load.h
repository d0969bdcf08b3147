#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/load/histogram.h"
#include "reflexd/client.h"

namespace reflexd {

struct LoadPort {
  std::string name;
  int64_t row_size = 0;
  // Above 0 for a port that takes whole numbers from 0 to below this.
  int64_t whole_numbers = 0;
  bool is_quaternion = false;
};

struct LoadOptions {
  client::ClientOptions target;  // `timeout` replaces its own.
  std::string model;
  std::vector<LoadPort> inputs;

  // Each stream has its own sessions, and one message in flight at a time.
  int streams = 1;
  int sessions_per_message = 1;
  // Streams are dealt out evenly; more of these than streams are not used.
  int connections = 1;
  int threads = 1;
  // An EvaluateStep call for each message, instead of StreamSteps.
  bool unary = false;

  std::chrono::nanoseconds warmup = std::chrono::seconds(1);
  std::chrono::nanoseconds duration = std::chrono::seconds(5);
  // How long to wait for a connection, for the last replies, and for closing.
  std::chrono::nanoseconds timeout = std::chrono::seconds(5);

  // Zero sends each message as soon as the last is answered. Otherwise each
  // stream sends on a clock, and the streams' ticks are spread over a period.
  double rate_hz = 0;
  // From a tick to its reply; at most one period, which is what zero means.
  std::chrono::nanoseconds deadline{0};
  bool send_deadline = false;  // As each message's `timeout`.

  bool count_bytes = false;
  bool close_sessions = true;
  uint64_t seed = 1;  // Of the observations.
};

struct LoadErrors {
  int64_t count = 0;
  std::string first_message;
};

// Errors cover the whole run; the rest leaves out the warm-up.
struct LoadReport {
  int64_t messages = 0;  // Answered without an error.
  double messages_per_second = 0;
  double steps_per_second = 0;
  int64_t reply_bytes = 0;  // Of those messages, with `count_bytes`.
  int shared_memory_streams = 0;

  // From sending a message, or at a fixed rate from its tick's scheduled time,
  // to its reply. A tick that was skipped while a reply was late counts with
  // the wait for that reply, so a stall weighs as much as it lasted. Refusals
  // are left out.
  LatencyHistogram latency;
  LatencyHistogram refusal_latency;

  // At a fixed rate: the ticks on the schedule; those of them that were
  // skipped, refused or answered late; and how far behind its schedule the
  // generator itself sent, which is part of `latency`.
  int64_t ticks = 0;
  int64_t missed_deadlines = 0;
  LatencyHistogram send_lag;

  std::map<absl::StatusCode, LoadErrors> errors;
};

// Steps fresh sessions as the C++ client does, and blocks until the run is
// over. Bad options and an unreachable server are errors. What goes wrong later
// is in the report: a stream that breaks sends no more, and replies that are
// still missing `timeout` after the end are DEADLINE_EXCEEDED.
absl::StatusOr<LoadReport> RunLoad(const LoadOptions& options);

}  // namespace reflexd
