#include <fcntl.h>
#include <termios.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>

#include "absl/strings/match.h"
#include "tests/e2e/harness.h"
#include "tests/support/sanitizers.h"

namespace reflexd {
namespace {

using testing::AllOf;
using testing::AnyOf;
using testing::HasSubstr;
using testing::Not;

// The printed command that holds `words`.
std::string PrintedCommand(const std::string& out, const std::string& words) {
  const size_t at = out.rfind(words);
  if (at == out.npos) throw std::runtime_error("no command in: " + out);
  const size_t start = out.rfind('\n', at) + 1;
  return out.substr(start, out.find_first_of("\r\n", at) - start);
}

Finished PasteGrpcurl(const std::string& out) {
  return RunCommand({{"/bin/sh", "-c", PrintedCommand(out, " -plaintext ")}});
}

class DemoTest : public testing::Test {
 protected:
  Command Demo(std::vector<std::string> arguments) const {
    arguments.insert(arguments.begin(), ProgramPath("cartpole_demo"));
    return {arguments, {"TMPDIR=" + temp_.path(), "TERM=xterm"}};
  }
  // The demo removes its directory only after its server has exited.
  bool CleanedUp() const { return std::filesystem::is_empty(temp_.path()); }

  TempDir temp_;
};

TEST_F(DemoTest, BalancesThroughEveryPush) {
  Command command = Demo({"--fast", "--seconds", "60"});
  command.environment.push_back(
      "REFLEXD_MAX_SESSIONS=meant for another server");
  const Finished outcome = RunCommand(command);
  EXPECT_EQ(outcome.exit_code, 0) << outcome.err;
  EXPECT_THAT(outcome.out, AllOf(HasSubstr("Balanced for 60.0 s: 3000 steps"),
                                 Not(HasSubstr("\x1b"))));
  EXPECT_TRUE(CleanedUp());
}

TEST_F(DemoTest, FallsWithoutItsMemory) {
  const Finished outcome = RunCommand(Demo({"--fast", "--forget"}));
  EXPECT_EQ(outcome.exit_code, 1) << outcome.err;
  EXPECT_THAT(outcome.out,
              AnyOf(HasSubstr("The pole fell"), HasSubstr("left the track")));
  EXPECT_TRUE(CleanedUp());
}

TEST_F(DemoTest, LearnsToBalanceFromScratch) {
  SKIP_UNDER_A_SANITIZER();
  for (const auto& [teacher, news] :
       {std::pair("--learn", "from rewards"), std::pair("--imitate", "loss")}) {
    const Finished outcome =
        RunCommand(Demo({teacher, "--fast", "--seconds", "60"}));
    EXPECT_EQ(outcome.exit_code, 0) << outcome.err;
    EXPECT_THAT(outcome.out,
                AllOf(HasSubstr("Falls: 1. The policy is untrained"),
                      HasSubstr(news), HasSubstr("Balanced for 60.0 s")));
  }
}

TEST_F(DemoTest, RefusesBadArguments) {
  for (const char* word :
       {"--seconds", "--seconds=nan", "--seconds=0", "--slow"}) {
    const Finished outcome = RunCommand(Demo({word}));
    EXPECT_EQ(outcome.exit_code, 2) << word;
    EXPECT_THAT(outcome.err, HasSubstr("cartpole_demo: "));
  }
}

TEST_F(DemoTest, ThePrintedCommandsRestartAndStepTheServer) {
  SKIP_WITHOUT_GRPCURL();
  const std::string out = RunCommand(Demo({"--fast", "--seconds=1"})).out;
  Process server({{"/bin/sh", "-c", "exec" + PrintedCommand(out, "--listen")},
                  {"TMPDIR=" + temp_.path()}});
  Await("the restarted server", [&] {
    return server.Poll() || absl::StrContains(server.err(), R"("ready")");
  });
  ASSERT_FALSE(server.Poll()) << server.err();
  const Finished reply = PasteGrpcurl(out);
  EXPECT_EQ(reply.exit_code, 0) << reply.err;
  EXPECT_THAT(reply.out, HasSubstr(R"("name": "force")"));
}

// The demo as a user runs it: in the foreground of a terminal.
class DemoOnTerminalTest : public DemoTest {
 protected:
  void SetUp() override { ASSERT_EQ(unlockpt(terminal_), 0); }
  void TearDown() override { close(terminal_); }

  Command OnTerminal(Command command) const {
    command.arguments.insert(
        command.arguments.begin(),
        {"/bin/sh", "-c", R"(exec setsid --ctty --wait "$@" <"$0" >"$0")",
         ptsname(terminal_)});
    return command;
  }
  void AwaitText(const std::string& text) {
    Await(text, [&] {
      char block[4096];
      for (ssize_t size; (size = read(terminal_, block, sizeof block)) > 0;) {
        shown_.append(block, size);
      }
      return absl::StrContains(shown_, text);
    });
  }
  void Type(char key) const { ASSERT_EQ(write(terminal_, &key, 1), 1); }
  bool Echoes() const {
    termios mode = {};
    return tcgetattr(terminal_, &mode) == 0 && (mode.c_lflag & ECHO) != 0;
  }

  const int terminal_ =
      posix_openpt(O_RDWR | O_NOCTTY | O_NONBLOCK | O_CLOEXEC);
  std::string shown_;
};

TEST_F(DemoOnTerminalTest, KeepsTheServerForGrpcurlUntilEnter) {
  SKIP_WITHOUT_GRPCURL();
  Process demo(OnTerminal(Demo({"--seconds", "0.2"})));
  AwaitText("Press Enter");
  EXPECT_THAT(PasteGrpcurl(shown_).out, HasSubstr(R"("name": "force")"));
  Type('\n');
  EXPECT_EQ(demo.Wait(), 0) << demo.err();
  EXPECT_TRUE(CleanedUp());
}

TEST_F(DemoOnTerminalTest, CtrlCRestoresTheTerminalAndStopsTheServer) {
  Process demo(OnTerminal(Demo({"--seconds", "1000"})));
  AwaitText("latency");
  EXPECT_FALSE(Echoes());
  Type('\x03');
  AwaitText("\x1b[?25h\x1b[?1049l");  // The cursor and the normal screen.
  EXPECT_EQ(demo.Wait(), 128 + SIGINT) << demo.err();
  EXPECT_TRUE(Echoes());
  EXPECT_TRUE(CleanedUp());
}

}  // namespace
}  // namespace reflexd
