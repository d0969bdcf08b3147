// Uploading, choosing and removing versions, through a real server.

#include <array>
#include <atomic>
#include <csignal>
#include <future>
#include <map>
#include <set>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "core/base/sha256.h"
#include "core/formats/native.h"
#include "tests/core/formats/rltools_file.h"
#include "tests/e2e/lifecycle.h"

namespace reflexd {
namespace {

using absl::StatusCode;
using absl::StrCat;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;

using Uploads = LifecycleTest;
using Rollouts = LifecycleTest;

std::string OtherPortsFile() {
  return WriteNative(Policy(9, {GruLayer(4), DenseLayer(kActions + 1)}));
}

TEST_F(Uploads, AFileAboveTheClientsMessageLimitGoesUpAndComesDownUnchanged) {
  Start();
  const std::string file = LargePolicyFile(1, 9 << 20);
  const std::string sha256 = Sha256Hex(file);
  const auto uploaded = Must(model().Upload(
      file, StrCat("sha256: '", sha256, "' size: ", file.size())));
  EXPECT_EQ(uploaded.version(), 1);
  EXPECT_TRUE(uploaded.active());
  EXPECT_EQ(uploaded.sha256(), sha256);

  Restart(SIGKILL);
  const auto downloaded = Must(model().Download());
  EXPECT_TRUE(downloaded.data() == file);
  EXPECT_EQ(downloaded.size(), file.size());
  EXPECT_EQ(downloaded.sha256(), sha256);
  EXPECT_EQ(downloaded.version(), 1);
  EXPECT_EQ(Must(model().Info()).versions(0).sha256(), sha256);
  EXPECT_TRUE(IsNotFound(model().Download("version: 2")));
}

TEST_F(Uploads, ForeignFormatsAreDetectedAndComeDownAsNativeFiles) {
  Start();
  Robot robot("r");
  for (const uint64_t version : {1, 2}) {
    const RltoolsFile rltools(Policy(version));
    const std::string file = version == 1 ? rltools.Hdf5() : rltools.Tar();
    EXPECT_EQ(Must(model().Upload(file, "td3_head: false", 1000)).sha256(),
              Sha256Hex(file));
    Restart(SIGKILL);
    EXPECT_EQ(Must(model().Info()).format(),
              version == 1 ? "rltools-hdf5" : "rltools-tar");
    EXPECT_TRUE(robot.StepsOn(model(), version, kReset));
  }
  const auto downloaded = Must(model().Download("version: 1"));
  EXPECT_EQ(downloaded.sha256(), Sha256Hex(downloaded.data()));
  EXPECT_OK(ReadNative(downloaded.data()));
  ASSERT_OK(model().Upload(downloaded.data()));
  EXPECT_TRUE(robot.StepsOn(model(), 3, kReset, /*seed=*/1));
}

TEST_F(Uploads, GrpcurlSendsOneInASingleMessage) {
  SKIP_WITHOUT_GRPCURL();
  Start();
  const Finished outcome = RunCommand(
      {.arguments = {GrpcurlPath(), "-plaintext", "-d", "@", server_->address(),
                     "reflex.v1.Models/UploadCheckpoint"},
       .input = StrCat(R"({"model": "m", "data": ")",
                       absl::Base64Escape(PolicyFile(1)), "\"}")});
  EXPECT_EQ(outcome.exit_code, 0) << outcome.err;
  EXPECT_THAT(outcome.out, HasSubstr(R"("version": "1")"));
  EXPECT_TRUE(Robot("r").StepsOn(model(), 1));
}

TEST_F(Uploads, MayRepeatTheirOptionsInEveryMessage) {
  Start();
  const std::string file = PolicyFile(1);
  const auto call = model().StartUpload(file.substr(0, 100), "hold: true");
  api::UploadCheckpointRequest rest;
  rest.set_model("m");
  rest.set_hold(true);
  rest.set_data(file.substr(100));
  rest.set_sha256(Sha256Hex(file));
  call->Write(rest);
  call->CloseWrites();
  api::UploadCheckpointResponse response;
  call->Read(response);
  EXPECT_OK(call->Finish());
  EXPECT_TRUE(Robot("r").StepsOn(model(), 1));
}

TEST_F(Uploads, AtOnceEachGetANumberOfTheirOwn) {
  Start();
  std::vector<std::future<uint64_t>> versions;
  for (uint64_t seed = 1; seed <= 8; ++seed) {
    versions.push_back(std::async(std::launch::async, [this, seed] {
      return Must(model().Upload(PolicyFile(seed), "", 500)).version();
    }));
  }
  for (uint64_t seed = 1; seed <= 8; ++seed) {
    const uint64_t version = versions[seed - 1].get();
    EXPECT_TRUE(
        Robot(StrCat(seed))
            .StepsOn(model(), version, StrCat("version: ", version), seed));
  }
  EXPECT_THAT(Versions(), ElementsAre(1, 2, 3, 4, 5, 6, 7, 8));
}

// Whatever a test sends, it must leave the model and a live session alone.
class BadUploads : public LifecycleTest {
 protected:
  void SetUp() override {
    StartWithVersions(1, {"--max-upload-bytes", "1MiB"});
    ASSERT_TRUE(robot_.StepsOn(model(), 1));
    before_ = Snapshot();
  }

