// The C++ client against a real server. An action is right if it has the bits
// that Evaluate gives for the observations that the robot got actions for.

#include <atomic>
#include <cerrno>
#include <cmath>
#include <csignal>
#include <random>
#include <thread>

#include "absl/synchronization/barrier.h"
#include "core/base/file.h"
#include "reflexd/models.h"
#include "reflexd/session.h"
#include "tests/e2e/harness.h"
#include "tests/e2e/relay.h"
#include "tests/support/allocations.h"
#include "tests/support/corpus.h"

namespace reflexd::client {
namespace {

namespace api = ::reflex::v1;
using absl::StatusCode;
using testing::ElementsAre;
using Floats = std::vector<float>;

const SessionOptions kPatient = {.timeout = std::chrono::minutes(2)};
constexpr size_t kObserved = 22;
constexpr size_t kActed = 4;

Deadline In(int64_t microseconds) {
  return Deadline::clock::now() + std::chrono::microseconds(microseconds);
}

Client ClientOf(const std::string& address) {
  return Must(Client::Connect(
      {.server = address, .connect_timeout = {}, .use_environment = false}));
}

// gRPC would report that errno as the result of a connection that it is making.
// Only a process's first queue for a lock sets it, so the test needs its own.
TEST(CppClient, QueuingForALockOpensNoFileOnceAClientExists) {
  const Client client = ClientOf("unix:/absent");
  constexpr int kThreads = 4;
  absl::Barrier barrier(kThreads);
  std::vector<std::jthread> threads(kThreads);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      errno = 0;
      barrier.Block();
      EXPECT_NE(errno, ENOENT);
    });
  }
}

class CppClientTest : public testing::Test {
 protected:
  CppClientTest() { Start(); }

  // On the same address each time.
  void Start(std::vector<std::string> flags = {}) {
    flags.insert(flags.end(), {"--model", "m=" + QuadrotorPolicyPath(),
                               "--device", "cpu", "--listen", address_});
    address_ = server_.emplace(flags).address();
  }
  void Signal(int signal) { server_->process().Signal(signal); }
  void Kill() {
    Signal(SIGKILL);
    server_->process().Wait();
  }

  Floats Observe(size_t rows = 1) {
    Floats values(rows * kObserved);
    for (float& v : values) v = std::normal_distribution<float>()(random_);
    return values;
  }

  // Adds `observation` to `history`.
  testing::AssertionResult IsRight(Floats& history,
                                   absl::Span<const float> observation,
                                   absl::Span<const float> action) {
    history.insert(history.end(), observation.begin(), observation.end());
    const int64_t steps = history.size() / kObserved;
    const auto all = Must(ClientOf(address_).Evaluate(
        "m", {{.values = history, .shape = {steps, 1, kObserved}}}));
    return SameBits(action, absl::MakeSpan(all[0].values).last(kActed));
  }
  testing::AssertionResult StepsRight(Session& robot, Floats& history) {
    const Floats observation = Observe();
    return IsRight(history, observation, Must(robot.Step(observation)));
  }

  std::string address_ = "127.0.0.1:0";
  std::optional<Server> server_;
  std::mt19937 random_{7};
};

TEST_F(CppClientTest, ASeedDecidesTheNoise) {
  const Client client = ClientOf(address_);
  Must(UploadBytes(client, "walker", R"({
      "inputs": [{"name": "input", "shape": [1]}],
      "states": [{"name": "sum", "shape": [1], "next": "total"}],
      "layers": [
        {"type": "sample", "name": "move", "distribution": "gaussian"},
        {"type": "add", "name": "total", "inputs": ["move", "sum"]}]})"));
  const auto walk = [&](bool explore, std::optional<uint64_t> seed) {
    Session robot(client, "walker", "r",
                  {.timeout = kPatient.timeout,
                   .explore = explore,
                   .simulated = true,
                   .seed = seed});
    Floats places;
    for (int step = 0; step < 4; ++step) {
      // The server forgets the session, as in a crash.
      if (step == 2) Must(Session(client, "walker", "r", kPatient).Close());
      places.push_back(Must(robot.Step({1.0F}))[0]);
    }
    Must(robot.Close());
    return places;
  };
  EXPECT_THAT(walk(false, 1), ElementsAre(1, 2, 3, 4));
  const Floats seeded = walk(true, 1);
  EXPECT_EQ(walk(true, 1), seeded);
  EXPECT_NE(walk(true, 2), seeded);
  EXPECT_NE(walk(true, std::nullopt), walk(true, std::nullopt));
}

