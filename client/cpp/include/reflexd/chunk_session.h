#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "reflexd/client.h"

namespace reflexd::client {

struct ChunkOptions {
  // A new chunk fades in over what is left of the one before it.
  bool blend = true;
  // For each request for a chunk. It includes any reconnecting.
  std::chrono::nanoseconds timeout = std::chrono::seconds(5);
  // These three are as in SessionOptions.
  uint64_t version = 0;
  std::vector<std::string> joints;
  std::optional<uint64_t> seed;
  // The output that is the chunk, if the model has several and marks none.
  std::string output;
};

// As of the latest step.
struct ChunkInfo {
  int64_t tick = 0;          // An episode's first is 0.
  int64_t actions_left = 0;  // For further ticks.
  // Of the slowest of the episode's last 16 replies.
  std::chrono::duration<double> delay{0};
  uint64_t version = 0;  // Of the newest chunk.
  bool clamped = false;  // A guard changed the action here, after the server.
};

// One robot's run of a model that plans many ticks at once: [horizon, ...]. It
// gives one action a tick, and asks for the next chunk on a thread of its own.
// It cannot report outcomes: a report describes one reply, and this plays parts
// and blends of several. Not thread-safe. Steps allocate.
class ChunkSession {
 public:
  // `rate` is the ticks in a second. Nothing is for a simulator, whose time
  // stands still: each step is then one tick, and waits if no action is left.
  ChunkSession(const Client& client, std::string model, std::string id,
               std::optional<double> rate, const ChunkOptions& options = {});
  ChunkSession(ChunkSession&&) noexcept;
  ChunkSession& operator=(ChunkSession&&) noexcept;
  ~ChunkSession();  // Does not wait for the server.

  // Takes this tick's observation, and returns this tick's action, which stays
  // valid until the next step. Only an episode's first step waits. If no action
  // is left, it returns DEADLINE_EXCEEDED or the server's refusal; keep
  // stepping, and actions resume with the next chunk.
  absl::StatusOr<absl::Span<const float>> Step(
      absl::Span<const float> observation);
  // The same for pixels, or for a model with several inputs.
  absl::StatusOr<absl::Span<const float>> StepInputs(
      const std::vector<Input>& inputs);

  // The next step starts a new episode, and waits for its first chunk.
  void Reset();
  // Frees the session on the server. A later step starts a new episode.
  absl::Status Close();

  ChunkInfo info() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace reflexd::client
