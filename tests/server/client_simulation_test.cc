// The C++ client's own rules against real handlers: robots that log their steps
// and send them again to any server, and robots on shared memory, while servers
// crash and change their versions and statistics apart from each other.

#include <cstdlib>
#include <deque>
#include <map>

#include "client/cpp/episodes.h"
#include "core/formats/json.h"
#include "server/services/services.h"
#include "tests/fuzz/shared_memory_rig.h"
#include "tests/server/serving_rig.h"

namespace reflexd {
namespace {

using fuzz::SharedMemoryRig;
using reflex::v1::EvaluateStepRequest;
using reflex::v1::EvaluateStepResponse;
using shared_memory::ClientEnd;

constexpr int kRemembered = 24;
constexpr int kRowsOfARobot = 3;
constexpr int kRevisions = 4;

// Its action is its last inputs, each less ten times the revision that it ran
// with, plus 100 times the version.
Graph RevisedPolicy(int version, int revision) {
  return Must(ReadJson(absl::StrFormat(
                  R"({"inputs": [{"name": "x", "shape": [1]}], "layers": [
                      {"type": "standardize",
                       "parameters": {"mean": [%d], "precision": [1]}},
                      {"type": "dense", "out": 1,
                       "parameters": {"weights": [[1]], "bias": [%d]}},
                      {"type": "history", "length": %d}]})",
                  10 * revision, 100 * version, kRemembered)))
      .graph;
}

class ClientSimulation {
 public:
  // With `takes_late_replies`, robots break a rule, which a run must notice.
  ClientSimulation(uint64_t seed, bool takes_late_replies)
      : random_(seed), takes_late_replies_(takes_late_replies) {
    for (Server& server : servers_) {
      for (const int number : {1, 2}) {
        server.snapshot.active = server.snapshot.versions[number] =
            Must(Version::Load(RevisedPolicy(number, 0), *devices_, {}));
        server.snapshot.active->set_number(number);
      }
      Restart(server);
    }
    for (int i = 0; i < 6; ++i) {
      Robot& robot = robots_.emplace_back();
      robot.server = &servers_[i % servers_.size()];
      robot.is_local = i < 2;
      robot.request.set_model("m");
      robot.request.set_partial(true);
      robot.request.add_inputs()->mutable_values()->Resize(kRowsOfARobot, 0);
      for (int row = 0; row < kRowsOfARobot; ++row)
        robot.request.add_sessions(absl::StrFormat("%d-%d", i, row));
    }
  }

  void Operate() {
    const int64_t dice = random_.Below(1000);
    Robot& robot = robots_[random_.Below(std::ssize(robots_))];
    Server& server = servers_[random_.Below(std::ssize(servers_))];
    if (dice < 200) return Act(robot);
    if (dice < 400) return UseSharedMemory(robots_[random_.Below(2)]);
    if (dice < 700) return Carry(requests_, &ClientSimulation::Serve);
    if (dice < 995) return Carry(replies_, &ClientSimulation::Hear);
    if (dice < 997) return Restart(server);
    const int number = 1 + static_cast<int>(random_.Below(2));
    const VersionPtr& version = server.snapshot.versions[number];
    if (dice < 999) {
      const int revision = static_cast<int>(random_.Below(kRevisions));
      return version->set_revision(std::make_shared<const Revision>(
          revision, RevisedPolicy(number, revision)));
    }
    server.snapshot.active = version;
    server.process->dispatcher.Publish(server.snapshot);
  }

  std::map<std::string, int64_t> seen;

 private:
  struct Process {
    Process(const Clock& clock, SharedMemoryRig& rig)
        : dispatcher({.session_limit = {100, 1 << 20}}, clock) {
      AddInferenceService(router, dispatcher);
      context.emplace(rig.ContextFor(router));
      network = rig.Connect(*context, 64 << 10);
    }

    Dispatcher dispatcher;
    Router router;
    std::optional<SharedCallContext> context;
    SharedMemoryRig::Ends network;  // Hands it the messages of the network.
  };

