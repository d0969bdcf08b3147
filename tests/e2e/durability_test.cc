// What outlives a server: its store, and its sessions.

#include <sys/resource.h>

#include <atomic>
#include <cmath>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <future>
#include <thread>

#include "absl/strings/str_cat.h"
#include "core/base/sha256.h"
#include "core/formats/native.h"
#include "tests/e2e/lifecycle.h"
#include "tests/support/corpus.h"

namespace reflexd {
namespace {

using absl::StatusCode;
using absl::StrCat;
using testing::ElementsAre;
using testing::HasSubstr;

using Sessions = LifecycleTest;

class Store : public LifecycleTest {
 protected:
  Finished StartAndFail() const {
    return RunCommand(
        {{ProgramPath("reflexd"), "--listen", "127.0.0.1:0", "--metrics-listen",
          "off", "--data-dir", data_.path()}});
  }

  // To the server, a write past this offset in a file is like a full disk.
  void LimitFileSize(rlim_t bytes) {
    rlimit limit{};
    ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &limit), 0);
    limit.rlim_cur = std::min(bytes, limit.rlim_max);
    ASSERT_EQ(prlimit(server_->process().pid(), RLIMIT_FSIZE, &limit, nullptr),
              0);
  }
};

TEST_F(Store, KeepsEveryKindOfChangeThroughACrash) {
  StartWithVersions(4);
  ASSERT_OK(model().Activate("version: 2"));
  ASSERT_OK(model().SetCanary("version: 3 share: 0.25"));
  ASSERT_OK(model().Revoke("version: 4"));
  ASSERT_OK(model().Normalize(Rows(5)));
  ASSERT_OK(model().Freeze("version: 1"));
  ASSERT_OK(model().Update("settings {require_steps: true}"));
  EXPECT_TRUE(Must(model().Update("settings {keep_versions: 9}"))
                  .settings()
                  .require_steps());
  const std::string before = Snapshot();
  Restart(SIGKILL);
  EXPECT_EQ(Snapshot(), before);
  EXPECT_TRUE(IsInvalid(model().Step({"r"}, Rows(1)), {"numbered"}));
}

TEST_F(Store, RefusesASecondServer) {
  StartWithVersions(1);
  const Finished second = StartAndFail();
  EXPECT_EQ(second.exit_code, 1);
  EXPECT_THAT(second.err,
              testing::AllOf(HasSubstr(data_.path()), HasSubstr("in use")));
  EXPECT_OK(model().Upload(PolicyFile(2)));
}

TEST_F(Store, RefusesANewerSchemaAndAFileThatIsNoDatabase) {
  StartWithVersions(1);
  Stop(SIGTERM);
  const auto overwrite = [&](int offset, const std::string& bytes) {
    std::fstream(data_.path() + "/reflexd.db").seekp(offset) << bytes;
    return StartAndFail();
  };
  // SQLite's header has user_version at 60, big-endian.
  const Finished newer = overwrite(60, "\x01");
  EXPECT_EQ(newer.exit_code, 1);
  EXPECT_THAT(newer.err, HasSubstr("newer"));
  const Finished foreign = overwrite(0, "something else");
  EXPECT_EQ(foreign.exit_code, 1);
  EXPECT_THAT(foreign.err, HasSubstr(data_.path()));
}

TEST_F(Store, TheSameStartUpFileUndoesNothingAndANewOneIsAVersion) {
  Start({"--model", "m=" + files_.Write("policy", PolicyFile(1))});
  ASSERT_OK(model().Normalize(Rows(5)));
  std::string before = Snapshot();
  Restart(SIGKILL);
  EXPECT_EQ(Snapshot(), before);
  ASSERT_OK(model().Upload(PolicyFile(2)));
  before = Snapshot();
  Restart(SIGTERM);
  EXPECT_EQ(Snapshot(), before);

  files_.Write("policy", PolicyFile(3));
  Restart(SIGTERM);
  EXPECT_TRUE(Robot("a").StepsOn(model(), 3));
  ASSERT_OK(model().Activate("version: 2"));
  Restart(SIGTERM);
  EXPECT_THAT(Versions(), ElementsAre(1, 2, 3));
  EXPECT_TRUE(Robot("b").StepsOn(model(), 2));

  Stop(SIGTERM);
  Start();
  EXPECT_TRUE(Robot("c").StepsOn(model(), 2));
}

