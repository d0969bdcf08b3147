#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "server/access/roles.h"
#include "server/sessions/dispatcher.h"

namespace reflexd {

// What robots can do, whatever protocol they speak. It checks the caller's
// role, finds the model, and holds the caller to its own sessions and to its
// share of the limits. A door only translates messages to and from this.
// Thread-safe, and cheap to copy.
class StepEndpoint {
 public:
  struct CloseRequest {
    absl::string_view model;
    std::vector<absl::string_view> sessions;
    // The rest is as in reflex.v1.CloseSessionsRequest.
    std::optional<absl::string_view> owner;
    absl::Span<const uint32_t> marks;
    std::vector<absl::string_view> joints;
    absl::Span<const Report> reports;
    bool explore = false;
  };
  using Closed = std::function<void(absl::StatusOr<Stepper::Closed>)>;

  explicit StepEndpoint(Dispatcher& dispatcher) : dispatcher_(dispatcher) {}

  // For a door that needs the model's ports or settings to read a request.
  absl::StatusOr<std::shared_ptr<const ModelSnapshot>> Find(
      const Caller& caller, absl::string_view model) const;

  // Sets the request's owner, reserves its reply, and then does as
  // Stepper::Submit. `caller` must last until the job is done.
  void Step(const Caller& caller, absl::string_view model, StepJob& job,
            Receiver& receiver) const;

  // As EvaluationQueue::Submit, for an evaluation of what Find gave.
  absl::Status Evaluate(const Caller& caller, const Evaluation& evaluation,
                        TimePoint deadline, Receiver& receiver,
                        std::function<bool()> run) const;

  // Calls `then` once, on any thread, with how many sessions were open. What
  // the arguments point to must last until then.
  void Close(const Caller& caller, CloseRequest request, Closed then) const;

 private:
  absl::StatusOr<std::shared_ptr<Stepper>> StepperFor(
      const Caller& caller, absl::string_view model) const;
  void CloseAll(absl::string_view owner,
                std::vector<std::shared_ptr<Stepper>> steppers,
                Closed then) const;

  Dispatcher& dispatcher_;
};

}  // namespace reflexd
