#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "server/sessions/step_endpoint.h"

namespace reflexd::openpi {

struct Reply {
  std::string bytes;
  bool is_text = false;
};

// What one connection says in openpi's protocol, without its socket. It is one
// session of one model. One thread at a time may use it, and none from Answer
// until that has answered.
class Conversation {
 public:
  using Answered = std::function<void(absl::StatusOr<Reply>)>;

  // `path` is "/MODEL", or "/" for the only one. `channel` is as StepRequest's.
  Conversation(Dispatcher& dispatcher, Caller caller, absl::string_view path,
               uint64_t channel);
  ~Conversation();

  // The server's first message. openpi's client cannot show an error that comes
  // in its place, so the first Answer repeats any that this has.
  std::string Greeting();

  // Calls `then` once, on any thread. `message` must last until then. After an
  // error, the protocol ends the connection.
  void Answer(absl::string_view message, Receiver& receiver, Answered then);

  // Frees what it keeps from one message to the next.
  void FreeBuffers();
  // Closes the session, and calls `then` on any thread.
  void Close(std::function<void()> then);

 private:
  struct Buffers;

  // These two call `then_` unless they fail.
  absl::Status Handle(absl::string_view message, Receiver& receiver);
  absl::Status Infer(Receiver& receiver);
  absl::Status ReadInputs(const ModelSnapshot& snapshot);
  // Whether the message names another RoboArena session than the one whose
  // state this holds.
  bool NamesOtherSession() const;
  absl::StatusOr<Reply> ReplyToStep();
  void Finish(absl::StatusOr<Reply> reply);

  const StepEndpoint endpoint_;
  const Caller caller_;
  absl::StatusOr<std::string> model_;
  const uint64_t channel_;
  const std::string session_;
  const uint64_t noise_key_;
  std::unique_ptr<Buffers> buffers_;

  bool starts_episode_ = true;  // At its next step.
  bool has_submitted_ = false;
  // Of its last step.
  uint32_t mark_ = 0;
  std::weak_ptr<Version> recurrent_version_;
  std::optional<Fingerprint> state_owner_;  // The session_id, if it left state.

  // Of the message in progress.
  TimePoint began_;
  std::shared_ptr<const ModelSnapshot> snapshot_;
  VersionPtr read_for_;
  Answered then_;
};

}  // namespace reflexd::openpi