TEST_F(CppClientTest, AFrozenOrDeadServerCostsOnlyTheMissedSteps) {
  Session robot(ClientOf(address_), "m", "robot/\u00e9 1", kPatient);
  Floats history;
  const auto miss = [&](int steps) {
    for (int i = 0; i < steps; ++i) {
      EXPECT_TRUE(IsError(robot.Step(Observe(), In(5000)).status(),
                          StatusCode::kDeadlineExceeded, {address_}));
    }
  };
  // The first step, later ones, and a reset. Their replies all come late.
  for (const int steps : {1, 1, 2, 4, -1}) {
    if (steps < 0) robot.Reset(), history.clear();
    Signal(SIGSTOP);
    Await("the server to freeze", [&] {
      return absl::IsDeadlineExceeded(
          ClientOf(address_)
              .Evaluate("m", {}, 0, {.timeout = std::chrono::milliseconds(50)})
              .status());
    });
    miss(std::abs(steps));
    Signal(SIGCONT);
    ASSERT_TRUE(StepsRight(robot, history));
    EXPECT_EQ(robot.info().started, history.size() == kObserved);
    ASSERT_TRUE(StepsRight(robot, history));
  }
  Kill();
  miss(3);
  Start();
  EXPECT_TRUE(StepsRight(robot, history));
  EXPECT_FALSE(robot.info().started);
}

TEST_F(CppClientTest, AFullSocketHoldsUpNeitherAStepNorTheDestructor) {
  std::optional<Session> robot(std::in_place, ClientOf(address_), "m", "robot",
                               kPatient);
  const Floats huge(8 << 20);
  // This also widens the windows of HTTP/2 beyond the socket's buffers.
  EXPECT_TRUE(IsInvalid(robot->Step(huge), {"22"}));
  Signal(SIGSTOP);
  for (int i = 0; i < 3; ++i) EXPECT_FALSE(robot->Step(huge, In(2e5)).ok());
  robot.reset();
  Signal(SIGCONT);
}

TEST_F(CppClientTest, AStepWhoseReplyIsLostRunsOnce) {
  std::atomic<bool> cut = false;
  const Relay relay(address_, [&](const std::string& piece) {
    return piece.find("output") == piece.npos || !cut.exchange(false);
  });
  Session robot(ClientOf(relay.address()), "m", "robot", kPatient);
  Floats history;
  for (uint64_t step = 0; step < 6; ++step) {
    cut = step != 2;
    ASSERT_TRUE(StepsRight(robot, history));
    EXPECT_EQ(robot.info().step, step);
  }
  EXPECT_EQ(server_->Metric(R"(reflexd_steps_total{model="m"})"), 6);
  EXPECT_EQ(server_->Metric(R"(reflexd_step_retries_total{model="m"})"), 5);
}

TEST_F(CppClientTest, NeverGoesOnFromAnEarlierProgramsSession) {
  const TempDir saved;
  const auto run = [&](Floats& history) {
    Session robot(ClientOf(address_), "m", "robot", kPatient);
    for (int i = 0; i < 3; ++i) EXPECT_TRUE(StepsRight(robot, history));
    return robot;
  };
  Floats first, second, third;
  Start({"--data-dir", saved.path()});
  run(first);
  Start();
  Session robot = run(second);
  // This server has the first program's session, at the very same number.
  Start({"--data-dir", saved.path()});
  EXPECT_TRUE(StepsRight(robot, second));
  EXPECT_EQ(robot.info().step, 3);

  Session restarted = run(third);
  EXPECT_EQ(restarted.info().step, 6);
  EXPECT_OK(restarted.Close());
  EXPECT_EQ(server_->Metric(R"(reflexd_sessions_open{model="m"})"), 0);
}

TEST_F(CppClientTest, EveryRowStaysRightThroughRandomTrouble) {
  const Client client = ClientOf(address_);
  const std::vector<std::string> ids = {"a", "b", "c"};
  for (const bool partial : {false, true}) {
    VectorSession robots(client, "m", ids,
                         {.timeout = kPatient.timeout, .partial = partial});
    std::vector<Floats> histories(ids.size());
    for (int tick = 0; tick < 100; ++tick) {
      Floats observations = Observe(ids.size());
      const size_t victim = random_() % ids.size();
      const int trouble = random_() % 8;
      if (trouble == 0) robots.Reset(victim), histories[victim].clear();
      if (trouble == 1) observations[victim * kObserved] = NAN;
      if (trouble == 2 || trouble == 3) {
        Session intruder(client, "m", ids[victim], kPatient);
        ASSERT_OK(trouble == 2 ? intruder.Close()
                               : intruder.Step(Observe()).status());
      }
      if (tick == 50) Kill();
      if (tick % 50 == 0) Start();
      const bool hurried = random_() % 4 == 0;
      const auto actions =
          robots.Step(observations, In(hurried ? random_() % 300 : 120e6));
      if (hurried && absl::IsDeadlineExceeded(actions.status())) continue;
      if (trouble == 1 && !partial) {
        ASSERT_TRUE(IsInvalid(actions, {"session '" + ids[victim]}));
        continue;
      }
      ASSERT_OK(actions);
      for (size_t row = 0; row < ids.size(); ++row) {
        const auto action = actions->subspan(row * kActed, kActed);
        if (trouble == 1 && row == victim) {
          EXPECT_TRUE(IsInvalid(robots.info(row).status, {}));
          EXPECT_TRUE(std::isnan(action[0]));
          continue;
        }
        ASSERT_TRUE(IsRight(
            histories[row],
            absl::MakeSpan(observations).subspan(row * kObserved, kObserved),
            action))
            << "tick " << tick << ", row " << row;
      }
    }
  }
}

