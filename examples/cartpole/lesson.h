#pragma once

#include <memory>
#include <string>

#include "client/cpp/call.h"
#include "reflex/v1/training.pb.h"

namespace cartpole {

// A job on the server that teaches a served policy the expert's runs, and
// publishes a version every so often.
class Lesson {
 public:
  static absl::StatusOr<Lesson> Start(const std::string& address,
                                      const std::string& model);

  absl::Status Refresh();
  const reflex::v1::Job& job() const { return job_; }

  // Writes the active version as a JSON description.
  absl::Status Save(const std::string& path) const;

 private:
  template <typename Reply>
  absl::StatusOr<Reply> Ask(const google::protobuf::Message& request) const;

  std::unique_ptr<reflexd::client::Link> link_;
  reflex::v1::Job job_;
};

}  // namespace cartpole