TEST_F(Store, AFullDiskRefusesChangesWhileRobotsGoOn) {
  StartWithVersions(2);
  Robot robot("r");
  ASSERT_TRUE(robot.StepsOn(model(), 1));
  const std::string before = Snapshot();
  const std::string large = LargePolicyFile(3, 6 << 20);
  const auto is_full = [](const auto& result) {
    return IsError(result.status(), StatusCode::kResourceExhausted, {"disk"});
  };

  LimitFileSize(2 << 20);
  EXPECT_TRUE(is_full(model().Upload(large)));
  // What was written of it does not go on filling the disk.
  for (const auto& file : std::filesystem::directory_iterator(data_.path())) {
    if (file.is_directory()) continue;
    EXPECT_LT(file.file_size(), 1 << 20) << file.path();
  }
  LimitFileSize(0);
  EXPECT_TRUE(is_full(model().Upload(PolicyFile(3))));
  EXPECT_TRUE(is_full(model().Normalize(Rows(5))));
  EXPECT_TRUE(is_full(model().Activate("version: 2")));
  EXPECT_TRUE(is_full(model().Revoke("version: 2")));
  EXPECT_TRUE(is_full(model().Delete("force: true")));
  EXPECT_EQ(Snapshot(), before);
  EXPECT_TRUE(robot.StepsOn(model(), 1));
  EXPECT_EQ(Must(model().connection().Health()), "SERVING");

  LimitFileSize(RLIM_INFINITY);
  EXPECT_EQ(Must(model().Normalize(Rows(5))).revision(), 1);
  EXPECT_EQ(Must(model().Upload(large)).version(), 3);
  Restart(SIGKILL);
  EXPECT_THAT(Versions(), ElementsAre(1, 2, 3));
  EXPECT_TRUE(Must(model().Download()).data() == large);
}

// Uploads to "m" and updates to "n", each a function of its number.
class Crashes : public LifecycleTest {
 protected:
  static constexpr uint64_t kKept = 12;

