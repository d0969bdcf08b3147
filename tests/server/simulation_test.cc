// Robots of every kind that docs/api.md allows, and servers that crash, drain
// and start from backups, on a network that loses, repeats and reorders
// messages.

#include <algorithm>
#include <cstdlib>
#include <map>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "core/formats/json.h"
#include "tests/server/serving_rig.h"
#include "tests/server/simulated_store.h"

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

// A protection that a run does without, to show that the run would notice.
enum class Without {
  kNothing,
  kTokenAfterAMiss,
  kMarks,
  kChannels,
  kHolders,
  kCopyDetection,
};

class Simulation {
 public:
  // One server stands alone, and several are replicas.
  Simulation(uint64_t seed, size_t servers, Without without)
      : random_(seed), without_(without), servers_(servers) {
    store_.tracks_holders = without != Without::kHolders;
    snapshot_.require_steps = servers > 1;
    for (int number = 1; number <= kSimulatedVersions; ++number) {
      snapshot_.active = snapshot_.versions[number] =
          Must(Version::Load(TellingPolicy(number), *devices_, {}));
      snapshot_.active->set_number(number);
    }
    for (Server& server : servers_) server = NewServer();
    for (const Sends sends : {kMarks, kTokens, kNumbers, kNothing}) {
      AddRobot(sends, "alone", /*shares_id=*/false);
      AddRobot(sends, "twins", /*shares_id=*/true);
      AddRobot(sends, "twins", /*shares_id=*/true);
    }
    for (const Sends sends : {kMarks, kNumbers}) {
      AddRobot(sends, "", /*shares_id=*/true);
      robots_.back().id = "mixed";
    }
  }

  void Operate() {
    clock_.Advance(std::chrono::microseconds(random_.Below(2000)));
    const int64_t dice = random_.Below(1000);
    Robot& robot = robots_[random_.Below(std::ssize(robots_))];
    if (dice < 200) return Act(robot);
    if (dice < 585) return Carry(requests_, &Simulation::Serve);
    if (dice < 970) return Carry(replies_, &Simulation::Hear);
    if (dice < 983) return Reconnect(robot);
    if (dice < 995) return RunAgain(robot);
    const size_t server = random_.Below(std::ssize(servers_));
    if (dice < 997) return Activate(*servers_[server].stepper);
    if (dice < 998) return Replace(server, /*drain=*/!OneIn(3));
    if (dice < 999) return StartFromBackup(server);
    if (OneIn(3)) Expire();
  }

  std::map<std::string, int64_t> seen;

 private:
  // The most that a robot sends: each kind lacks what the one before it has.
  enum Sends { kMarks, kTokens, kNumbers, kNothing };

  struct Robot {
    Sends sends;
    std::string id;
    bool shares_id;
    size_t server = 0;
    uint64_t connection = 0;

    uint64_t next_number = 0;
    bool starts = true;  // Its next step begins an episode.
    std::string token;
    uint32_t mark = 0;
    bool server_is_current = false;
    std::optional<Row> pending;

    // The plain model: its episode, from the steps that count.
    uint64_t version = 0;
    std::vector<float> frames;
  };

  struct Server {
    std::unique_ptr<SimulatedStore::Replica> source;
    std::shared_ptr<Stepper> stepper;
  };

  struct Packet {
    Robot* robot;
    size_t server;
    uint64_t connection;
    Row row;
    std::shared_ptr<PendingStep> answer;
  };

  void AddRobot(Sends sends, const std::string& name, bool shares_id) {
    robots_.push_back({.sends = sends,
                       .id = name + std::to_string(sends),
                       .shares_id = shares_id,
                       .connection = ++connections_,
                       .mark = NewMark()});
  }

  Server NewServer() {
    Server server;
    if (servers_.size() > 1) server.source = store_.NewReplica();
    server.stepper = std::make_shared<Stepper>(
        snapshot_, StepperContext{clock_, kTtl, quota_, workers_, stopped_,
                                  server.source.get()});
    return server;
  }

  bool OneIn(int64_t count) { return random_.Below(count) == 0; }
  uint32_t NewMark() { return random_.Next() | 1; }

  void Act(Robot& robot) {
    if (robot.pending && (robot.sends == kNothing || OneIn(5))) {
      ++seen["missed deadline"];
      GiveUp(robot);
      robot.server_is_current = without_ == Without::kTokenAfterAMiss;
    }
    if (!robot.pending) {
      if (OneIn(30)) robot.starts = true;
      // Few values, so that different steps often look alike.
      Row row{.session = robot.id,
              .input = {static_cast<float>(random_.Below(5))},
              .reset = robot.starts};
      if (robot.sends != kNothing) row.step = robot.next_number++;
      if (robot.sends == kMarks && without_ != Without::kMarks)
        row.mark = robot.mark;
      if (!robot.starts && !robot.server_is_current) row.state = robot.token;
      robot.pending = row;
    }
    Send(robot);
  }

