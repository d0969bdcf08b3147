// Robots that follow docs/api.md, and three servers, on a network that loses,
// repeats and reorders messages.

#include <algorithm>
#include <cstdlib>
#include <map>

#include "core/formats/json.h"
#include "tests/server/serving_rig.h"

namespace reflexd {
namespace {

constexpr int kFrames = 12;
constexpr int kSimulatedVersions = 3;

// Its action is its last inputs, each plus 100 times the version. So what the
// right action is needs no arithmetic, and a lost or repeated step shows.
Graph TellingPolicy(int version) {
  return Must(ReadJson(absl::StrFormat(
                  R"({"inputs": [{"name": "x", "shape": [1]}], "layers": [
                      {"type": "dense", "out": 1,
                       "parameters": {"weights": [[1]], "bias": [%d]}},
                      {"type": "history", "length": %d}]})",
                  100 * version, kFrames)))
      .graph;
}

class Simulation {
 public:
  // A careless robot sends no token after a missed deadline.
  Simulation(uint64_t seed, bool careless)
      : random_(seed), careless_(careless) {
    for (int number = 1; number <= kSimulatedVersions; ++number) {
      lineup_.active = lineup_.versions[number] =
          Must(Version::Load(TellingPolicy(number), *devices_, {}));
      lineup_.active->set_number(number);
    }
    for (auto& server : servers_) server = NewServer();
    for (size_t i = 0; i < robots_.size(); ++i)
      robots_[i].id = std::to_string(i);
  }

  void Operate() {
    const uint64_t dice = random_.Below(1000);
    if (dice < 200) return Act(robots_[random_.Below(robots_.size())]);
    if (dice < 590) return Carry(requests_, &Simulation::Serve);
    if (dice < 985) return Carry(replies_, &Simulation::Hear);
    if (dice < 992) return Move(robots_[random_.Below(robots_.size())]);
    const size_t server = random_.Below(servers_.size());
    if (dice < 996) return Activate(*servers_[server]);
    if (dice < 999) return Replace(server, /*drain=*/dice < 998);
    Expire();
  }

  std::map<std::string, int64_t> seen;

 private:
  struct Robot {
    std::string id;
    size_t server = 0;
    int64_t connection = 0;
    uint64_t next_number = 0;
    std::string token;  // Empty before an episode.
    bool server_is_current = false;
    std::optional<Row> pending;

    // The plain model: its episode, from the actions that it has accepted.
    uint64_t version = 0;
    std::vector<float> frames;
  };

  struct Packet {
    Robot* robot;
    size_t server;
    int64_t connection;
    Row row;
    std::shared_ptr<PendingStep> answer;
  };

  std::shared_ptr<Stepper> NewServer() {
    return std::make_shared<Stepper>(
        lineup_, StepperContext{clock_, kTtl, quota_, workers_, stopped_});
  }

  bool OneIn(uint64_t count) { return random_.Below(count) == 0; }

  void Act(Robot& robot) {
    if (robot.pending && OneIn(3)) {
      ++seen["missed deadline"];
      robot.pending.reset();
      robot.server_is_current = careless_;
    }
    if (!robot.pending) {
      if (OneIn(30)) robot.token.clear();
      // Few values, so that different steps often look alike.
      robot.pending = {robot.id,
                       {static_cast<float>(random_.Below(5))},
                       robot.next_number++,
                       robot.token.empty(),
                       robot.server_is_current ? "" : robot.token};
    }
    Send(robot);
  }

  void Send(Robot& robot) {
    requests_.push_back(
        {&robot, robot.server, robot.connection, *robot.pending});
  }

  void Carry(std::vector<Packet>& flying, void (Simulation::*arrive)(Packet)) {
    if (flying.empty()) return;
    std::swap(flying[random_.Below(flying.size())], flying.back());
    const Packet packet = flying.back();
    if (!OneIn(8)) flying.pop_back();  // Or else it comes again.
    if (!OneIn(10)) (this->*arrive)(packet);
  }

  void Serve(Packet packet) {
    packet.answer = StepOn(*servers_[packet.server], {packet.row});
    replies_.push_back(std::move(packet));
  }

