#include <atomic>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "core/base/file.h"
#include "core/base/sha256.h"
#include "tests/e2e/cli_support.h"
#include "tests/e2e/relay.h"

namespace reflexd {
namespace {

using nlohmann::json;
using testing::AllOf;
using testing::ContainsRegex;
using testing::HasSubstr;

constexpr char kScale[] = R"({"inputs": [{"shape": [2]}], "layers": [
  {"type": "standardize", "parameters": {"mean": 0, "precision": 2}}]})";

std::string Contents(const std::string& path) {
  return Must(ReadFile(path, 1 << 30));
}
std::string Fixture(const std::string& name) {
  return SourcePath("tests/client/data/" + name);
}

Finished CtlAt(const std::string& address, Words words,
               const std::string& input = "") {
  words.insert(words.begin(), {"--server", address, "--timeout", "1m"});
  return Reflexctl(words, input);
}

class CliLifecycleTest : public testing::Test {
 protected:
  Finished Ctl(const Words& words, const std::string& input = "") {
    return CtlAt(server_.address(), words, input);
  }
  std::string Text(const Words& words) { return Output(Ctl(words)); }
  json Json(Words words) {
    words.push_back("--json");
    return json::parse(Text(words));
  }
  // Without its mark, which RLtools' layout of a state does not keep.
  json Step(const std::string& model, const std::string& session,
            int64_t step) {
    json reply = Json({"step", model, "-s", session, "--step",
                       std::to_string(step), "0.1,-0.02"});
    reply.erase("marks");
    return reply;
  }
  // A seeded model with two inputs.
  std::string Policy(int seed, const std::string& type = "gru",
                     int hidden = 3) {
    const json model = {{"seed", seed},
                        {"inputs", {{{"shape", {2}}}}},
                        {"layers", {{{"type", type}, {"hidden", hidden}}}}};
    return files_.Write("policy.json", model.dump());
  }

  TempDir files_;
  const std::string out_ = files_.path() + "/out";
  Server server_{{"--drain", "0s", "--model", "cartpole=" + CartPolePath(),
                  "--model", "scale=" + files_.Write("scale.json", kScale)}};
};

TEST_F(CliLifecycleTest, ALargeFileGoesUpAndComesDownUnchanged) {
  const std::string native = files_.path() + "/large.safetensors";
  Text({"convert", Policy(1, "gru", 800), "--format", "native", "-o", native});
  const std::string bytes = Contents(native);
  ASSERT_GT(bytes.size(), 7 << 20);
  EXPECT_EQ(Json({"upload", "big", native})["sha256"], Sha256Hex(bytes));
  EXPECT_EQ(
      Json({"download", "big", "--format", "native", "-o", out_})["version"],
      1);
  EXPECT_TRUE(Contents(out_) == bytes);

  const Finished piped = RunCommand(
      {{"/bin/sh", "-c", "cat \"$1\" | \"$0\" upload big - --server $2",
        ProgramPath("reflexctl"), native, server_.address()}});
  EXPECT_EQ(Output(piped), "uploaded version 2 of 'big' (active)\n");
  EXPECT_EQ(piped.err, "");
  EXPECT_TRUE(Text({"download", "big", "-o", "-"}) == bytes);
  // The server refuses at the first message, with most of the file to come.
  EXPECT_TRUE(Fails(Ctl({"upload", "../x", native}), 1, "'../x'"));
}

TEST_F(CliLifecycleTest, BadUploadsAndDownloadsChangeNothing) {
  for (const std::string& path :
       {files_.Write("empty", ""), files_.Write("cut", "{\"inputs\": [")}) {
    EXPECT_TRUE(
        Fails(Ctl({"upload", "cartpole", path}), 1, "INVALID_ARGUMENT"));
  }
  EXPECT_TRUE(Fails(Ctl({"upload", "cartpole", out_}), 1, out_));
  EXPECT_TRUE(
      Fails(Ctl({"upload", "cartpole", files_.path()}), 1, "directory"));
  EXPECT_EQ(Json({"versions", "cartpole"})["versions"].size(), 1);

  files_.Write("out", "old");
  EXPECT_TRUE(Fails(Ctl({"download", "none", "-o", out_}), 1, "NOT_FOUND"));
  EXPECT_TRUE(Fails(Ctl({"download", "cartpole", "--format", "pt", "-o", out_}),
                    2, "onnx"));
  const Relay relay(server_.address(), [](std::string& piece) {
    absl::StrReplaceAll({{"memory", "mEmory"}}, &piece);
    return true;
  });
  EXPECT_TRUE(
      Fails(CtlAt(relay.address(), {"download", "cartpole", "-o", out_}), 1,
            "SHA-256"));
  EXPECT_EQ(Contents(out_), "old");
}

