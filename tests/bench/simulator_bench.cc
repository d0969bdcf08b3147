// Feeds a learning job from compiled environments, through the C++ client. It
// takes its options as one JSON object. Every "interval" steps it has the job
// publish a held version, and at its end it prints those as JSON.

#include <iostream>
#include <nlohmann/json.hpp>

#include "reflex/v1/training.pb.h"
#include "reflexd/session.h"
#include "tests/support/environments.h"

namespace {

namespace api = ::reflex::v1;
namespace client = ::reflexd::client;
using Json = nlohmann::json;
using Clock = std::chrono::steady_clock;

double SecondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

template <typename Environment>
class Simulator {
 public:
  Simulator(size_t robots, uint64_t seed)
      : random_(seed),
        environments_(robots),
        rewards_(robots),
        terminated_(robots, 1),
        truncated_(robots) {}

  absl::Status Step(client::VectorSession& policy) {
    for (size_t i = 0; i < environments_.size(); ++i) {
      if (terminated_[i] != 0 || truncated_[i] != 0)
        environments_[i].Reset(random_);
    }
    const auto actions = policy.Step(Observe());
    if (!actions.ok()) return actions.status();
    const Clock::time_point start = Clock::now();
    for (size_t i = 0; i < environments_.size(); ++i) {
      const auto outcome = environments_[i].Step(actions->subspan(i, 1));
      rewards_[i] = outcome.reward;
      terminated_[i] = outcome.terminated;
      truncated_[i] = outcome.truncated;
    }
    seconds_ += SecondsSince(start);
    return policy.Report({.rewards = rewards_,
                          .terminated = terminated_,
                          .truncated = truncated_,
                          .final_observations = {{.values = Observe()}}});
  }

  // Spent on the physics.
  double seconds() const { return seconds_; }

 private:
  absl::Span<const float> Observe() {
    seen_.clear();
    for (const Environment& environment : environments_) {
      for (const float value : environment.Observe()) seen_.push_back(value);
    }
    return seen_;
  }

  reflexd::Random random_;
  std::vector<Environment> environments_;
  std::vector<float> seen_;
  std::vector<float> rewards_;
  std::vector<uint8_t> terminated_;
  std::vector<uint8_t> truncated_;
  double seconds_ = 0;
};

template <typename Environment>
Json Feed(const Json& asked) {
  const Clock::time_point start = Clock::now();
  const client::Client server =
      client::Client::Connect({.server = asked.at("server")}).value();
  api::GetJobRequest get;
  get.set_job(asked.at("job").get<std::string>());
  const api::Job job = server.Unary<api::Job>(get).value();
  api::PublishJobRequest publish;
  publish.set_job(job.id());
  publish.set_hold(true);

  const size_t robots = asked.at("robots");
  const uint64_t seed = asked.at("seed");
  const uint64_t interval = asked.value("interval", job.total_steps());
  std::vector<std::string> ids;
  for (size_t i = 0; i < robots; ++i) ids.push_back(std::to_string(i));
  client::VectorSession policy(server, job.model(), ids,
                               {.timeout = std::chrono::minutes(2),
                                .explore = true,
                                .simulated = true,
                                .seed = seed});
  Simulator<Environment> simulator(robots, seed);
  Json points = Json::array();
  for (uint64_t steps = 0; steps < job.total_steps(); steps += robots) {
    if (steps / interval > points.size()) {
      const auto made = server.Unary<api::PublishJobResponse>(publish).value();
      points.push_back({{"steps", steps},
                        {"version", made.publication().version()},
                        {"wall", SecondsSince(start)},
                        {"environment", simulator.seconds()}});
    }
    if (const absl::Status status = simulator.Step(policy); !status.ok())
      throw std::runtime_error(status.ToString());
  }
  policy.Close().IgnoreError();
  return {{"points", points}, {"environment", simulator.seconds()}};
}

}  // namespace

int main(int argc, char** argv) {
  const Json asked = Json::parse(argc == 2 ? argv[1] : "");
  std::cout << (asked.at("environment") == "CartPole-v1"
                    ? Feed<reflexd::gym::CartPole>(asked)
                    : Feed<reflexd::gym::Pendulum>(asked));
}