  static std::string File(uint64_t version) {
    return LargePolicyFile(version, version % 8 == 0 ? 300'000 : 3000);
  }
  static std::vector<float> Samples(uint64_t revision) {
    Random random(revision);
    return RandomTensor({2, kFeatures}, random, 10).values;
  }

  // These two return whether the next change was acknowledged.
  bool Upload(const ModelClient& client) {
    const uint64_t next = version_ + 1;
    const auto reply =
        client.Upload(File(next), StrCat("request_id: 'v", next, "'"), 50'000);
    return Acknowledged(reply.status(), reply.ok() ? reply->version() : 0,
                        version_);
  }
  bool Update(const ModelClient& client) {
    const uint64_t next = revision_ + 1;
    const auto reply =
        client.Normalize(Samples(next), StrCat("request_id: 'r", next, "'"));
    return Acknowledged(reply.status(), reply.ok() ? reply->revision() : 0,
                        revision_);
  }

  void CheckUploads(uint64_t first) {
    const uint64_t stored = Must(model().Info()).active_version();
    ASSERT_THAT(stored, testing::AnyOf(version_, version_ + 1));
    ASSERT_EQ(Versions().back(), stored);
    for (uint64_t version = first; version <= stored; ++version) {
      ASSERT_TRUE(Must(model().Download(StrCat("version: ", version))).data() ==
                  File(version));
    }
  }

  void CheckUpdates(const ModelClient& client) {
    const api::Normalization stored = Must(client.Normalization());
    ASSERT_THAT(stored.revision(), testing::AnyOf(revision_, revision_ + 1));
    while (pooled_revision_ < stored.revision()) {
      pooled_.Add(Samples(++pooled_revision_));
    }
    ASSERT_TRUE(pooled_.Match(stored));
  }

  uint64_t version_ = 0;
  uint64_t revision_ = 0;

 private:
  static bool Acknowledged(const absl::Status& status, uint64_t number,
                           uint64_t& last) {
    if (status.ok()) {
      EXPECT_EQ(number, ++last);
    } else {
      EXPECT_TRUE(IsError(status, StatusCode::kUnavailable));
    }
    return status.ok();
  }

  PooledRows pooled_;
  uint64_t pooled_revision_ = 0;
};

TEST_F(Crashes, AtRandomMomentsLoseNothingThatWasAcknowledged) {
  Start({"--session-ttl", "1ms"});
  ASSERT_OK(ModelClient(server_->address(), "n").Upload(PolicyFile(1)));
  ASSERT_TRUE(Upload(model()));
  // Keeps the starts quick, and has removals interrupted too.
  ASSERT_OK(model().Update(StrCat("settings {keep_versions: ", kKept, "}")));
  for (int round = 0; round < (kSanitized ? 15 : 100); ++round) {
    SCOPED_TRACE(round);
    const uint64_t first = version_;
    const ModelClient updates(server_->address(), "n");
    // The change that was cut off is sent again, and must count once.
    ASSERT_TRUE(Upload(model()));
    ASSERT_TRUE(Update(updates));
    auto uploading = std::async(std::launch::async, [&] {
      while (version_ + 1 < first + kKept && Upload(model())) {
      }
    });
    auto updating = std::async(std::launch::async, [&] {
      while (Update(updates)) {
      }
    });
    std::this_thread::sleep_for(
        std::chrono::microseconds(random_.Below(20'000)));
    Stop(SIGKILL);
    uploading.get();
    updating.get();

    Start({"--session-ttl", "1ms"});
    ASSERT_NO_FATAL_FAILURE(CheckUploads(first));
    ASSERT_NO_FATAL_FAILURE(CheckUpdates(ModelClient(server_->address(), "n")));
  }
}

// Both of the corpus's RAPTOR trajectories, beside a server that never stops.
class Raptor : public LifecycleTest {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_CORPUS();
    raptor_ = ReadRltoolsCase("raptor");
    flags_ = {"--device", "cpu", "--model", "m=" + raptor_.model_path};
    Start(flags_);
    const Server steady(flags_);
    const ModelClient client(steady.address());
    for (int64_t step = 0; step < steps(); ++step) {
      const auto action = Must(client.connection().Step(Request(step)));
      const auto& values = action.outputs(0).values();
      expected_.insert(expected_.end(), values.begin(), values.end());
    }
    ASSERT_TRUE(AllNear(expected_, raptor_.output.values, raptor_.tolerance));
  }

  int64_t steps() const { return raptor_.input.shape[0]; }

  api::EvaluateStepRequest Request(uint64_t step) const {
    auto request = StepRequestFor(
        "m", {"a", "b"},
        absl::MakeSpan(raptor_.input.values).subspan(step * 44, 44),
        {step, step});
    request.set_return_states(true);
    return request;
  }

  testing::AssertionResult Runs(const ModelClient& client,
                                const api::EvaluateStepRequest& request) {
    reply_ = Must(client.connection().Step(request));
    return SameBits(reply_.outputs(0).values(),
                    absl::MakeSpan(expected_).subspan(request.steps(0) * 8, 8));
  }

  std::vector<std::string> flags_;
  api::EvaluateStepResponse reply_;

 private:
  CorpusCase raptor_;
  std::vector<float> expected_;
};

TEST_F(Raptor, IsBitIdenticalAcrossRestarts) {
  for (int64_t step = 0; step < steps(); ++step) {
    ASSERT_TRUE(Runs(model(), Request(step))) << step;
    if (step % 125 != 0) continue;
    const std::string reply = reply_.DebugString();
    Restart(SIGTERM);
    // Sessions also outlast a server on which they never stepped.
    if (step == 125) Restart(SIGINT);
    ASSERT_TRUE(Runs(model(), Request(step)));
    EXPECT_EQ(reply_.DebugString(), reply);
    EXPECT_EQ(server_->Metric(R"(reflexd_step_retries_total{model="m"})"), 2);
  }
}

TEST_F(Raptor, IsBitIdenticalAcrossAMoveByTokenAfterACrash) {
  const int64_t middle = steps() / 2;
  for (int64_t step = 0; step < middle; ++step) {
    ASSERT_TRUE(Runs(model(), Request(step)));
  }
  Stop(SIGKILL);
  const Server second(flags_);
  const ModelClient client(second.address());
  auto request = Request(middle);
  EXPECT_TRUE(IsNotFound(client.connection().Step(request)));
  *request.mutable_states() = reply_.states();
  ASSERT_TRUE(Runs(client, request));
  for (int64_t step = middle + 1; step < steps(); ++step) {
    ASSERT_TRUE(Runs(client, Request(step))) << step;
  }
}

TEST_F(Sessions, AreGoneAfterACrashAndNeverStale) {
  StartWithVersions(1);
  Robot robot("r");
  ASSERT_TRUE(robot.StepsOn(model(), 1));
  Restart(SIGKILL);
  EXPECT_TRUE(IsNotFound(robot.Step(model())));
  ASSERT_TRUE(robot.StepsOn(model(), 1, robot.Token()));

  Restart(SIGTERM);
  Robot stale = robot;  // Its next step is the one that the save would allow.
  ASSERT_TRUE(robot.StepsOn(model(), 1));
  Restart(SIGKILL);
  EXPECT_TRUE(IsNotFound(stale.Step(model())));
  EXPECT_TRUE(IsNotFound(robot.Step(model())));
  EXPECT_EQ(Must(model().Info()).sessions(), 0);
}

TEST_F(Sessions, SurviveAStartThatFails) {
  StartWithVersions(1);
  Robot robot("r");
  ASSERT_TRUE(robot.StepsOn(model(), 1));
  Stop(SIGTERM);
  const Server other({});
  for (const auto& [flag, value] :
       {std::pair<std::string, std::string>{"--listen", other.address()},
        {"--model", "z=" + files_.Write("bad", "no model")}}) {
    EXPECT_EQ(RunCommand({{ProgramPath("reflexd"), "--listen", "127.0.0.1:0",
                           "--metrics-listen", "off", "--data-dir",
                           data_.path(), flag, value}})
                  .exit_code,
              1);
  }
  Start();
  EXPECT_TRUE(robot.StepsOn(model(), 1));
}

TEST_F(Sessions, AreSavedAfterTheDrainOnTheirOwnVersions) {
  StartWithVersions(2, {"--drain", "1h"});
  Robot early("early");
  Robot late("late");
  Robot closed("closed");
  ASSERT_TRUE(early.StepsOn(model(), 1));
  ASSERT_TRUE(closed.StepsOn(model(), 1));
  ASSERT_OK(model().Activate("version: 2"));
  const auto idle_stream = model().connection().OpenSteps();

  server_->process().Signal(SIGTERM);
  Await("readiness to fail",
        [&] { return Must(model().connection().Health()) == "NOT_SERVING"; });
  ASSERT_TRUE(early.StepsOn(model(), 1));
  ASSERT_TRUE(late.StepsOn(model(), 2));
  ASSERT_OK(model().Close("closed"));
  Restart(SIGTERM);

  EXPECT_EQ(Must(model().Info()).versions(0).sessions(), 1);
  EXPECT_TRUE(late.Retries(model()));
  EXPECT_TRUE(early.StepsOn(model(), 1));
  EXPECT_TRUE(late.StepsOn(model(), 2));
  EXPECT_TRUE(IsNotFound(closed.Step(model())));
}

TEST_F(Sessions, ThatStepRightUpToTheEndLoseNoStep) {
  StartWithVersions(1);
  const std::vector<std::string> ids = RobotIds(8);
  std::vector<float> episode = Rows(20'000);
  const std::vector<float> expected = ReferenceActions(Policy(1), episode);
  std::vector<std::atomic<int64_t>> next(ids.size());
  // A step whose reply was lost is sent again, to the next server.
  const auto drive = [&](size_t robot, int64_t limit) {
    const ModelClient client(model());
    for (std::atomic<int64_t>& step = next[robot]; step < limit; ++step) {
      const auto reply = client.Step(
          {ids[robot]},
          absl::MakeSpan(episode).subspan(step * kFeatures, kFeatures),
          StrCat("steps: ", step.load()));
      if (absl::IsUnavailable(reply.status()) ||
          absl::IsCancelled(reply.status())) {
        return;
      }
      ASSERT_OK(reply);
      ASSERT_TRUE(AllNear(
          reply->outputs(0).values(),
          absl::MakeSpan(expected).subspan(step * kActions, kActions), 1e-5));
    }
  };
  for (int round = 0; round < 5; ++round) {
    const int64_t start = next[0];
    std::vector<std::jthread> robots;
    for (size_t i = 0; i < ids.size(); ++i) {
      robots.emplace_back(drive, i, next[i] + 4000);
    }
    Await("steps", [&] { return next[0] > start + 10 || HasFailure(); });
    Stop(SIGTERM);
    robots.clear();
    Start();
  }
}

TEST_F(Sessions, ADamagedOrForeignTokenMovesNothing) {
  StartWithVersions(1);
  const ModelClient other(server_->address(), "other");
  ASSERT_OK(other.Upload(PolicyFile(2)));
  Robot robot("r");
  Robot namesake("r");
  Robot neighbour("neighbour");
  ASSERT_TRUE(robot.StepsOn(model(), 1));
  ASSERT_OK(namesake.Step(other));
  ASSERT_OK(neighbour.Step(model()));

  const std::string token = robot.reply().states(0);
  for (size_t i = 0; i < token.size(); ++i) {
    std::string damaged = token;
    damaged[i] ^= 0x10;
    EXPECT_TRUE(IsInvalid(robot.Step(model(), StateField(damaged)), {"token"}));
    EXPECT_TRUE(IsInvalid(
        robot.Step(model(), StateField(i == 0 ? "x" : token.substr(0, i))),
        {"token"}));
  }
  EXPECT_TRUE(IsRefused(robot.Step(model(), namesake.Token()), {"model"}));
  EXPECT_TRUE(
      IsInvalid(robot.Step(model(), neighbour.Token()), {"another session"}));
  EXPECT_TRUE(robot.Retries(model()));
  EXPECT_TRUE(robot.StepsOn(model(), 1));
}

TEST_F(Sessions, MoveByExportAndImportToWhereverTheirWeightsAre) {
  StartWithVersions(2);
  Robot first("first");
  Robot second("second");
  for (int step = 0; step < 3; ++step) {
    ASSERT_TRUE(first.StepsOn(model(), 1));
    ASSERT_TRUE(second.StepsOn(model(), 2, "version: 2"));
  }
  // More than one message holds.
  constexpr int kCrowd = 30'000;
  ASSERT_OK(model().Reset(RobotIds(kCrowd), Rows(kCrowd)));
  const std::vector<api::SavedSession> saved = Must(model().Export());
  ASSERT_EQ(saved.size(), kCrowd + 2);
  EXPECT_TRUE(Robot(first).StepsOn(model(), 1));

  const Server replica({"--device", "cpu"});
  const ModelClient there(replica.address());
  for (const int seed : {1, 7, 2}) ASSERT_OK(there.Upload(PolicyFile(seed)));
  EXPECT_EQ(Must(there.Import(saved)).imported(), saved.size());
  EXPECT_TRUE(first.Retries(there));
  EXPECT_TRUE(first.StepsOn(there, 1));
  EXPECT_TRUE(second.StepsOn(there, 3, "", /*seed=*/2));

  const auto again = Must(there.Import(saved));
  EXPECT_EQ(again.imported(), 0);
  EXPECT_EQ(again.skipped(), saved.size());
  EXPECT_TRUE(first.StepsOn(there, 1));

  // Back again, only the two have moved on.
  EXPECT_EQ(Must(model().Import(Must(there.Export()))).imported(), 2);
  Restart(SIGTERM);
  EXPECT_EQ(Must(model().Info()).sessions(), saved.size());
  EXPECT_TRUE(first.StepsOn(model(), 1));
  EXPECT_TRUE(second.StepsOn(model(), 2));
}

TEST_F(Sessions, AnImportIsAllOrNothing) {
  StartWithVersions(1, {"--max-sessions", "2"});
  Robot robot("r");
  ASSERT_TRUE(robot.StepsOn(model(), 1));
  const api::SavedSession good = Must(model().Export()).at(0);
  ASSERT_OK(model().Close("r"));
  const auto import_beside = [&](const auto& edit) {
    api::SavedSession other = good;
    other.set_session("other");
    edit(other);
    return model().Import({good, other});
  };
  using Saved = api::SavedSession&;
  EXPECT_TRUE(IsInvalid(import_beside([](Saved s) { s.add_state(0); }), {}));
  EXPECT_TRUE(
      IsInvalid(import_beside([](Saved s) { s.set_state(0, NAN); }), {}));
  EXPECT_TRUE(IsInvalid(import_beside([](Saved s) { s.set_session(""); }), {}));

  EXPECT_TRUE(IsInvalid(import_beside([](Saved s) { s.set_step(-1); }), {}));
  EXPECT_TRUE(IsInvalid(
      import_beside([](Saved s) { s.mutable_reply()->add_outputs(0); }), {}));
  EXPECT_TRUE(IsInvalid(
      import_beside([](Saved s) { s.mutable_reply()->set_outputs(0, NAN); }),
      {}));
  EXPECT_TRUE(IsRefused(
      import_beside([](Saved s) { s.set_weights_digest(Sha256Hex("x")); }),
      {"weights"}));

  const auto renamed = model().StartImport({good});
  api::ImportSessionsRequest elsewhere;
  elsewhere.set_model("other");
  renamed->Write(elsewhere);
  renamed->CloseWrites();
  EXPECT_TRUE(IsInvalid(renamed->Finish(), {"'m'", "'other'"}));

  std::vector<api::SavedSession> three(3, good);
  three[1].set_session("b");
  three[2].set_session("c");
  EXPECT_TRUE(IsError(model().Import(three).status(),
                      StatusCode::kResourceExhausted, {"--max-sessions"}));
  for (int round = 0; round < 20; ++round) {
    const auto cancelled = model().StartImport({good});
    ASSERT_OK(model().Info());
  }
  Restart(SIGTERM);
  EXPECT_EQ(Must(model().Info()).sessions(), 0);

  // A bare state, as another program would make it.
  api::SavedSession bare;
  bare.set_session("r");
  *bare.mutable_state() = good.state();
  EXPECT_EQ(Must(model().Import({bare, bare})).imported(), 1);
  EXPECT_OK(Robot("the other place").Step(model()));
  EXPECT_FALSE(robot.Retries(model()));
  EXPECT_TRUE(robot.StepsOn(model(), 1));
}

}  // namespace
}  // namespace reflexd
