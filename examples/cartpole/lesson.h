#pragma once

#include <atomic>
#include <future>
#include <string>
#include <utility>

#include "reflex/v1/training.pb.h"
#include "reflexd/client.h"

namespace cartpole {

// A job on the server that improves a served policy. Start it once.
class Lesson {
 public:
  Lesson(reflexd::client::Client client, std::string model)
      : client_(std::move(client)), model_(std::move(model)) {}
  ~Lesson();
  Lesson(const Lesson&) = delete;
  Lesson& operator=(const Lesson&) = delete;

  // From the rewards of simulated carts, which practise on a thread.
  absl::Status StartFromRewards();
  // From an expert's runs. It publishes a version every so often.
  absl::Status StartFromExpert();

  absl::Status Refresh();
  bool has_started() const { return !job_.id().empty(); }
  bool has_ended() const {
    return has_started() && job_.state() != reflex::v1::JOB_STATE_RUNNING;
  }
  // How it is going, in a sentence.
  std::string News() const;

 private:
  const reflexd::client::Client client_;
  const std::string model_;
  reflex::v1::Job job_;
  std::atomic<bool> stop_ = false;
  std::future<absl::Status> practice_;
};

// Writes the active version as a JSON description.
absl::Status SavePolicy(const reflexd::client::Client& client,
                        const std::string& model, const std::string& path);

}  // namespace cartpole
