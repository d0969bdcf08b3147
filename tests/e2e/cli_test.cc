#include <sys/stat.h>

#include <csignal>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/str_split.h"
#include "core/base/file.h"
#include "tests/e2e/cli_support.h"
#include "tests/support/corpus.h"

namespace reflexd {
namespace {

using nlohmann::json;
using testing::AllOf;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

// Its outputs are its inputs, so a reply shows what reflexctl sent.
constexpr char kEcho[] = R"({
  "inputs": [{"shape": [3]}],
  "layers": [{"type": "activation", "function": "identity"}],
  "metadata": {"note": "red \u001b[31m\nline"}})";
constexpr char kTwoPorts[] = R"({
  "inputs": [{"name": "a", "shape": [2]}, {"name": "b", "shape": [1]}],
  "layers": [
    {"name": "x", "type": "activation", "function": "identity", "inputs": ["a"]},
    {"name": "y", "type": "activation", "function": "relu", "inputs": ["b"]}],
  "outputs": [{"name": "x", "value": "x"}, {"name": "y", "value": "y"}]})";

class CliTest : public testing::Test {
 protected:
  Finished Ctl(Words words, const std::string& input = "") {
    words.insert(words.begin(),
                 {"--server", server_.address(), "--timeout", "1m"});
    return Reflexctl(words, input);
  }
  json CtlJson(Words words) {
    words.push_back("--json");
    return json::parse(Output(Ctl(words)));
  }

  TempDir files_;
  Server server_{{"--drain", "0s", "--model", "cartpole=" + CartPolePath(),
                  "--model", "echo=" + files_.Write("echo.json", kEcho),
                  "--model", "two=" + files_.Write("two.json", kTwoPorts)}};
};

TEST_F(CliTest, ListsAndDescribesModels) {
  EXPECT_THAT(Output(Ctl({"models"})),
              ContainsRegex(R"(two +1 +a \[2\], b \[1\] +x \[2\], y \[1\])"));
  EXPECT_EQ(CtlJson({"models"})["models"].size(), 3);
  EXPECT_THAT(Output(Ctl({"describe", "cartpole"})),
              AllOf(HasSubstr("1 (active)"), HasSubstr("memory.h [16]"),
                    ContainsRegex("memory +gru .* 960 .*hidden=16")));
  EXPECT_THAT(Output(Ctl({"describe", "echo"})),
              AllOf(HasSubstr("red \\x1b[31m"), Not(HasSubstr("\x1b"))));
  EXPECT_TRUE(Fails(Ctl({"describe", "models"}), 1, "NOT_FOUND"));
  EXPECT_TRUE(
      Fails(Ctl({"describe", "echo", "--model-version", "7"}), 1, "NOT_FOUND"));
}

TEST_F(CliTest, InspectAgreesWithTheServer) {
  const json served = CtlJson({"describe", "cartpole"});
  json local = CtlJson({"inspect", CartPolePath()});
  EXPECT_EQ(local["example_replayed"], true);
  local.erase("example_replayed");
  EXPECT_EQ(local.size(), 12);
  for (const auto& [key, value] : local.items()) {
    EXPECT_EQ(value, served.at(key)) << key;
  }
}

TEST_F(CliTest, StepsGivePyTorchsActions) {
  const json example =
      json::parse(Must(ReadFile(CartPolePath(), 1 << 20))).at("example");
  ASSERT_GT(example["steps"], 1);
  for (int step = 0; step < example["steps"]; ++step) {
    json reply = CtlJson({"step", "cartpole", "--step", std::to_string(step),
                          example["inputs"]["observation"][step].dump()});
    EXPECT_NEAR(reply["outputs"][0]["values"][0].get<double>(),
                example["outputs"]["force"][step][0][0].get<double>(), 1e-4);
    EXPECT_EQ(reply["started"][0], step == 0);
  }
  EXPECT_TRUE(Fails(Ctl({"step", "cartpole", "--step", "2", "0,0"}), 1,
                    "FAILED_PRECONDITION"));
  EXPECT_THAT(
      Output(Ctl({"step", "cartpole", "--step=50", "--reset", "0,0"})),
      HasSubstr("step 50, version 1, revision 0, from the initial state"));
}

TEST_F(CliTest, TakesValuesAsPeopleTypeThem) {
  const auto echoed = HasSubstr("\noutput: -0.5 2 -0.001\n");
  for (Words words : std::vector<Words>{{"-0.5,2,-1e-3"},
                                        {"-.5", "+2", "-.001"},
                                        {"-0.5,", "2,", "-0.001"},
                                        {"[[-0.5, 2, -0.001]]"},
                                        {"[-0.5", "2.", "-0.001]"},
                                        {"(\u22120.5; 2; -0.001)"},
                                        {"input=-0.5,2,-0.001"},
                                        {"-0.5", "-s", "x", "2", "-0.001"},
                                        {"--", "-0.5", "2", "-0.001"}}) {
    words.insert(words.begin(), {"step", "echo"});
    EXPECT_THAT(Output(Ctl(words)), echoed) << words[2];
  }
  EXPECT_THAT(Output(Ctl({"step", "echo"}, "\uFEFF-0.5\r\n2\r\n-0.001\r\n")),
              echoed);
  EXPECT_THAT(Output(Ctl({"step", "echo", "-"}, "-0.5\t2 -0.001")), echoed);
  EXPECT_EQ(
      Output(Ctl({"step", "two", "-s", "p", "-s", "q", "b=[5,-6]", "a", "=",
                  "1,2", "3,4"})),
      "session 'p', step 0, version 1, revision 0, from the initial state\n"
      "x: 1 2\ny: 5\n"
      "session 'q', step 0, version 1, revision 0, from the initial state\n"
      "x: 3 4\ny: 0\n");
}