  struct Server {
    ModelSnapshot snapshot{.name = "m"};
    std::unique_ptr<Process> process;
  };

  // The plain model of a row: its episode, from the steps that count.
  struct Truth {
    bool starts = true;
    uint64_t version = 0;
    std::vector<float> frames;
  };

  struct Robot {
    Server* server = nullptr;
    bool is_local = false;
    SharedMemoryRig::Ends shared;
    client::Episodes episodes{kRowsOfARobot};
    EvaluateStepRequest request;
    bool is_stepping = false;
    int64_t exchange = 0;
    std::array<Truth, kRowsOfARobot> truths;
  };

  struct Packet {
    Robot* robot;
    Server* server;
    int64_t exchange;
    std::string message;
  };

  bool OneIn(int64_t count) { return random_.Below(count) == 0; }

  void Restart(Server& server) {
    ++seen["crash"];
    for (Robot& robot : robots_) {
      if (robot.server == &server) robot.shared.server.reset();
    }
    server.process.reset();
    server.process = std::make_unique<Process>(clock_, rig_);
    server.process->dispatcher.Publish(server.snapshot);
  }

  void Act(Robot& robot) {
    if (robot.is_stepping && !OneIn(6)) {
      if (robot.is_local) return;
      ++seen["resent step"];  // As behind a balancer that knows no sessions.
      return Send(robot, OneIn(3) ? servers_[random_.Below(3)] : *robot.server);
    }
    if (robot.is_stepping) {
      ++seen["missed deadline"];
      robot.episodes.Abandon();
    }
    for (int row = 0; row < kRowsOfARobot; ++row) {
      if (OneIn(60)) {
        robot.episodes.Reset(row);
        robot.truths[row].starts = true;
      }
      robot.request.mutable_inputs(0)->set_values(
          row, OneIn(100) ? NAN : static_cast<float>(random_.Below(5)));
    }
    robot.is_stepping = true;
    robot.episodes.Begin();
    BeginRound(robot);
  }

  void BeginRound(Robot& robot) {
    ++robot.exchange;
    robot.episodes.WriteTo(robot.request);
    for (const std::string& state : robot.request.states())
      seen["logged state"] += state.starts_with("RXL") ? 1 : 0;
    Send(robot, *robot.server);
  }

  static void Write(ClientEnd& end, const std::string& message) {
    message.copy(end.Prepare(message.size()), message.size());
    end.Send(message.size());
  }

  void Send(Robot& robot, Server& server) {
    const std::string message = robot.request.SerializeAsString();
    if (!robot.is_local)
      return requests_.push_back({&robot, &server, robot.exchange, message});
    if (robot.shared.client == nullptr)
      robot.shared = rig_.Connect(*server.process->context, 16 << 10);
    Write(*robot.shared.client, message);
  }

  // Either side makes a move.
  void UseSharedMemory(Robot& robot) {
    auto& [client, server] = robot.shared;
    if (server != nullptr && OneIn(2)) return rig_.Serve(*server);
    if (client == nullptr || !robot.is_stepping) return;
    size_t bytes = 0;
    if (const char* reply = client->TakeReply(bytes))
      return Hear({&robot, robot.server, robot.exchange, {reply, bytes}});
    client->CheckSocket();
    if (client->state() == ClientEnd::State::kOpen) return;
    ++seen["shared memory ended"];
    robot.shared = {};
    robot.episodes.OnNewStream();
    BeginRound(robot);
  }

  void Carry(std::vector<Packet>& flying,
             void (ClientSimulation::*arrive)(Packet)) {
    if (flying.empty()) return;
    std::swap(flying[random_.Below(std::ssize(flying))], flying.back());
    const Packet packet = flying.back();
    if (!OneIn(10)) flying.pop_back();  // Or else it comes again.
    if (!OneIn(10)) (this->*arrive)(packet);
  }

