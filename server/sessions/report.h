#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "server/models/inputs.h"

namespace reflexd {

// An episode as its robot saw it, from its reset to its end.
struct Episode {
  double total_reward = 0;
  uint64_t steps = 0;
  bool mixed = false;  // More than one version ran it.
};

// A reflex.v1.Report, borrowed from its message and not yet checked.
struct Report {
  // Each is as long as the message has rows, so many would be slow to read.
  static constexpr size_t kMaxInAMessage = 64;

  absl::Span<const uint64_t> steps;
  absl::Span<const uint64_t> versions;
  absl::Span<const float> rewards;
  absl::Span<const bool> terminated;
  absl::Span<const bool> truncated;
  std::vector<InputTensor> final_observations;
  std::optional<InputTensor> executed;
  std::vector<std::pair<uint32_t, Episode>> episodes;  // With their rows.
};

// What a message says of some robots' last steps.
struct ReportedRows {
  absl::string_view owner;
  absl::Span<const absl::string_view> sessions;
  absl::Span<const uint32_t> marks;  // Empty, or one for each session.
  absl::Span<const absl::string_view> joints;
  absl::Span<const Report> reports;
  bool explore = false;
};

// What came of one robot's step.
struct Outcome {
  absl::string_view owner;
  absl::string_view session;
  uint32_t row = 0;  // Of the message that brought it.
  uint64_t step = 0;
  uint32_t mark = 0;  // Of that step's reply; 0 if the robot sends none.
  uint64_t version = 0;
  float reward = 0;
  bool terminated = false;
  bool truncated = false;
  // These two are in the version's order of joints, and empty if not given. The
  // first has each input port in turn.
  absl::Span<const float> final_observation;
  absl::Span<const float> executed;
  size_t executed_port = 0;
  std::optional<Episode> episode;  // That it ends, if the robot saw it start.
  bool explored = false;  // Then it says nothing of how good a version is.
  // Its step did not run here, or its session has closed since, so nothing here
  // can tell whether it has been counted before.
  bool may_be_copy = false;
  uint32_t fingerprint = 0;  // The same for a copy, and never 0.
};

}  // namespace reflexd
