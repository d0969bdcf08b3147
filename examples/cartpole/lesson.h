#pragma once

#include <string>
#include <utility>

#include "reflex/v1/training.pb.h"
#include "reflexd/client.h"

namespace cartpole {

// A job on the server that teaches a served policy the expert's runs, and
// publishes a version every so often.
class Lesson {
 public:
  static absl::StatusOr<Lesson> Start(const reflexd::client::Client& client,
                                      const std::string& model);

  absl::Status Refresh();
  const reflex::v1::Job& job() const { return job_; }

  // Writes the active version as a JSON description.
  absl::Status Save(const std::string& path) const;

 private:
  explicit Lesson(reflexd::client::Client client)
      : client_(std::move(client)) {}

  reflexd::client::Client client_;
  reflex::v1::Job job_;
};

}  // namespace cartpole