  void Hear(Packet packet) {
    Robot& robot = *packet.robot;
    if (packet.connection != robot.connection || !robot.pending ||
        packet.row.step != robot.pending->step) {
      return;
    }
    const Refusal& refusal = packet.answer->job.refusal;
    if (refusal.status.ok()) return Accept(robot, *packet.answer);
    if (refusal.expected_step > packet.row.step) {
      ++seen["behind"];  // It ran in another form, whose reply is lost.
      robot.pending.reset();
      robot.server_is_current = false;
      return;
    }
    ++seen[refusal.expected_step ? "stale copy" : "lost session"];
    robot.pending->state = robot.token;
    Send(robot);
  }

  void Accept(Robot& robot, const PendingStep& answer) {
    const Row asked = *std::exchange(robot.pending, std::nullopt);
    const StepRow& row = answer.job.rows[0];
    if (asked.reset) {
      robot.version = row.version->number();
      robot.frames.assign(kFrames, 0);
    }
    robot.frames.erase(robot.frames.begin());
    robot.frames.push_back(asked.input[0] +
                           100 * static_cast<float>(robot.version));
    const bool right = answer.action() == robot.frames &&
                       row.started == asked.reset &&
                       row.version->number() == robot.version;
    ++seen[!right       ? "wrong action"
           : row.runs() ? "action"
                        : "action of a retry"];
    robot.token = answer.job.states[0];
    robot.server_is_current = true;
  }

  // What it sent before may still arrive.
  void Move(Robot& robot) {
    robot.server = random_.Below(servers_.size());
    ++robot.connection;
    robot.server_is_current = false;
  }

  void Activate(Stepper& server) {
    lineup_.active = lineup_.versions[1 + random_.Below(kSimulatedVersions)];
    server.model().Publish(lineup_);
  }

  void Replace(size_t server, bool drain) {
    const auto old = std::exchange(servers_[server], NewServer());
    if (drain) {
      const SessionPage page =
          Must(old->List(0, robots_.size(), /*with_state=*/true));
      seen["drained session"] +=
          Must(servers_[random_.Below(servers_.size())]->Restore(page.sessions,
                                                                 false));
    }
    std::erase_if(requests_,
                  [&](const Packet& p) { return p.server == server; });
    for (Robot& robot : robots_) {
      if (robot.server == server) Move(robot);
    }
  }

  // No message is on its way for as long as a session lasts.
  void Expire() {
    requests_.clear();
    replies_.clear();
    clock_.Advance(2 * kTtl);
  }

  static constexpr std::chrono::minutes kTtl{10};

  Random random_;
  const bool careless_;
  FakeClock clock_;
  std::atomic<bool> stopped_ = false;
  // Exactly enough, so that a leak shows.
  SessionQuota quota_{{.sessions = 6 * 4, .bytes = 1 << 20}};
  std::unique_ptr<Devices> devices_ =
      Must(Devices::Open(DeviceChoice::kCpu, 1));
  StepWorkers workers_{1};
  Lineup lineup_{.name = "m"};
  std::array<std::shared_ptr<Stepper>, 3> servers_;
  std::array<Robot, 6> robots_;
  std::vector<Packet> requests_;
  std::vector<Packet> replies_;
};

TEST(Simulation, NoRobotGetsAWrongAction) {
  const char* asked = std::getenv("REFLEXD_SIMULATED_OPERATIONS");
  const int64_t operations = asked == nullptr ? 100'000 : std::atoll(asked);
  Simulation simulation(/*seed=*/operations, /*careless=*/false);
  for (int64_t i = 0; i < operations; ++i) simulation.Operate();
  EXPECT_FALSE(simulation.seen.contains("wrong action"));
  for (const char* event :
       {"action", "action of a retry", "behind", "drained session",
        "lost session", "missed deadline", "stale copy"}) {
    EXPECT_GT(simulation.seen[event], 0) << event;
  }
  for (const auto& [event, count] : simulation.seen)
    absl::PrintF("%s: %d\n", event, count);
}

TEST(Simulation, NoticesARobotThatIgnoresTheRuleForDeadlines) {
  Simulation simulation(/*seed=*/1, /*careless=*/true);
  for (int i = 0; i < 10'000; ++i) simulation.Operate();
  EXPECT_GT(simulation.seen["wrong action"], 0);
}

}  // namespace
}  // namespace reflexd