TEST_F(CliLifecycleTest, AChangeWhoseReplyIsLostIsAppliedOnce) {
  std::atomic<int> replies = 0;
  const std::string policy = Policy(1);
  const std::string sha256 = Sha256Hex(Contents(policy));
  const Relay relay(server_.address(), [&](std::string& piece) {
    return !absl::StrContains(piece, sha256) || ++replies > 1;
  });
  EXPECT_THAT(Output(CtlAt(relay.address(), {"upload", "m", policy})),
              HasSubstr("version 1"));
  EXPECT_EQ(replies, 2);
  for (int i = 0; i < 2; ++i) {
    EXPECT_EQ(
        Json({"upload", "m", policy, "--request-id", "deploy-7"})["version"],
        "2");
  }
  EXPECT_EQ(Json({"versions", "m"})["versions"].size(), 2);
}

TEST_F(CliLifecycleTest, OtherPortsAreHeldUntilAllowed) {
  const Finished held = Ctl({"upload", "cartpole", Policy(1)});
  EXPECT_EQ(held.exit_code, 1);
  EXPECT_THAT(held.out, HasSubstr("not active"));
  EXPECT_THAT(held.err, HasSubstr("activate cartpole 2 --allow-port-change"));
  EXPECT_EQ(Json({"upload", "cartpole", Policy(1), "--hold"})["active"], false);
  EXPECT_TRUE(
      Fails(Ctl({"activate", "cartpole", "2"}), 1, "FAILED_PRECONDITION"));
  EXPECT_EQ(Json({"activate", "cartpole", "2",
                  "--allow-port-change"})["previous_version"],
            "1");
  EXPECT_EQ(Json({"upload", "cartpole", CartPolePath(),
                  "--allow-port-change"})["active"],
            true);
}

TEST_F(CliLifecycleTest, RollsOutRevokesAndDeletes) {
  Text({"upload", "m", Policy(1)});
  Text({"upload", "m", Policy(2), "--hold"});
  Text({"canary", "m", "2", "--share", "12.5%"});
  EXPECT_EQ(Json({"versions", "m"})["canary_share"], 0.125);
  Text({"canary", "m", "2", "--share", "1"});
  EXPECT_THAT(Text({"describe", "m"}), HasSubstr("version 2, for 100%"));
  EXPECT_EQ(Step("m", "a", 0)["versions"][0], "2");
  EXPECT_THAT(Text({"versions", "m"}),
              ContainsRegex("1 +active +0 +0 +20.*2 +canary 100% +1 "));
  Text({"canary", "m", "--off"});
  EXPECT_EQ(Step("m", "b", 0)["versions"][0], "1");

  EXPECT_EQ(Json({"revoke", "m", "2"})["sessions"], "1");
  EXPECT_TRUE(
      Fails(Ctl({"step", "m", "-s", "a", "1,2"}), 1, "FAILED_PRECONDITION"));
  Text({"revoke", "m", "2", "--undo"});
  EXPECT_EQ(Step("m", "a", 1)["versions"][0], "2");

  EXPECT_TRUE(Fails(Ctl({"delete", "m"}), 1, "FAILED_PRECONDITION"));
  EXPECT_EQ(Text({"delete", "m", "--force"}), "deleted 'm'\n");
  EXPECT_TRUE(Fails(Ctl({"versions", "m"}), 1, "NOT_FOUND"));
}

TEST_F(CliLifecycleTest, ChangesSettings) {
  Text({"upload", "m", files_.Write("m.json", kScale), "--set",
        "keep-versions=3"});
  Text({"set", "m", "require-steps=true", "device=cpu", "apply_every_rows=9",
        "gather-prior-count=0.5"});
  EXPECT_THAT(Text({"describe", "m"}),
              HasSubstr("require-steps=true keep-versions=3 device=cpu "
                        "gather-statistics=true apply-every-rows=9 "
                        "gather-prior-count=0.5"));
  EXPECT_EQ(Ctl({"step", "m", "1,2"}).exit_code, 1);
  EXPECT_TRUE(Fails(Ctl({"set", "m", "device=abacus"}), 1, "abacus"));
}

