#pragma once

// Steps to the blocks of a log and back. reflex/stored/experience.proto has the
// format.

#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "server/sessions/gathered_steps.h"
#include "server/store/log_block.h"

namespace reflexd {

// What blocks of steps can be selected by.
uint32_t BlockKeyOf(absl::string_view session);

// Passes `write` blocks of a size that is quick to compress and to read.
void EncodeSteps(const GatheredSteps& gathered,
                 absl::FunctionRef<void(const LogBlock&)> write);

// A run as it comes back from a block. It may be moved.
struct LoggedRun {
  RunHead head;
  std::shared_ptr<const RecordedPorts> ports;
  std::vector<RunStep> steps;
  std::vector<RunEvent> events;
  std::vector<float> values;  // What the others point into.
};

// Gives the runs of the sessions that `is_wanted`. A block that makes no sense
// is DATA_LOSS, and a later release's format is FAILED_PRECONDITION.
absl::StatusOr<std::vector<LoggedRun>> DecodeSteps(
    const LogBlock& block,
    absl::FunctionRef<bool(absl::string_view session)> is_wanted);

}  // namespace reflexd
