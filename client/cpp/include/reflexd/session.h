#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "reflexd/client.h"

namespace reflex::v1 {
class ChunkTerms;
}  // namespace reflex::v1

namespace reflexd::client {

using Deadline = std::chrono::steady_clock::time_point;

struct SessionOptions {
  // For a step that is given no deadline. It includes any reconnecting.
  std::chrono::nanoseconds timeout = std::chrono::seconds(5);
  // 0 means the version that is active at each reset.
  uint64_t version = 0;
  // For a VectorSession: a refused row leaves the others to go on. Its outputs
  // are NaN, and its RowInfo says why.
  bool partial = false;
  // The robot's own order of joints. Each port whose elements have these names
  // takes or returns them in this order.
  std::vector<std::string> joints;
  // Samples the actions, with the newest weights of a job that learns from
  // rewards, or else with the version's own noise.
  bool explore = false;
  // The robots are not real, so such a job may hold a step back for up to half
  // of its time.
  bool simulated = false;
  // The same seed and ids give the same noise. Unset, it is random.
  std::optional<uint64_t> seed;
};

// What came of a robot's last step.
struct Outcome {
  float reward = 0;
  // The task ended, or a limit of time did. The next step starts an episode.
  bool terminated = false;
  bool truncated = false;
  std::vector<Input> final_observation;  // Optional, if the episode ends.
  absl::Span<const float> executed;  // The action, if another was carried out.
};

// The same with an entry or a row for each robot. All but `rewards` may be
// empty.
struct Outcomes {
  absl::Span<const float> rewards;
  absl::Span<const uint8_t> terminated;
  absl::Span<const uint8_t> truncated;
  std::vector<Input> final_observations;  // Only rows that end are read.
  absl::Span<const float> executed;
};

// One robot's part in the last step that succeeded.
struct RowInfo {
  absl::Status status;  // An error only with SessionOptions::partial.
  uint64_t step = 0;
  uint64_t version = 0;
  uint64_t revision = 0;
  bool started = false;  // It ran from the initial state.
  // 0, or the sum of the reflex::v1::Guard values of the guards that changed
  // its input or its action.
  uint32_t clamped = 0;
};

// Several robots that are stepped in one message, each with a session of its
// own. It starts new episodes, whatever the server holds under these ids.
//
// A step that returns an error has not happened: each robot's state is the
// result of just those observations that it got an action for, whatever became
// of the connection or the server. So after any error, simply step again.
//
// Not thread-safe. Steps run on the caller's thread; the Client has one that
// connects.
class VectorSession {
 public:
  VectorSession(const Client& client, std::string model,
                std::vector<std::string> ids,
                const SessionOptions& options = {});
  VectorSession(VectorSession&&) noexcept;
  VectorSession& operator=(VectorSession&&) noexcept;
  ~VectorSession();  // Does not wait. The server keeps the sessions for a time.

  // Takes a row for each robot, and returns the rows of the model's first
  // output. They stay valid until a later step succeeds. DEADLINE_EXCEEDED
  // means that the server was slow, frozen or out of reach; any other error is
  // its refusal.
  absl::StatusOr<absl::Span<const float>> Step(
      absl::Span<const float> observations,
      std::optional<Deadline> deadline = std::nullopt);
  // The same for pixels, or for a model with several inputs.
  absl::StatusOr<absl::Span<const float>> StepInputs(
      const std::vector<Input>& inputs,
      std::optional<Deadline> deadline = std::nullopt);

  // A step in two halves, for real-time loops. Neither half blocks, and on
  // shared memory neither allocates after the first step, unless the server
  // refuses a step or has to be reached anew. Send copies the observations, and
  // gives up a step that is still under way.
  void Send(absl::Span<const float> observations,
            std::optional<Deadline> deadline = std::nullopt);
  void SendInputs(const std::vector<Input>& inputs,
                  std::optional<Deadline> deadline = std::nullopt);
  // Nothing while the step is under way, and then once what Step would return.
  // Connecting and resending happen in here, so call it often.
  std::optional<absl::StatusOr<absl::Span<const float>>> Poll();

  // Describes the last step that succeeded, once. It does not wait: the report
  // goes with the next step, or with Close. A refused one changes nothing.
  absl::Status Report(const Outcomes& outcomes);

  // The next step that succeeds starts a new episode. These do not wait.
  void Reset();
  void Reset(size_t row);  // Throws std::out_of_range, as `info` does.

  // Frees the sessions on the server. A later step starts new episodes.
  absl::Status Close();

  size_t size() const;
  // Every output of the last step that succeeded.
  const std::vector<Output>& outputs() const;
  const RowInfo& info(size_t row) const;
  // Whether the last step went through shared memory.
  bool uses_shared_memory() const;
  // Sent as `reflex-session`, so that a proxy keeps the robots on one replica.
  // It is the first id.
  const std::string& routing_key() const;

 private:
  friend class ChunkSession;

  // Makes every step ask for `output` as a chunk. Empty means the action.
  void AskForChunks(const std::string& output);
  // Of the step that has just succeeded. Null if its reply has none.
  const reflex::v1::ChunkTerms* chunk_terms() const;

  class Impl;
  std::unique_ptr<Impl> impl_;
};

// One robot. See VectorSession for what it promises.
class Session {
 public:
  Session(const Client& client, std::string model, std::string id,
          const SessionOptions& options = {});

  absl::StatusOr<absl::Span<const float>> Step(
      absl::Span<const float> observation,
      std::optional<Deadline> deadline = std::nullopt) {
    return rows_.Step(observation, deadline);
  }
  absl::StatusOr<absl::Span<const float>> StepInputs(
      const std::vector<Input>& inputs,
      std::optional<Deadline> deadline = std::nullopt) {
    return rows_.StepInputs(inputs, deadline);
  }
  void Send(absl::Span<const float> observation,
            std::optional<Deadline> deadline = std::nullopt) {
    rows_.Send(observation, deadline);
  }
  void SendInputs(const std::vector<Input>& inputs,
                  std::optional<Deadline> deadline = std::nullopt) {
    rows_.SendInputs(inputs, deadline);
  }
  std::optional<absl::StatusOr<absl::Span<const float>>> Poll() {
    return rows_.Poll();
  }
  absl::Status Report(const Outcome& outcome);
  void Reset() { rows_.Reset(); }
  absl::Status Close() { return rows_.Close(); }

  const std::vector<Output>& outputs() const { return rows_.outputs(); }
  const RowInfo& info() const { return rows_.info(0); }
  bool uses_shared_memory() const { return rows_.uses_shared_memory(); }

 private:
  VectorSession rows_;
};

}  // namespace reflexd::client