TEST_F(CppClientTest, ReportsRefusalsAndFollowsVersionsAtAReset) {
  const Client client = ClientOf(address_);
  EXPECT_TRUE(IsError(Session(client, "none", "a", kPatient).Step({1}).status(),
                      StatusCode::kNotFound, {"none"}));
  EXPECT_TRUE(IsInvalid(Session(client, "m", "", kPatient).Step(Observe()),
                        {"session id"}));
  EXPECT_TRUE(IsInvalid(VectorSession(client, "m", {}, kPatient).Step({}),
                        {"no session"}));

  Session robot(client, "m", "robot", {std::chrono::nanoseconds::max()});
  ASSERT_OK(robot.Step(Observe()));
  ASSERT_EQ(
      Must(UploadBytes(client, "m", Must(Download(client, "m")))).version(), 2);
  api::RevokeVersionRequest revoke;
  revoke.set_model("m");
  revoke.set_version(1);
  ASSERT_OK(client.Unary<api::RevokeVersionResponse>(revoke));
  EXPECT_TRUE(IsError(robot.Step(Observe()).status(),
                      StatusCode::kFailedPrecondition, {"revoked"}));
  robot.Reset();
  ASSERT_OK(robot.Step(Observe(), Deadline::max()));
  EXPECT_EQ(robot.info().version, 2);
}

TEST_F(CppClientTest, UploadsExternalDataFromBesideTheModel) {
  SKIP_WITHOUT_CORPUS();
  const Client client = ClientOf(address_);
  const std::string path = ReadOnnxCase("mjlab_g1_external_data").model_path;
  EXPECT_EQ(Must(UploadFile(client, "walk", path)).version(), 1);
  const TempDir files;
  const std::string alone =
      files.Write("m.onnx", Must(ReadFile(path, 1 << 30)));
  EXPECT_TRUE(IsInvalid(UploadFile(client, "walk", alone),
                        {"'policy.onnx.data'", "not beside it"}));
}

TEST_F(CppClientTest, UploadsNormalizesAndTrains) {
  const Client client = ClientOf(address_);
  const TempDir files;
  // The padding makes it three messages.
  const std::string path =
      files.Write("two.json", R"({
    "inputs": [{"name": "a", "shape": [1]}, {"name": "b", "shape": [2]}],)" +
                                  std::string(2 << 20, ' ') + R"(
    "layers": [
      {"name": "x", "type": "standardize", "inputs": ["a"],
       "parameters": {"mean": 0, "precision": 1}},
      {"name": "y", "type": "dense", "out": 1, "inputs": ["b"],
       "parameters": {"weights": 2, "bias": 1}}],
    "outputs": [{"name": "x", "value": "x"}, {"name": "y", "value": "y"}]})");
  ASSERT_OK(UploadFile(client, "two", path));
  EXPECT_TRUE(IsError(UploadFile(client, "two", path + "x").status(),
                      StatusCode::kNotFound, {path}));
  EXPECT_TRUE(IsInvalid(UploadBytes(client, "two", "junk"), {}));
  ASSERT_OK(UpdateNormalization(client, "two", {1, 3, 5}));
  EXPECT_THAT(Must(GetNormalization(client, "two")).stddev(), ElementsAre(2));

  const float a[] = {7};
  const uint8_t b[] = {3, 200};
  Session robot(client, "two", "robot", kPatient);
  EXPECT_THAT(Must(robot.StepInputs({{"a", a}, {.name = "b", .bytes = b}})),
              ElementsAre(2));
  EXPECT_THAT(robot.outputs().at(1).values, ElementsAre(407));

  api::StartJobRequest start;
  start.set_model("two");
  api::FeedJobRequest batch;
  batch.set_job(Must(client.Unary<api::Job>(start)).id());
  for (const char* name : {"a", "b", "x", "y"}) {
    api::Tensor& array = *batch.add_arrays();
    array.set_name(name);
    array.add_shape(1);
    array.add_shape(*name == 'b' ? 2 : 1);
    array.mutable_values()->Resize(array.shape(1), 1);
  }
  api::FeedJobResponse fed;
  EXPECT_OK((
      client.Stream<api::FeedJobRequest, api::FeedJobResponse>([&](Call& call) {
        while (fed.step() < 3 && call.Write(batch) && call.Read(fed)) {
        }
        return absl::OkStatus();
      })));
  EXPECT_EQ(fed.step(), 3);
}

