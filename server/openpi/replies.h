#pragma once

// The msgpack that the server sends.

#include <string>

#include "server/models/model.h"
#include "server/sessions/step_result.h"

namespace reflexd::openpi {

// Which of a version's outputs is sent as "actions", and in what shape.
struct ActionLayout {
  // Refuses a version whose actions or guards the protocol cannot carry.
  static absl::StatusOr<ActionLayout> Of(const ModelSnapshot& snapshot,
                                         const Version& version);

  size_t port = 0;
  Shape
      shape;  // Its first axis is time. It may leave the port's last rows out.
};

// The first message: the active version's "reflexd.openpi_metadata", or else a
// description of it.
absl::StatusOr<std::string> PackMetadata(const ModelSnapshot& snapshot);
// The first message where there is no model to describe.
std::string PackErrorMetadata(const absl::Status& error);

// The reply to a step of one session that took `time`.
std::string PackActions(const StepResult& result, const ActionLayout& layout,
                        Duration time);

}  // namespace reflexd::openpi
