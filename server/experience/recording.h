#pragma once

#include <cstdint>
#include <deque>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "server/experience/experience_log.h"
#include "server/sessions/recorded_ports.h"

namespace reflexd {

struct StepSelection {
  std::vector<std::string> sessions;  // Ids, of any owner. Empty for all.
  // Steps from `since` to before `until`, as UnixNanos gives them.
  int64_t since = 0;
  int64_t until = std::numeric_limits<int64_t>::max();
};

// A step that a robot used. Its values belong to its Recording, and are in its
// version's order of joints.
struct RecordedStep {
  int64_t time = 0;  // When it was answered. It orders one replica's steps.
  uint64_t step = 0;
  uint64_t version = 0;
  uint64_t revision = 0;
  bool started = false;  // As in its reply.
  bool gap = false;      // Steps before it are missing.
  GuardSet clamped = 0;
  bool explored = false;
  std::optional<uint64_t> step_key;  // Unless no noise could enter it.
  // Each port in turn: as the robot sent them, and as it got them.
  absl::Span<const float> inputs;
  absl::Span<const float> outputs;
  // The state that it ran from. It is empty if that is the initial one, or the
  // one that the step before it in its RecordedSession left.
  absl::Span<const float> state;

  bool reported = false;  // Otherwise the rest is zero or empty.
  bool terminated = false;
  bool truncated = false;
  float reward = 0;
  uint32_t executed_port = 0;
  // These two are empty unless the report had them.
  absl::Span<const float> executed;
  absl::Span<const float> final_observation;
};

struct RecordedSession {
  std::string owner;
  std::string id;
  std::vector<RecordedStep>
      steps;  // In the order in which the robot used them.
};

// Some of a model's steps, each once, and without those that their robots gave
// up on. It may be moved.
struct Recording {
  // Of the latest step. Steps with other ports are left out.
  RecordedPorts ports;
  std::vector<RecordedSession> sessions;  // In the order of their first steps.
  std::vector<std::string> notices;       // Of what is missing, and why.
  std::deque<std::vector<float>> values;  // What the steps point into.
};

// Reads recordings from the log. Thread-safe, and slow.
class Recordings {
 public:
  // All must outlive it.
  Recordings(ExperienceLog& log, Catalog& catalog, Dispatcher& dispatcher,
             Store& store)
      : log_(log), catalog_(catalog), dispatcher_(dispatcher), store_(store) {}

  // It has every selected step that any replica answered before the call, and
  // perhaps none. `share` grows by its memory.
  absl::StatusOr<Recording> Read(const std::string& model,
                                 const StepSelection& selection,
                                 MemoryBudget::Share& share) const;

 private:
  ExperienceLog& log_;
  Catalog& catalog_;
  Dispatcher& dispatcher_;
  Store& store_;
};

}  // namespace reflexd
