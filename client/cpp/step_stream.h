#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>

#include "client/cpp/wire.h"
#include "reflex/v1/inference.pb.h"

namespace reflexd::client {

// A StreamSteps call that is opened again when it breaks or stalls. It pairs
// replies with requests, and knows nothing of sessions. For one thread.
class StepStream {
 public:
  StepStream(std::shared_ptr<Transport> transport, std::string routing_key);

  // Sends `request` once, with its timeout filled in, and reads its reply.
  //   UNAVAILABLE        The call broke. The next goes to any replica.
  //   DEADLINE_EXCEEDED  If a reply comes later, it is dropped.
  // After either, the request may or may not have run. Other errors are
  // refusals of the call or of the whole request.
  absl::Status Exchange(reflex::v1::EvaluateStepRequest& request,
                        reflex::v1::EvaluateStepResponse& reply,
                        Deadline deadline);

  // Ends the call, if there is one.
  void Drop();

 private:
  bool broken() const { return wire_->write_failed() || wire_->read_failed(); }
  // Handles one event. False at `limit`.
  bool Advance(Deadline limit);
  absl::Status OnSilence(Deadline deadline);
  absl::Status OnEnd(const absl::Status& status);
  absl::Status Missed() const;

  const std::shared_ptr<Transport> transport_;
  const std::string routing_key_;
  std::shared_ptr<const Link> link_;  // Of `wire_`, or the first waited for.
  std::optional<Wire> wire_;
  bool has_answered_ = false;  // Whether this call has ever brought a reply.
  int unanswered_ = 0;
  // When a call that has missed a deadline, and is silent since, is given up.
  Deadline stalled_at_ = Deadline::max();

  // Since the last reply.
  int failures_ = 0;
  Deadline reopen_at_;
  absl::Status last_failure_;
};

}  // namespace reflexd::client