  // Without a token, a robot cannot take back a step that may have run.
  static void GiveUp(Robot& robot) {
    robot.pending.reset();
    robot.server_is_current = false;
    if (robot.sends == kNumbers) robot.starts = true;
  }

  void Send(Robot& robot) {
    requests_.push_back(
        {&robot, robot.server, robot.connection, *robot.pending});
  }

  void Carry(std::vector<Packet>& flying, void (Simulation::*arrive)(Packet)) {
    if (flying.empty()) return;
    std::swap(flying[random_.Below(std::ssize(flying))], flying.back());
    const Packet packet = flying.back();
    if (!OneIn(8)) flying.pop_back();  // Or else it comes again.
    if (!OneIn(10)) (this->*arrive)(packet);
  }

  void Serve(Packet packet) {
    Robot& robot = *packet.robot;
    packet.answer = StepOn(
        *servers_[packet.server].stepper, {packet.row},
        {.channel = without_ == Without::kChannels ? 1 : packet.connection,
         // Replicas take steps without numbers only as Triton's streams.
         .sequence = robot.sends == kNothing &&
                     (servers_.size() > 1 || robot.shares_id)});
    // Without a number, each request that arrives is a step of its own.
    if (robot.sends == kNothing && packet.answer->status().ok())
      Judge(robot, packet.row, *packet.answer);
    replies_.push_back(std::move(packet));
  }

  void Hear(Packet packet) {
    Robot& robot = *packet.robot;
    if (packet.connection != robot.connection || !robot.pending ||
        packet.row.step != robot.pending->step) {
      return;
    }
    const Refusal& refusal = packet.answer->result().refusal;
    if (refusal.status.ok()) return Accept(robot, *packet.answer);
    NoteRefusal(refusal);
    if (refusal.expected_step > packet.row.step && robot.sends != kNothing) {
      robot.next_number = *refusal.expected_step;
      GiveUp(robot);
    } else if (robot.sends > kTokens) {
      GiveUp(robot);
      robot.starts = true;
    } else if (!robot.pending->reset) {
      robot.pending->state = robot.token;
      Send(robot);
    }
  }

  void NoteRefusal(const Refusal& refusal) {
    for (const char* cause :
         {"in the past", "skip ahead", "no state to go on from", "its mark",
          "another client", "a copy", "a restart or a move", "this stream"}) {
      if (absl::StrContains(refusal.status.message(), cause))
        ++seen[absl::StrCat("refused: ", cause)];
    }
  }

  void Accept(Robot& robot, const PendingStep& answer) {
    const Row asked = *std::exchange(robot.pending, std::nullopt);
    if (robot.sends != kNothing) Judge(robot, asked, answer);
    if (robot.sends <= kTokens) robot.token = answer.result().states[0];
    robot.mark = answer.result().rows[0].mark;
    robot.starts = false;
    robot.server_is_current = true;
  }

  void Judge(Robot& robot, const Row& asked, const PendingStep& answer) {
    const RowResult& row = answer.result().rows[0];
    if (asked.reset || robot.frames.empty()) {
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
           : row.runs() ? absl::StrCat("action of kind ", robot.sends)
                        : "action of a retry"];
  }

  void Reconnect(Robot& robot) {
    robot.server = random_.Below(std::ssize(servers_));
    robot.connection = ++connections_;
    if (robot.sends == kMarks) {
      // What it sent before may still arrive, and it need not notice the move.
      robot.server_is_current &= OneIn(2);
      return;
    }
    Forget(robot);
    robot.server_is_current = false;
    if (!robot.shares_id) {
      if (robot.sends == kTokens && robot.pending && !robot.pending->reset &&
          OneIn(2))
        robot.pending->state = robot.token;
      return;
    }
    // Only its connection told it from its twin.
    GiveUp(robot);
    if (robot.sends != kTokens) robot.starts = true;
  }

  // Without a mark, a message counts as the robot's wherever it arrives. So it
  // must not outlive its connection or its program.
  void Forget(const Robot& robot) {
    std::erase_if(requests_,
                  [&](const Packet& p) { return p.robot == &robot; });
  }

  // The robot's program ends, and a new one uses its id from step 0.
  void RunAgain(Robot& robot) {
    ++seen["reused id"];
    if (!OneIn(4)) Close(servers_[robot.server], robot.id);
    if (robot.sends != kMarks) Forget(robot);
    robot.connection = ++connections_;
    robot.pending.reset();
    robot.next_number = 0;
    robot.starts = true;
    robot.mark = NewMark();
  }