absl::StatusOr<absl::Span<const float>> PollToTheEnd(VectorSession& robots) {
  while (true) {
    if (auto end = robots.Poll()) return *std::move(end);
    std::this_thread::yield();
  }
}

TEST_F(CppClientTest, TheHalvesOfAStepNeverWaitForTheServer) {
  const TempDir folder;
  const std::string socket = folder.path() + "/s";
  Kill();
  Start({"--unix-socket", socket});
  for (const std::string& address : {address_, "unix:" + socket}) {
    VectorSession robot(ClientOf(address), "m", {address}, kPatient);
    EXPECT_TRUE(IsError(robot.Poll()->status(), StatusCode::kFailedPrecondition,
                        {"Send"}));
    Floats history;
    for (int step = 0; step < 8; ++step) {
      // A half that blocked would never return, since the server is stopped.
      Signal(SIGSTOP);
      if (step % 3 == 1) robot.Send(Observe());  // The next gives this one up.
      const Floats observation = Observe();
      robot.Send(observation);
      const bool resets = step == 5;
      if (resets) robot.Reset();  // For the next step, not for this one.
      auto action = robot.Poll();
      Signal(SIGCONT);
      if (!action) action = PollToTheEnd(robot);
      EXPECT_TRUE(IsRight(history, observation, Must(*action)));
      if (resets) history.clear();
    }
    EXPECT_EQ(robot.uses_shared_memory(), address != address_);
  }
}

TEST_F(CppClientTest, StepsThroughSharedMemoryAllocateNothing) {
  const TempDir folder;
  Kill();
  Start({"--unix-socket", folder.path() + "/s"});
  VectorSession robots(ClientOf("unix:" + folder.path() + "/s"), "m",
                       {"a", "b", "c"}, kPatient);
  const Floats observations = Observe(3);
  const int64_t at_start = AllocationsOnThisThread();
  Must(robots.Step(observations));
  const int64_t before = AllocationsOnThisThread();
  if (before == at_start) GTEST_SKIP() << "a sanitizer does the allocating";
  int failures = 0;
  bool stalled = false;
  for (int step = 0; step < 300; ++step) {
    // A second of silence after a miss makes the client open a new call.
    const Deadline stalled_at = step % 40 == 9 ? In(1000000) : Deadline::max();
    if (step % 50 == 7) robots.Reset(1);
    if (step % 40 == 9) {
      robots.Send(observations, Deadline::min());
      failures += PollToTheEnd(robots).ok() ? 1 : 0;
    }
    robots.Send(observations);
    failures += PollToTheEnd(robots).ok() ? 0 : 1;
    if (Deadline::clock::now() >= stalled_at) stalled = true;
  }
  const int64_t after = AllocationsOnThisThread();
  ASSERT_EQ(failures, 0);
  if (stalled) GTEST_SKIP() << "the machine stalled";
  EXPECT_EQ(after, before);
}

TEST_F(CppClientTest, RollsOutAVersion) {
  const Client client = ClientOf(address_);
  api::UploadCheckpointRequest held;
  held.set_hold(true);
  ASSERT_OK(UploadFile(client, "m", QuadrotorPolicyPath(), held));
  ASSERT_OK(SetShadow(client, "m", 2));
  api::SetCanaryRequest canary;
  canary.add_sessions("a");
  canary.add_sessions("b");
  ASSERT_OK(SetCanary(client, "m", 2, canary));
  for (const char* id : {"a", "b", "c", "d"}) {
    Session robot(client, "m", id, kPatient);
    for (int episode = 0; episode < 4; ++episode) {
      ASSERT_OK(robot.Step(Observe()));
      ASSERT_OK(
          robot.Report({.reward = *id < 'c' ? 2.0F : 1.0F, .truncated = true}));
    }
    ASSERT_OK(robot.Close());
  }
  EXPECT_EQ(Must(GetShadow(client, "m")).steps(), 8);
  EXPECT_EQ(Must(Compare(client, "m", 1, 2)).better(), 2);

  Session robot(client, "m", "c", kPatient);
  ASSERT_OK(robot.Step(Observe()));
  api::ActivateVersionRequest now;
  now.set_now(true);
  ASSERT_OK(Activate(client, "m", 2, now));
  ASSERT_OK(robot.Step(Observe()));
  EXPECT_EQ(robot.info().version, 2);
  EXPECT_TRUE(robot.info().started);
}

}  // namespace
}  // namespace reflexd::client