  void TearDown() override {
    Restart(SIGTERM);  // Lets work in the background finish.
    EXPECT_EQ(Snapshot(), before_);
    EXPECT_TRUE(robot_.StepsOn(model(), 1));
    EXPECT_EQ(Must(model().Upload(file_)).version(), 2);
  }

  const std::string file_ = PolicyFile(2);

 private:
  Robot robot_{"r"};
  std::string before_;
};

TEST_F(BadUploads, CorruptAndForeignFiles) {
  EXPECT_TRUE(IsInvalid(model().Upload(""), {"empty"}));
  EXPECT_TRUE(IsInvalid(model().Upload("\x80\x04\x95 and so on"), {"pickle"}));
  EXPECT_TRUE(IsInvalid(
      model().Upload("\x89HDF\r\n\x1a\n" + std::string(200, '\0')), {"HDF5"}));
  std::string not_finite = file_;
  not_finite.replace(not_finite.size() - 4, 4, "\xff\xff\xff\x7f");
  EXPECT_TRUE(IsInvalid(model().Upload(not_finite), {}));

  RltoolsFile wrong_example(Policy(2));
  wrong_example.datasets["/example/output"].values[0] += 1;
  EXPECT_TRUE(IsInvalid(model().Upload(wrong_example.Hdf5()), {"example"}));
}

TEST_F(BadUploads, AFileThatIsNotTheOneAnnounced) {
  const std::string other = StrCat("sha256: '", Sha256Hex("other"), "'");
  EXPECT_THAT(std::string(model().Upload(file_, other).status().message()),
              HasSubstr("SHA-256"));
  for (const size_t size : {file_.size() - 1, file_.size() + 1}) {
    EXPECT_THAT(
        model().Upload(file_, StrCat("size: ", size)).status().ToString(),
        HasSubstr(StrCat(size)));
  }

  const auto call = model().StartUpload(file_);
  api::UploadCheckpointRequest last;
  last.set_sha256(Sha256Hex("other"));
  call->Write(last);
  call->CloseWrites();
  EXPECT_THAT(call->Finish().ToString(), HasSubstr("SHA-256"));
}

TEST_F(BadUploads, TruncatedFiles) {
  const RltoolsFile rltools(Policy(2));
  for (const std::string& file : {file_, rltools.Hdf5()}) {
    for (const size_t size : {size_t{5}, file.size() / 2, file.size() - 1}) {
      EXPECT_TRUE(IsInvalid(model().Upload(file.substr(0, size)), {})) << size;
    }
  }
  // Cut between two entries, an archive can look like a shorter model.
  const std::string tar = rltools.Tar();
  int cuts = 0;
  for (size_t size = 512; size < tar.size(); size += 512) {
    if (tar.compare(size + 257, 5, "ustar") != 0) continue;
    EXPECT_TRUE(IsInvalid(model().Upload(tar.substr(0, size)), {})) << size;
    ++cuts;
  }
  EXPECT_GT(cuts, 20);
}

TEST_F(BadUploads, ACancelledStreamEvenWithTheWholeFileSent) {
  for (int round = 0; round < 50; ++round) {
    const auto call =
        model().StartUpload(round % 5 == 0 ? file_.substr(0, 900) : file_);
    // A later call on the connection shows that the data has arrived.
    if (round % 2 == 0) Must(model().Info());
  }
  const auto abandoned = model().StartUpload(file_);
  ASSERT_OK(model().Info());
  Restart(SIGTERM);
  EXPECT_FALSE(abandoned->Finish().ok());
}

TEST_F(BadUploads, AnOptionThatComesTooLate) {
  api::UploadCheckpointRequest late[3];
  late[0].set_hold(true);
  late[1].set_model("other");
  late[2].mutable_settings()->set_require_steps(true);
  for (const api::UploadCheckpointRequest& message : late) {
    const auto call = model().StartUpload(file_);
    call->Write(message);
    call->CloseWrites();
    EXPECT_TRUE(IsInvalid(call->Finish(), {"first message"}));
  }
}

TEST_F(BadUploads, AStreamWithoutAMessage) {
  const auto call =
      model().connection().Open("reflex.v1.Models/UploadCheckpoint");
  call->CloseWrites();
  EXPECT_TRUE(IsInvalid(call->Finish(), {}));
}

TEST_F(BadUploads, AFileOverTheLimit) {
  const std::string large = LargePolicyFile(2, 2 << 20);
  for (const auto& result : {model().Upload(large, "", 100'000),
                             model().Upload("x", "size: 1000000000000")}) {
    EXPECT_TRUE(IsError(result.status(), StatusCode::kResourceExhausted,
                        {"--max-upload-bytes"}));
  }
}

TEST_F(BadUploads, NamesThatAreNotAllowed) {
  for (const std::string& name :
       {std::string("../x"), std::string("a/b"), std::string(""),
        std::string(".hidden"), std::string("a b"), std::string("m\0x", 3),
        std::string(129, 'a')}) {
    EXPECT_TRUE(IsInvalid(ModelClient(server_->address(), name).Upload(file_),
                          {"name"}));
  }
  EXPECT_EQ(Must(model().connection().Unary<api::ListModelsResponse>(
                     "reflex.v1.Models/ListModels", api::ListModelsRequest()))
                .models_size(),
            1);
}

TEST_F(BadUploads, BadSettings) {
  for (const std::string settings :
       {"device: 'tpu'", "precision: 'fp8'", "gather_prior_count: -1",
        "gather_prior_count: nan"}) {
    const std::string field = StrCat("settings {", settings, "}");
    EXPECT_TRUE(IsInvalid(model().Upload(file_, field), {})) << settings;
    EXPECT_TRUE(IsInvalid(model().Update(field), {})) << settings;
  }
}

TEST_F(BadUploads, LinksToAGoodFileOnTheServersDisk) {
  constexpr char kWeights[] = "/actor/layers/1/weights/parameters";
  RltoolsFile rltools(Policy(2));
  const std::string outside = files_.Write("outside.h5", rltools.Hdf5());
  rltools.Remove(kWeights);
  const std::string linked = rltools.Hdf5([&](hid_t file) {
    H5Gclose(H5Gcreate2(file, "/actor/layers/1/weights", H5P_DEFAULT,
                        H5P_DEFAULT, H5P_DEFAULT));
    H5Lcreate_external(outside.c_str(), kWeights, file, kWeights, H5P_DEFAULT,
                       H5P_DEFAULT);
  });
  EXPECT_TRUE(IsInvalid(model().Upload(linked), {"link"}));
  EXPECT_TRUE(IsInvalid(
      model().Upload(rltools.Tar("", StrCat(kWeights, "/data").c_str())),
      {"link"}));
}

TEST_F(Rollouts, ASessionKeepsItsVersionUntilItResets) {
  StartWithVersions(1);
  Robot early("early");
  Robot late("late");
  EXPECT_TRUE(early.StepsOn(model(), 1));
  ASSERT_OK(model().Upload(PolicyFile(2)));
  EXPECT_TRUE(early.StepsOn(model(), 1));
  EXPECT_TRUE(late.StepsOn(model(), 2));
  EXPECT_TRUE(IsRefused(early.Step(model(), "version: 2"), {"reset"}));
  const api::ModelInfo info = Must(model().Info());
  EXPECT_EQ(info.versions(0).sessions(), 1);
  EXPECT_EQ(info.versions(1).sessions(), 1);

  EXPECT_TRUE(early.StepsOn(model(), 2, kReset));
  EXPECT_EQ(Must(model().Info()).versions(0).sessions(), 0);
  EXPECT_EQ(Must(model().Info()).versions(1).sessions(), 2);

  EXPECT_EQ(Must(model().Activate("version: 1")).previous_version(), 2);
  EXPECT_TRUE(early.Retries(model()));
  EXPECT_TRUE(early.StepsOn(model(), 2));
  EXPECT_TRUE(late.StepsOn(model(), 1, kReset));
  EXPECT_TRUE(IsNotFound(model().Activate("version: 3")));
}

TEST_F(Rollouts, AStatelessSessionFollowsTheActiveVersion) {
  Start();
  const std::vector<float> row = Rows(1);
  for (const uint64_t version : {1, 2}) {
    const Graph policy = Policy(version, {DenseLayer(kActions)});
    ASSERT_OK(model().Upload(WriteNative(policy)));
    const auto reply =
        Must(model().Step({"r"}, row, StrCat("steps: ", version - 1)));
    EXPECT_THAT(reply.versions(), ElementsAre(version));
    EXPECT_TRUE(AllNear(reply.outputs(0).values(),
                        ReferenceActions(policy, row), 1e-5));
  }
}

TEST_F(Rollouts, AHeldVersionRunsOnlyWhenNamed) {
  Start();
  EXPECT_TRUE(Must(model().Upload(PolicyFile(1), "hold: true")).active());
  EXPECT_FALSE(Must(model().Upload(PolicyFile(2), "hold: true")).active());
  EXPECT_TRUE(Robot("a").StepsOn(model(), 1));
  EXPECT_TRUE(Robot("b").StepsOn(model(), 2, "version: 2"));
  EXPECT_EQ(Must(model().Evaluate(Rows(1), "version: 2")).version(), 2);
  ASSERT_OK(model().Activate("version: 2"));
  EXPECT_TRUE(Robot("c").StepsOn(model(), 2));
}

TEST_F(Rollouts, OtherPortsBecomeActiveOnlyOnRequest) {
  StartWithVersions(1);
  Robot robot("r");
  ASSERT_TRUE(robot.StepsOn(model(), 1));
  const auto held = Must(model().Upload(OtherPortsFile()));
  EXPECT_EQ(held.version(), 2);
  EXPECT_FALSE(held.active());
  EXPECT_THAT(held.notices(), Contains(HasSubstr("ports")));
  EXPECT_TRUE(IsRefused(model().Activate("version: 2"), {"allow_port_change"}));
  EXPECT_TRUE(IsRefused(model().SetCanary("version: 2 share: 0.5"), {"ports"}));
  EXPECT_EQ(Must(model().Info()).active_version(), 1);

  ASSERT_OK(model().Activate("version: 2 allow_port_change: true"));
  EXPECT_TRUE(robot.StepsOn(model(), 1));
  EXPECT_THAT(Must(model().Reset({"new"}, Rows(1))).outputs(0).shape(),
              ElementsAre(1, kActions + 1));
  EXPECT_TRUE(IsRefused(model().Step({"r", "new"}, Rows(2)), {"ports"}));
  EXPECT_TRUE(
      Must(model().Upload(PolicyFile(3), "allow_port_change: true")).active());
  // The size of the state is no port.
  const Graph wider = Policy(4, {GruLayer(20), DenseLayer(kActions)});
  EXPECT_TRUE(Must(model().Upload(WriteNative(wider))).active());
}

TEST_F(Rollouts, ACanaryTakesAStableShareOfNewSessions) {
  StartWithVersions(2);
  const std::vector<std::string> ids = RobotIds(2000);
  const auto on_canary = [&](const ModelClient& client, bool reset = true) {
    auto request = client.StepRequest(ids, Rows(std::ssize(ids)));
    request.mutable_resets()->Resize(request.sessions_size(), reset);
    const auto reply = Must(client.connection().Step(request));
    std::set<int> rows;
    for (int i = 0; i < reply.versions_size(); ++i) {
      if (reply.versions(i) == 2) rows.insert(i);
    }
    return rows;
  };
  EXPECT_EQ(on_canary(model()).size(), 0);
  ASSERT_OK(model().SetCanary("version: 2 share: 0.1"));
  EXPECT_EQ(on_canary(model(), /*reset=*/false).size(), 0);
  const std::set<int> tenth = on_canary(model());
  EXPECT_NEAR(tenth.size(), 200, 60);

  EXPECT_EQ(Must(model().Evaluate(Rows(1))).version(), 1);

  const Server replica({});
  const ModelClient other(replica.address());
  for (const int seed : {1, 2}) Must(other.Upload(PolicyFile(seed), "hold: 1"));
  ASSERT_OK(other.SetCanary("version: 2 share: 0.1"));
  EXPECT_EQ(on_canary(other), tenth);
  Restart(SIGKILL);
  EXPECT_EQ(on_canary(model()), tenth);

  ASSERT_OK(model().SetCanary("version: 2 share: 0.5"));
  const std::set<int> half = on_canary(model());
  EXPECT_NEAR(half.size(), 1000, 100);
  EXPECT_TRUE(std::ranges::includes(half, tenth));
  ASSERT_OK(model().SetCanary("version: 2 share: 1"));
  EXPECT_EQ(on_canary(model()).size(), ids.size());
  EXPECT_TRUE(Robot("new").StepsOn(model(), 2));

  for (const char* share : {"-0.1", "1.1", "nan"}) {
    EXPECT_TRUE(IsInvalid(
        model().SetCanary(StrCat("version: 2 share: ", share)), {"share"}));
  }
  EXPECT_TRUE(IsNotFound(model().SetCanary("version: 3 share: 0.5")));
  ASSERT_OK(model().SetCanary("version: 2 share: 0"));
  EXPECT_EQ(on_canary(model()).size(), 0);
  ASSERT_OK(model().SetCanary("version: 2 share: 1"));
  ASSERT_OK(model().Activate("version: 1"));
  EXPECT_EQ(Must(model().Info()).canary_version(), 0);
  EXPECT_EQ(on_canary(model()).size(), 0);
}

TEST_F(Rollouts, ARevokedVersionRefusesItsSessionsUntilTheyReset) {
  StartWithVersions(2);
  Robot robot("r");
  Robot patient("patient");
  Robot moved("moved");
  for (Robot* each : {&robot, &patient, &moved}) {
    ASSERT_TRUE(each->StepsOn(model(), 1));
  }
  ASSERT_OK(model().Close("moved"));
  EXPECT_TRUE(IsRefused(model().Revoke("version: 1"), {"active"}));
  ASSERT_OK(model().Activate("version: 2"));
  EXPECT_EQ(Must(model().Revoke("version: 1")).sessions(), 2);

  Restart(SIGTERM);
  EXPECT_TRUE(Must(model().Info()).versions(0).revoked());
  EXPECT_TRUE(IsRefused(robot.Step(model()), {"revoked", "reset"}));
  EXPECT_TRUE(IsRefused(moved.Step(model(), moved.Token()), {"revoked"}));
  EXPECT_TRUE(IsRefused(Robot("new").Step(model(), "version: 1"), {"revoked"}));
  EXPECT_TRUE(IsRefused(model().Evaluate(Rows(1), "version: 1"), {"revoked"}));
  EXPECT_TRUE(IsRefused(model().Activate("version: 1"), {"revoked"}));
  EXPECT_TRUE(IsRefused(model().SetCanary("version: 1 share: 1"), {"revoked"}));
  EXPECT_TRUE(robot.StepsOn(model(), 2, kReset));

  ASSERT_OK(model().Revoke("version: 1 undo: true"));
  EXPECT_TRUE(patient.StepsOn(model(), 1));
  EXPECT_TRUE(moved.StepsOn(model(), 1, moved.Token()));
}

TEST_F(Rollouts, RevokingTheCanarySendsNewSessionsToTheActiveVersion) {
  StartWithVersions(2);
  ASSERT_OK(model().SetCanary("version: 2 share: 1"));
  Robot robot("r");
  ASSERT_TRUE(robot.StepsOn(model(), 2));
  ASSERT_OK(model().Revoke("version: 2"));
  EXPECT_TRUE(IsRefused(robot.Step(model()), {"revoked"}));
  EXPECT_TRUE(robot.StepsOn(model(), 1, kReset));
}

TEST_F(Rollouts, DeletingAModelFreesItsSessionsButNotItsNumbers) {
  StartWithVersions(2, {"--max-sessions", "1"});
  Robot robot("r");
  ASSERT_TRUE(robot.StepsOn(model(), 1));
  ASSERT_OK(model().Normalize(Rows(4)));
  EXPECT_TRUE(IsRefused(model().Delete(), {"force"}));
  ASSERT_OK(model().Delete("force: true"));
  EXPECT_TRUE(IsNotFound(robot.Step(model())));
  EXPECT_TRUE(IsNotFound(model().Delete()));
  EXPECT_THAT(server_->Metrics(), testing::Not(HasSubstr("model=\"m\"")));

  EXPECT_EQ(Must(model().Upload(PolicyFile(3))).version(), 3);
  EXPECT_TRUE(IsNotFound(robot.Step(model())));
  EXPECT_TRUE(robot.StepsOn(model(), 3, kReset));
  ASSERT_OK(model().Close("r"));
  ASSERT_OK(model().Delete());
  Restart(SIGKILL);
  EXPECT_TRUE(IsNotFound(model().Info()));
  EXPECT_EQ(Must(model().Upload(PolicyFile(4))).version(), 4);
  EXPECT_THAT(Versions(), ElementsAre(4));
}

TEST_F(Rollouts, RetentionSparesWhatIsActiveInUseOrRecentlyUsed) {
  StartWithVersions(7);
  Robot robot("r");
  ASSERT_TRUE(robot.StepsOn(model(), 2, "version: 2"));
  ASSERT_OK(model().SetCanary("version: 3 share: 0.01"));
  // Its token may still come back.
  Robot away("away");
  ASSERT_TRUE(away.StepsOn(model(), 4, "version: 4"));
  ASSERT_OK(model().Close("away"));

  ASSERT_OK(model().Update("settings {keep_versions: 1}"));
  Await("retention", [&] { return Versions().size() <= 5; });
  EXPECT_THAT(Versions(), ElementsAre(1, 2, 3, 4, 7));
  EXPECT_TRUE(IsNotFound(model().Download("version: 5")));
  EXPECT_TRUE(robot.StepsOn(model(), 2));

  ASSERT_OK(model().Upload(PolicyFile(8), "hold: true"));
  EXPECT_THAT(Versions(), ElementsAre(1, 2, 3, 4, 8));

  // A restart is no reason to remove what was used.
  Restart(SIGTERM);
  ASSERT_OK(model().Upload(PolicyFile(9), "hold: true"));
  EXPECT_TRUE(away.StepsOn(model(), 4, away.Token()));
  EXPECT_TRUE(robot.StepsOn(model(), 2));
}

TEST_F(Rollouts, RetentionRemovesAVersionOnceItsSessionsHaveExpired) {
  Start({"--session-ttl", "100ms", "--model",
         "m=" + files_.Write("policy", PolicyFile(1)), "--model-option",
         "m:keep-versions=2"});
  Robot robot("r");
  ASSERT_TRUE(robot.StepsOn(model(), 1));
  for (const int seed : {2, 3}) ASSERT_OK(model().Upload(PolicyFile(seed)));
  Await("retention", [&] { return Versions().size() == 2; });
  EXPECT_TRUE(IsRefused(robot.Step(model(), robot.Token()), {"reset"}));
  // The file that made the removed version is not news.
  Restart(SIGKILL);
  EXPECT_THAT(Versions(), ElementsAre(2, 3));
  EXPECT_EQ(Must(model().Info()).active_version(), 3);
}

TEST_F(Rollouts, AChangeThatIsSentAgainIsAppliedOnce) {
  StartWithVersions(1);
  const std::vector<float> rows = Rows(4);
  const auto send_all = [&] {
    const std::vector<std::string> replies = {
        Must(model().Upload(PolicyFile(2), "request_id: 'a'")).DebugString(),
        Must(model().Activate("version: 1 request_id: 'b'")).DebugString(),
        Must(model().SetCanary("version: 2 share: 1 request_id: 'c'"))
            .DebugString(),
        Must(model().Revoke("version: 2 request_id: 'd'")).DebugString(),
        Must(model().Normalize(rows, "request_id: 'e'")).DebugString(),
        Must(model().Rollback("revision: 0 request_id: 'f'")).DebugString(),
        Must(model().Freeze("request_id: 'g'")).DebugString(),
        Must(model().Update("settings {require_steps: true} request_id: 'h'"))
            .DebugString()};
    return replies;
  };
  const std::vector<std::string> first = send_all();
  ASSERT_OK(model().Freeze("undo: true"));
  ASSERT_OK(model().Revoke("version: 2 undo: true"));
  ASSERT_OK(model().Update("settings {require_steps: false}"));
  ASSERT_OK(model().Upload(PolicyFile(3)));
  const std::string before = Snapshot();
  EXPECT_EQ(send_all(), first);
  Restart(SIGKILL);
  EXPECT_EQ(send_all(), first);
  EXPECT_EQ(
      Must(model().Upload(PolicyFile(2), "request_id: 'a'", 99)).version(), 2);

  for (const absl::Status& status :
       {model().Upload(PolicyFile(4), "request_id: 'a'").status(),
        model().Activate("version: 2 request_id: 'b'").status(),
        model().Normalize(Rows(4), "request_id: 'e'").status(),
        model().Delete("request_id: 'g'").status()}) {
    EXPECT_TRUE(IsError(status, StatusCode::kAlreadyExists));
  }
  EXPECT_TRUE(IsInvalid(
      model().Freeze(StrCat("request_id: '", std::string(257, 'x'), "'")),
      {"256"}));
  EXPECT_EQ(Snapshot(), before);

  // A refusal does not use up its id.
  EXPECT_TRUE(IsNotFound(model().Activate("version: 9 request_id: 'i'")));
  EXPECT_OK(model().Delete("request_id: 'i'"));
  EXPECT_OK(model().Delete("request_id: 'i'"));
  ASSERT_OK(model().Upload(PolicyFile(4)));
  EXPECT_OK(model().Delete("request_id: 'i'"));
  EXPECT_THAT(Versions(), ElementsAre(4));
}

TEST_F(Rollouts, AChangeThatRacesItsOwnRetryIsAppliedOnce) {
  StartWithVersions(1);
  const std::vector<float> rows = Rows(4);
  std::vector<std::future<void>> senders;
  for (int i = 0; i < 8; ++i) {
    senders.push_back(std::async(std::launch::async, [&] {
      EXPECT_EQ(
          Must(model().Upload(PolicyFile(2), "request_id: 'a'")).version(), 2);
      EXPECT_EQ(Must(model().Normalize(rows, "request_id: 'b'")).revision(), 1);
    }));
  }
  for (auto& sender : senders) sender.get();
  EXPECT_THAT(Versions(), ElementsAre(1, 2));
  EXPECT_EQ(Must(model().Normalization()).count(), 4);
}

// Robots step on streams while versions and statistics change under them.
class Fleet : public LifecycleTest {
 protected:
  static constexpr uint64_t kVersions = kSanitized ? 21 : 101;
  static constexpr int kUpdatesPerVersion = 10;

  struct Step {
    std::vector<float> observation;
    std::vector<float> action;
    uint64_t revision;
  };
  struct Episode {
    uint64_t version;
    std::vector<Step> steps;
  };

  // Steps some robots in one message, each resetting at moments of its own.
  std::vector<Episode> Drive(const std::vector<std::string>& ids) {
    const ModelClient client(server_->address());
    const auto stream = client.connection().OpenSteps();
    const int64_t rows = std::ssize(ids);
    Random random(1, ids[0]);
    std::vector<Episode> episodes;
    std::vector<size_t> current(rows);
    for (uint64_t step = 0; !done_; ++step) {
      const Tensor seen = RandomTensor({rows, kFeatures}, random, 2);
      auto request = StepRequestFor("m", ids, seen.values,
                                    std::vector<uint64_t>(rows, step));
      // What was acknowledged before a step was sent must hold for it.
      const uint64_t active = active_;
      std::vector<uint64_t> revisions(revisions_.begin(), revisions_.end());
      for (int64_t row = 0; row < rows; ++row) {
        request.add_resets(step == 0 || random.Below(20) == 0);
      }
      const auto reply = Exchange(*stream, request);
      if (reply.has_error()) throw std::runtime_error(reply.error().message());
      for (int row = 0; row < rows; ++row) {
        const uint64_t version = reply.versions(row);
        if (request.resets(row)) {
          EXPECT_GE(version, active);
          current[row] = episodes.size();
          episodes.push_back({version});
        }
        EXPECT_EQ(version, episodes[current[row]].version);
        EXPECT_GE(reply.revisions(row), revisions.at(version));
        const float* observation = &seen.values[row * kFeatures];
        const float* action = &reply.outputs(0).values()[row * kActions];
        episodes[current[row]].steps.push_back(
            {{observation, observation + kFeatures},
             {action, action + kActions},
             reply.revisions(row)});
      }
      ++messages_;
      // Leaves the changes some processor time.
      std::this_thread::sleep_for(std::chrono::milliseconds(3));
    }
    return episodes;
  }

  void AwaitSteps(int messages) {
    const int64_t target = messages_ + messages;
    Await("the robots to step", [&] { return messages_ >= target; });
  }

  void ChangeEverything() {
    for (uint64_t version = 2; version <= kVersions; ++version) {
      AwaitSteps(32);
      ASSERT_EQ(
          Must(model().Upload(PolicyFile(version), "hold: true")).version(),
          version);
      ASSERT_OK(model().Activate(StrCat("version: ", version)));
      active_ = version;
      for (int update = 0; update < kUpdatesPerVersion; ++update) {
        // The version before still has sessions.
        const uint64_t target = version - random_.Below(2);
        const std::vector<float> rows = Rows(4, random_.Uniform(2), 2);
        PooledRows pooled = statistics_[{target, revisions_[target]}];
        pooled.Add(rows);
        const auto reply =
            Must(model().Normalize(rows, StrCat("version: ", target)));
        ASSERT_EQ(reply.revision(), ++revisions_[target]);
        statistics_[{target, reply.revision()}] = pooled;
        AwaitSteps(1);
      }
    }
  }

  std::atomic<bool> done_ = false;
  std::atomic<int64_t> messages_ = 0;
  std::atomic<uint64_t> active_ = 1;
  std::array<std::atomic<uint64_t>, kVersions + 1> revisions_ = {};
  // By version and revision.
  std::map<std::pair<uint64_t, uint64_t>, PooledRows> statistics_;
};

TEST_F(Fleet, EveryActionIsTheReferencesForTheVersionAndRevisionThatItNames) {
  StartWithVersions(1);
  const std::vector<std::string> ids = RobotIds(64);
  std::vector<std::future<std::vector<Episode>>> streams;
  {
    const absl::Cleanup stop = [&] { done_ = true; };
    for (auto first = ids.begin(); first != ids.end();) {
      const auto end = first + (streams.size() % 2 == 0 ? 1 : 7);
      streams.push_back(std::async(
          std::launch::async,
          [this, some = std::vector(first, end)] { return Drive(some); }));
      first = end;
    }
    ASSERT_NO_FATAL_FAILURE(ChangeEverything());
  }

  std::vector<Graph> policies;
  for (uint64_t seed = 0; seed <= kVersions; ++seed) {
    policies.push_back(Policy(seed));
    statistics_[{seed, 0}] = {};
  }
  std::set<std::pair<uint64_t, uint64_t>> named;
  for (auto& stream : streams) {
    for (const Episode& episode : stream.get()) {
      std::vector<float> inputs;
      std::vector<float> actions;
      for (const Step& step : episode.steps) {
        const std::pair key(episode.version, step.revision);
        named.insert(key);
        for (const float x :
             statistics_.at(key).Standardize(step.observation)) {
          inputs.push_back(x);
        }
        actions.insert(actions.end(), step.action.begin(), step.action.end());
      }
      ASSERT_TRUE(AllNear(
          actions, ReferenceActions(policies[episode.version], inputs), 2e-5))
          << "version " << episode.version;
    }
  }
  EXPECT_GT(named.size(), kVersions * 2);
}

}  // namespace
}  // namespace reflexd