TEST_F(CliTest, BadStepsAreRefusedAndOpenNoSession) {
  EXPECT_TRUE(Fails(Ctl({"step", "echo"}), 1, "no values"));
  EXPECT_TRUE(Fails(Ctl({"step", "echo", "1,2,x"}), 1, "'x' is not"));
  EXPECT_TRUE(Fails(Ctl({"step", "echo", "1,2,nan"}), 1, "'nan' is not"));
  EXPECT_TRUE(Fails(Ctl({"step", "echo", "1,2,1e39"}), 1, "'1e39' is not"));
  EXPECT_TRUE(Fails(Ctl({"step", "echo"}, "\xff"), 1, "UTF-8"));
  EXPECT_TRUE(Fails(Ctl({"step", "echo", "1,2"}), 1, "INVALID_ARGUMENT"));
  EXPECT_TRUE(Fails(Ctl({"step", "two", "1,2", "b=3"}), 1, "name every input"));
  EXPECT_TRUE(Fails(Ctl({"step", "echo", "--step", "-1", "1"}), 2, "--step"));
  EXPECT_TRUE(Fails(Ctl({"step", "echo", "-s", "\xff", "1"}), 2, "UTF-8"));
  EXPECT_EQ(CtlJson({"sessions", "echo"})["sessions"], json::array());
}

TEST_F(CliTest, ListsAndClosesSessionsWhateverTheirIds) {
  for (const char* id : {"[a,b]", "models", "bell\a"}) {
    Output(Ctl({"step", "echo", "-s", id, "--step", "7", "--reset", "1,2,3"}));
  }
  EXPECT_THAT(
      Output(Ctl({"sessions", "echo"})),
      ContainsRegex(R"(\[a,b\] +1 +7 .*bell\\x07 +1 +7 .*models +1 +7)"));
  EXPECT_EQ(Output(Ctl({"close", "echo", "[a,b]", "models", "unknown"})),
            "closed 2 of 3\n");
  EXPECT_EQ(CtlJson({"close", "echo", "bell\a"})["closed"], "1");
  EXPECT_TRUE(Fails(Ctl({"sessions", "none"}), 1, "NOT_FOUND"));
  EXPECT_TRUE(Fails(Ctl({"close", "echo"}), 2, "SESSION"));
}