TEST_F(CliLifecycleTest, UpdatesStatisticsFromEachSource) {
  const auto update = [&](Words words) {
    words.insert(words.begin(), {"normalization", "update", "scale"});
    return words;
  };
  const std::string csv =
      files_.Write("a.csv", "\uFEFFx;y\r\n1;-0,5\r\n3;0\r\n5;0,5\r\n");
  EXPECT_TRUE(Fails(Ctl(update({csv})), 1, "prior"));
  json statistics = Json(update({csv, "--prior-count", "0"}));
  EXPECT_EQ(statistics["mean"], json({3, 0}));
  EXPECT_EQ(statistics["stddev"], json({2, 0.5}));
  EXPECT_THAT(Text({"step", "scale", "5,1"}),
              AllOf(HasSubstr("revision 1"), HasSubstr("output: 1 2\n")));
  const json saved =
      json::parse(Text({"download", "scale", "--format", "json", "-o", "-"}));
  EXPECT_EQ(saved["layers"][0]["parameters"]["mean"], json({3, 0}));

  statistics =
      Json(update({"--count", "3", "--mean", "-5,2", "--variance", "4,1"}));
  EXPECT_EQ(statistics["mean"], json({-1, 1}));
  EXPECT_EQ(Json(update({Fixture("samples.npy")}))["count"], 26);
  EXPECT_EQ(
      Json(update({Fixture("samples.npz"), "--array", "samples"}))["count"],
      46);
  Text({"set", "scale", "gather-statistics=true"});
  Text({"step", "scale", "-s", "a", "-s", "b", "1,2", "3,4"});
  EXPECT_THAT(Text({"normalization", "show", "scale"}),
              HasSubstr("not yet applied: 2"));
  EXPECT_EQ(Json(update({"--gathered"}))["count"], 48);

  EXPECT_TRUE(Fails(Ctl(update({Fixture("samples.npz")})), 1, "--array"));
  EXPECT_TRUE(Fails(Ctl(update({Fixture("fortran.npy")})), 1,
                    "4 values (shape [2, 3, 4]) but the layer takes 2"));
  EXPECT_TRUE(Fails(Ctl(update({"-"}), "1,2\n3,nan"), 1, "line 2, column 2"));
  EXPECT_TRUE(Fails(Ctl(update({csv, "--layer", "none"})), 1, "'none'"));
  EXPECT_EQ(Json({"normalization", "show", "scale"})["revision"], "5");
}

TEST_F(CliLifecycleTest, FreezesAndRollsBackStatistics) {
  const Words update = {"normalization", "update",
                        "scale",         files_.Write("a.csv", "2,1\n4,3\n6,5"),
                        "--rule",        "batch-average",
                        "--prior-count", "1"};
  EXPECT_EQ(Json(update)["stddev"], json({1.25, 1.25}));
  Text({"normalization", "freeze", "scale"});
  EXPECT_TRUE(Fails(Ctl(update), 1, "FAILED_PRECONDITION"));
  EXPECT_EQ(Json({"normalization", "rollback", "scale", "0"})["revision"], "2");
  EXPECT_THAT(Text({"normalization", "show", "scale"}),
              ContainsRegex("frozen.*\n1 +0 +0.5\n"));
  EXPECT_EQ(Json({"normalization", "show", "scale", "--revision", "1"})["mean"],
            json({2, 1.5}));
  Text({"normalization", "unfreeze", "scale"});
  EXPECT_EQ(Json(update)["revision"], "3");
}

TEST_F(CliLifecycleTest, SessionsMoveInEitherFormat) {
  int step = 0;
  for (const std::string format : {"reflexd", "rltools"}) {
    Step("cartpole", "a", step);
    const json last = Step("cartpole", "b", step);
    EXPECT_EQ(Json({"export", "cartpole", "-o", out_, "--format",
                    format})["sessions"],
              2);
    Text({"upload", format, CartPolePath()});
    EXPECT_EQ(Text({"import", format, out_}), "imported 2 of 2\n");
    EXPECT_EQ(Json({"import", format, out_})["skipped"], "2");
    if (format == "reflexd") {
      EXPECT_EQ(Step(format, "b", step), last);
    }
    ++step;
    for (const char* id : {"a", "b"})
      EXPECT_EQ(Step(format, id, step), Step("cartpole", id, step));
    ++step;
    EXPECT_TRUE(Fails(Ctl({"import", "scale", out_}), 1, "weights"));
    const std::string cut = files_.Write("cut", Contents(out_).substr(0, 100));
    EXPECT_TRUE(Fails(Ctl({"import", format, cut}), 1, "damaged"));
  }
}