  void Close(Server& server, const std::string& id) {
    if (server.source != nullptr) {
      server.source->Fetch({.stepper = server.stepper,
                            .sessions = {{id, SessionSource::Need::kSaved}},
                            .then = [](const SessionSource::Answer&) {}});
    }
    Must(server.stepper->sessions().Close("", {id}));
  }

  void Activate(Stepper& server) {
    snapshot_.active =
        snapshot_.versions[1 + random_.Below(kSimulatedVersions)];
    server.model().Publish(snapshot_);
  }

  void Replace(size_t server, bool drain) {
    const Server old = std::exchange(servers_[server], NewServer());
    if (drain) {
      backup_ =
          Must(old.stepper->sessions().List(0, robots_.size(), true)).sessions;
      seen["drained session"] += std::ssize(backup_);
      Save(backup_, old, servers_[server]);
    }
    std::erase_if(requests_,
                  [&](const Packet& p) { return p.server == server; });
    for (Robot& robot : robots_) {
      if (robot.server == server) Reconnect(robot);
    }
  }

  void StartFromBackup(size_t server) {
    ++seen["restored backup"];
    Replace(server, /*drain=*/false);
    std::vector<SessionImage> copies = backup_;
    for (SessionImage& copy : copies)
      copy.last.needs_mark |= without_ != Without::kCopyDetection;
    Save(copies, {}, servers_[server]);
  }

  void Save(const std::vector<SessionImage>& images, const Server& from,
            Server& successor) {
    if (servers_.size() > 1) return store_.Save(images, from.source.get());
    Must(successor.stepper->sessions().Restore(images, false));
  }

  // No message is on its way for as long as a session lasts.
  void Expire() {
    requests_.clear();
    replies_.clear();
    clock_.Advance(2 * kTtl);
    store_.ForgetSaved();
  }

  static constexpr std::chrono::minutes kTtl{10};

  Random random_;
  const Without without_;
  FakeClock clock_;
  std::atomic<bool> stopped_ = false;
  // Exactly enough for nine ids on three servers and a fourth that is starting,
  // so that a leak shows.
  SessionQuota quota_{{.sessions = 9 * 4, .bytes = 1 << 20}};
  std::unique_ptr<Devices> devices_ =
      Must(Devices::Open(DeviceChoice::kCpu, 1));
  ModelSnapshot snapshot_{.name = "m"};
  SimulatedStore store_{clock_};
  std::vector<Server> servers_;
  StepWorkers workers_{1};
  std::vector<SessionImage> backup_;
  std::vector<Robot> robots_;
  uint64_t connections_ = 1;
  std::vector<Packet> requests_;
  std::vector<Packet> replies_;
};

TEST(Simulation, NoRobotGetsAWrongAction) {
  const char* asked = std::getenv("REFLEXD_SIMULATED_OPERATIONS");
  const int64_t operations = asked == nullptr ? 100'000 : std::atoll(asked);
  std::map<std::string, int64_t> seen;
  for (const size_t servers : {1, 3}) {
    Simulation simulation(/*seed=*/operations, servers, Without::kNothing);
    for (int64_t i = 0; i < operations; ++i) simulation.Operate();
    for (const auto& [event, count] : simulation.seen) seen[event] += count;
  }
  EXPECT_FALSE(seen.contains("wrong action"));
  for (const char* event :
       {"action of kind 0", "action of kind 1", "action of kind 2",
        "action of kind 3", "action of a retry", "drained session",
        "missed deadline", "restored backup", "reused id",
        "refused: in the past", "refused: skip ahead",
        "refused: no state to go on from", "refused: its mark",
        "refused: another client", "refused: a copy",
        "refused: a restart or a move", "refused: this stream"}) {
    EXPECT_GT(seen[event], 0) << event;
  }
  for (const auto& [event, count] : seen)
    absl::PrintF("%s: %d\n", event, count);
}

TEST(Simulation, NoticesWhenAProtectionIsTakenOut) {
  for (const auto& [without, servers] :
       {std::pair{Without::kTokenAfterAMiss, 1},
        {Without::kMarks, 1},
        {Without::kChannels, 1},
        {Without::kCopyDetection, 1},
        {Without::kHolders, 3}}) {
    Simulation simulation(/*seed=*/1, servers, without);
    for (int i = 0; i < 2'000'000 && !simulation.seen.contains("wrong action");
         ++i)
      simulation.Operate();
    EXPECT_GT(simulation.seen["wrong action"], 0) << static_cast<int>(without);
  }
}

}  // namespace
}  // namespace reflexd