TEST_F(CliTest, SessionsReadsEveryPage) {
  Output(Ctl({"bench", "echo", "--streams", "3", "--sessions", "4000",
              "--warmup", "0", "--duration", "1ms", "--keep-sessions"}));
  const std::string table = Output(Ctl({"sessions", "echo"}));
  const std::set<std::string> lines =
      absl::StrSplit(table, '\n', absl::SkipEmpty());
  EXPECT_EQ(lines.size(), 1 + 12'000);
}

TEST_F(CliTest, BenchReportsAndClosesItsSessions) {
  json report =
      CtlJson({"bench", "two", "--streams", "3", "--sessions", "5", "--threads",
               "2", "--warmup", "0", "--duration", "0.5"});
  EXPECT_EQ(report["errors"], json::object());
  EXPECT_EQ(report["steps_per_second"], report["messages"].get<double>() * 10);
  EXPECT_GT(report["latency_us"]["p50"], 0);
  EXPECT_GE(report["latency_us"]["p999"], report["latency_us"]["p50"]);
  EXPECT_THAT(
      Output(Ctl({"bench", "two", "--unary", "--rate", "100", "--deadline",
                  "1ns", "--warmup", "0", "--duration", "200ms"})),
      HasSubstr("20 of 20 missed"));
  EXPECT_EQ(CtlJson({"describe", "two"})["sessions"], "0");

  EXPECT_TRUE(Fails(Ctl({"bench", "none"}), 1, "NOT_FOUND"));
  EXPECT_TRUE(Fails(Ctl({"bench", "two", "--streams", "0"}), 1, "streams"));
  EXPECT_TRUE(Fails(Ctl({"bench", "two", "--duration", "soon"}), 2, "20ms"));
}

TEST_F(CliTest, BenchFailsWhenTheServerDies) {
  Process bench({{ProgramPath("reflexctl"), "bench", "echo", "--duration", "1h",
                  "--server", server_.address()}});
  Await("the run's session", [&] {
    return CtlJson({"describe", "echo"})["sessions"] == "1";
  });
  server_.process().Signal(SIGKILL);
  server_.process().Wait();
  EXPECT_EQ(bench.Wait(), 1);
  EXPECT_THAT(bench.out(), HasSubstr("UNAVAILABLE"));
  EXPECT_TRUE(Fails(Ctl({"models"}), 1, "start reflexd there"));
}

TEST_F(CliTest, AStalledServerTimesOut) {
  server_.process().Signal(SIGSTOP);
  const Finished outcome = Reflexctl(
      {"models", "--server", server_.address(), "--timeout", "200ms"});
  server_.process().Signal(SIGCONT);
  EXPECT_TRUE(Fails(outcome, 1, "no answer from " + server_.address()));
}

TEST_F(CliTest, TakesTheServerFromTheEnvironmentAndIgnoresProxies) {
  // The server's metrics port is no proxy, so going through it would fail.
  const std::string proxy = "=http://" + server_.metrics_address();
  EXPECT_THAT(Output(Reflexctl({"models"}, "",
                               {"REFLEXCTL_SERVER=" + server_.address(),
                                "grpc_proxy" + proxy, "https_proxy" + proxy,
                                "no_proxy=", "no_grpc_proxy="})),
              HasSubstr("cartpole"));
}

TEST(Cli, TakesRepliesOverFourMebibytes) {
  const TempDir files;
  const Server server(
      {"--drain", "0s", "--model", "wide=" + files.Write("wide.json", R"({
    "inputs": [{"shape": [1]}],
    "layers": [{"type": "dense", "out": 1100000,
                "parameters": {"weights": 2, "bias": 1}}]})")});
  const std::string out = Output(Reflexctl(
      {"step", "wide", "3", "--server", server.address(), "--timeout", "1m"}));
  EXPECT_EQ(std::ranges::count(out, '7'), 1'100'000);
}

TEST(Cli, ExplainsItsUsage) {
  EXPECT_THAT(Output(Reflexctl({"--version"})),
              ContainsRegex("^reflexctl [0-9]"));
  EXPECT_THAT(Output(Reflexctl({"bench", "--help"})), HasSubstr("--deadline"));
  EXPECT_EQ(Reflexctl({}).exit_code, 2);
  EXPECT_TRUE(Fails(Reflexctl({"fly"}), 2, "no command or option 'fly'"));
  EXPECT_TRUE(Fails(Reflexctl({"inspect", "a", "--b"}), 2, "inspect --help"));
  EXPECT_TRUE(
      Fails(Reflexctl({"models", "--server", "50051"}), 1, "HOST:PORT"));
}

TEST(Cli, ConvertsBackAndForthWithoutLoss) {
  const TempDir files;
  const std::string native = files.path() + "/model.safetensors";
  Output(Reflexctl(
      {"convert", CartPolePath(), "--format", "native", "-o", native}));
  EXPECT_THAT(Output(Reflexctl({"inspect", native})),
              AllOf(ContainsRegex("Format +native"),
                    HasSubstr("replayed and matched")));
  const std::string direct = Output(
      Reflexctl({"convert", CartPolePath(), "--format", "json", "-o", "-"}));
  EXPECT_TRUE(json::parse(direct).contains("example"));

  const std::string target = files.Write("target.json", "old");
  const std::string link = files.path() + "/link.json";
  std::filesystem::create_symlink(target, link);
  Output(Reflexctl({"convert", native, "--format", "json", "-o", link}));
  EXPECT_EQ(Must(ReadFile(target, 1 << 20)), direct);
}

TEST(Cli, RefusesBadFilesAndWritesNothing) {
  const TempDir files;
  const std::string out = files.path() + "/out";
  const auto convert = [](const std::string& from, const std::string& format,
                          const std::string& to) {
    return Reflexctl({"convert", from, "--format", format, "-o", to});
  };
  for (const std::string& path :
       {files.Write("empty", ""), files.Write("cut", "{\"inputs\": ["),
        files.path() + "/missing"}) {
    EXPECT_TRUE(Fails(Reflexctl({"inspect", path}), 1, path));
    EXPECT_TRUE(Fails(convert(path, "json", out), 1, path));
  }
  EXPECT_TRUE(Fails(convert(CartPolePath(), "pickle", out), 2, "native|json"));
  EXPECT_TRUE(Fails(convert(CartPolePath(), "json", out + "/x"), 1, out));
  ASSERT_FALSE(std::filesystem::exists(out));
  ASSERT_EQ(mkfifo(out.c_str(), 0600), 0);
  EXPECT_TRUE(Fails(convert(CartPolePath(), "json", out), 1, "-o -"));
}

TEST(Cli, InspectsRaptor) {
  SKIP_WITHOUT_CORPUS();
  const std::string path = CorpusPath("rltools/raptor/model.h5");
  EXPECT_THAT(Output(Reflexctl({"inspect", path, "--gru-fast-tanh=false"})),
              AllOf(HasSubstr("rltools-hdf5"), HasSubstr("input [22]"),
                    HasSubstr("replayed and matched (steps: 500")));
  EXPECT_TRUE(
      Fails(Reflexctl({"inspect", "--gru-fast-tanh", path}), 1, "example"));
}

}  // namespace
}  // namespace reflexd