TEST_F(CliLifecycleTest, ManySessionsTakeSeveralMessages) {
  Text({"bench", "cartpole", "--streams", "6", "--sessions", "4000", "--warmup",
        "0", "--duration", "1ms", "--keep-sessions"});
  EXPECT_GT(Json({"export", "cartpole", "-o", out_})["bytes"], 4 << 20);
  Text({"upload", "copy", CartPolePath()});
  EXPECT_EQ(Json({"import", "copy", out_})["imported"], "24000");
}

TEST_F(CliLifecycleTest, NamesTheRowsOfAForeignState) {
  const std::string state = Fixture("state.h5");
  EXPECT_TRUE(Fails(Ctl({"import", "cartpole", state}), 1, "--prefix"));
  EXPECT_TRUE(Fails(Ctl({"import", "cartpole", state, "--sessions", "a,b"}), 1,
                    "3 rows"));
  Text({"import", "cartpole", state, "--sessions", "a,b,c"});
  Text({"import", "cartpole", state, "--prefix", "robot-"});
  EXPECT_THAT(Text({"sessions", "cartpole"}),
              ContainsRegex("IDLE\na +1 +4 [^\n]*\nc +1 +1099511627776 "
                            "[^\n]*\nrobot-0 [^\n]*\nrobot-2 "));
}

TEST_F(CliLifecycleTest, AnRltoolsStateNeedsOneGruModel) {
  const Words export_m = {"export", "m", "--format", "rltools", "-o", out_};
  for (const int version : {1, 2}) {
    Text({"upload", "m", Policy(version)});
    Step("m", std::to_string(version), 0);
  }
  EXPECT_TRUE(Fails(Ctl(export_m), 1, "--model-version"));
  Text({"upload", "lstm", Policy(1, "lstm")});
  Step("lstm", "a", 0);
  EXPECT_TRUE(Fails(Ctl({"export", "lstm", "--format", "rltools", "-o", out_}),
                    1, "not a GRU"));
  EXPECT_FALSE(std::filesystem::exists(out_));

  EXPECT_EQ(Json({"export", "m", "--format", "rltools", "-o", out_,
                  "--model-version", "1"})["sessions"],
            1);
  EXPECT_TRUE(Fails(Ctl({"import", "m", out_, "--model-version", "2"}), 1,
                    "other weights"));
  Text({"import", "m", out_, "--sessions", "copy"});
  EXPECT_EQ(Step("m", "copy", 1), Step("m", "1", 1));
}

TEST(Cli, RefusesLifecycleArgumentsThatDoNotFit) {
  // With no port, a command that ran by mistake would reach no server.
  const auto refused = [](const Words& words, const std::string& text) {
    return Fails(CtlAt("nowhere", words), 2, text);
  };
  EXPECT_TRUE(refused({"activate", "m", "0"}, "count from 1"));
  EXPECT_TRUE(refused({"canary", "m", "2"}, "--share"));
  EXPECT_TRUE(refused({"canary", "m", "2", "--share", "10"}, "100%"));
  EXPECT_TRUE(refused({"set", "m", "colour=red"}, "keep-versions"));
  EXPECT_TRUE(refused({"set", "m", "keep-versions=-1"}, "whole number"));
  EXPECT_TRUE(refused({"normalization", "fly"}, "'fly'"));
  EXPECT_TRUE(
      refused({"normalization", "update", "m"}, "normalization update --help"));
  EXPECT_TRUE(refused({"normalization", "update", "m", "a.csv", "--gathered"},
                      "either"));
  EXPECT_TRUE(
      refused({"normalization", "update", "m", "--count", "2"}, "--variance"));
  EXPECT_TRUE(refused({"import", "m", "f", "--sessions", "a", "--prefix", "b"},
                      "not both"));
  EXPECT_THAT(Reflexctl({"normalization"}).err, HasSubstr("unfreeze"));
}

}  // namespace
}  // namespace reflexd