  void Serve(Packet packet) {
    auto& [client, server] = packet.server->process->network;
    Write(*client, packet.message);
    rig_.Serve(*server);
    size_t bytes = 0;
    const char* reply = client->TakeReply(bytes);
    packet.message.assign(reply, bytes);
    replies_.push_back(std::move(packet));
  }

  void Hear(Packet packet) {
    Robot& robot = *packet.robot;
    if (!robot.is_stepping ||
        (packet.exchange != robot.exchange && !takes_late_replies_))
      return;
    if (std::exchange(robot.server, packet.server) != packet.server)
      ++seen["answer of another server"];
    EvaluateStepResponse reply;
    ASSERT_TRUE(reply.ParseFromString(packet.message));
    ASSERT_FALSE(reply.has_error()) << reply.error().message();
    ASSERT_TRUE(takes_late_replies_ || robot.episodes.IsAnsweredBy(reply));
    bool again = false;
    for (const auto& error : reply.row_errors())
      again |= robot.episodes.OnRefusal(error);
    if (again) return BeginRound(robot);
    robot.is_stepping = false;
    robot.episodes.Commit(robot.request, reply);
    for (int row = 0; row < kRowsOfARobot; ++row) Judge(robot, row, reply);
  }

  void Judge(Robot& robot, int row, const EvaluateStepResponse& reply) {
    const float input = robot.request.inputs(0).values(row);
    if (reply.versions(row) == 0) {
      ++seen[std::isnan(input) ? "refused input" : "lost step"];
      return;
    }
    Truth& truth = robot.truths[row];
    const bool starts = std::exchange(truth.starts, false);
    if (starts)
      truth = {false, reply.versions(row), std::vector<float>(kRemembered)};
    truth.frames.erase(truth.frames.begin());
    truth.frames.push_back(input -
                           10 * static_cast<float>(reply.revisions(row)) +
                           100 * static_cast<float>(truth.version));
    const bool right =
        reply.started(row) == starts && reply.versions(row) == truth.version &&
        std::ranges::equal(
            truth.frames, absl::MakeConstSpan(reply.outputs(0).values())
                              .subspan(row * size_t{kRemembered}, kRemembered));
    ++seen[!right           ? "wrong action"
           : robot.is_local ? "action through shared memory"
                            : "action over the network"];
    if (!reply.has_due_states()) ++seen["action without a token"];
  }

  Random random_;
  const bool takes_late_replies_;
  FakeClock clock_;
  SharedMemoryRig rig_;
  std::unique_ptr<Devices> devices_ =
      Must(Devices::Open(DeviceChoice::kCpu, 1));
  std::array<Server, 3> servers_;
  std::deque<Robot> robots_;
  std::vector<Packet> requests_;
  std::vector<Packet> replies_;
};

TEST(ClientSimulation, NoRobotGetsAWrongActionOrLosesAStep) {
  const char* asked = std::getenv("REFLEXD_SIMULATED_OPERATIONS");
  const int64_t operations = asked == nullptr ? 100'000 : std::atoll(asked);
  ClientSimulation simulation(/*seed=*/operations, false);
  for (int64_t i = 0; i < operations && !HasFailure(); ++i)
    simulation.Operate();
  for (const auto& [event, count] : simulation.seen)
    absl::PrintF("%s: %d\n", event, count);
  EXPECT_EQ(simulation.seen["wrong action"], 0);
  EXPECT_EQ(simulation.seen["lost step"], 0);
  for (const char* event :
       {"action through shared memory", "action over the network",
        "action without a token", "answer of another server", "logged state",
        "missed deadline", "refused input", "resent step",
        "shared memory ended"}) {
    EXPECT_GT(simulation.seen[event], 0) << event;
  }
}

TEST(ClientSimulation, NoticesARobotThatTakesALateReply) {
  ClientSimulation simulation(/*seed=*/1, /*takes_late_replies=*/true);
  for (int i = 0; i < 100'000 && simulation.seen["wrong action"] == 0; ++i)
    simulation.Operate();
  EXPECT_GT(simulation.seen["wrong action"], 0);
}

}  // namespace
}  // namespace reflexd
