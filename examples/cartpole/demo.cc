// Balances a simulated cart-pole through a real reflexd.

#include <algorithm>
#include <cstdio>
#include <optional>
#include <thread>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "examples/cartpole/lesson.h"
#include "examples/cartpole/local_server.h"
#include "examples/cartpole/shell.h"
#include "examples/cartpole/view.h"
#include "reflexd/session.h"

namespace cartpole {
namespace {

using Clock = std::chrono::steady_clock;
using reflexd::client::Client;
using reflexd::client::Session;

constexpr char kModel[] = "cartpole";
constexpr char kPolicyFile[] =
    REFLEXD_SOURCE_DIR "/examples/cartpole/policy.json";
constexpr char kUntrainedFile[] =
    REFLEXD_SOURCE_DIR "/examples/cartpole/untrained.json";
constexpr char kToolsDirectory[] = REFLEXD_SOURCE_DIR "/.tools/bin";
constexpr char kUsage[] =
    R"(Usage: cartpole_demo [--seconds N] [--fast] [--forget] [--learn | --imitate] [--save FILE]

Starts a server and balances a cart-pole through it. Fails if the pole falls.

  --seconds N  Simulated time (default 15)
  --fast       Step as fast as the server answers, instead of at 50 Hz
  --forget     Reset the session at every step, so the policy has no memory
  --learn      Start with an untrained policy, which learns from rewards alone
  --imitate    The same, but it learns from an expert's runs
  --save FILE  Write what it has learned as a JSON description
)";

constexpr std::chrono::milliseconds kTick(1000 / kRateHz);
constexpr std::chrono::seconds kReplyLimit(10);

// Every three seconds something shoves the cart for a fifth of a second.
constexpr int kPushInterval = 3 * kRateHz;
constexpr int kPushStart = kRateHz;
constexpr int kPushSteps = kRateHz / 5;
constexpr int kPushShownSteps = 3 * kPushSteps;
constexpr double kPushForces[] = {8, -15, 14, -12, 17, -16};

// A lesson is left to chance, so the policy may need another.
constexpr int kMostLessons = 6;

enum class Teacher { kNone, kRewards, kExpert };

struct Options {
  double seconds = 15;
  bool fast = false;
  bool forget = false;
  Teacher teacher = Teacher::kNone;
  std::string save;
  bool help = false;
};

absl::StatusOr<Options> ParseOptions(int argc, char** argv) {
  Options options;
  for (int i = 1; i < argc; ++i) {
    absl::string_view word = argv[i];
    if (word == "--fast") {
      options.fast = true;
    } else if (word == "--forget") {
      options.forget = true;
    } else if (word == "--learn") {
      options.teacher = Teacher::kRewards;
    } else if (word == "--imitate") {
      options.teacher = Teacher::kExpert;
    } else if (word == "--save" && i + 1 < argc) {
      options.save = argv[++i];
    } else if (word == "--help" || word == "-h") {
      options.help = true;
    } else if (word == "--seconds" || word.find("--seconds=") == 0) {
      if (!absl::ConsumePrefix(&word, "--seconds=")) {
        word = ++i < argc ? argv[i] : "";
      }
      if (!absl::SimpleAtod(word, &options.seconds) || !(options.seconds > 0)) {
        return reflexd::Invalid("--seconds takes a number above zero, not %s",
                                reflexd::Quote(word));
      }
    } else {
      return reflexd::Invalid("there is no option %s; see --help",
                              reflexd::Quote(word));
    }
  }
  if (!options.save.empty() && options.teacher == Teacher::kNone)
    return reflexd::Invalid("--save goes with --learn or --imitate");
  return options;
}

// The force of a push that began less than `within` steps before `step`.
double PushAt(int64_t step, int within) {
  const int64_t phase = step % kPushInterval - kPushStart;
  if (phase < 0 || phase >= within) return 0;
  return kPushForces[step / kPushInterval % std::size(kPushForces)];
}

// Observe, ask the server, act.
absl::Status ControlStep(Session& policy, Scene& scene, bool reset) {
  const float observation[] = {static_cast<float>(scene.cart.position),
                               static_cast<float>(scene.cart.angle)};
  if (reset) policy.Reset();
  const auto sent = Clock::now();
  ASSIGN_OR_RETURN(const auto action, policy.Step(observation));
  scene.RecordLatency(Clock::now() - sent);
  scene.force = action[0];
  scene.cart.Advance(scene.force + PushAt(scene.steps, kPushSteps));
  scene.recent_push = PushAt(scene.steps, kPushShownSteps);
  ++scene.steps;
  return absl::OkStatus();
}

// The robot keeps trying, at 50 Hz, during one lesson. If it explores, it runs
// the job's newest weights. Otherwise each try gets the newest version.
absl::Status Attend(Teacher teacher, const Client& client, Scene scene,
                    std::optional<Screen>& screen, int& falls) {
  const bool explores = teacher == Teacher::kRewards;
  Session policy(client, kModel, "learner",
                 {.timeout = kReplyLimit, .explore = explores});
  Lesson lesson(client, kModel);
  const CartPole start = scene.cart;
  bool fallen = false;
  while (StopSignal() == 0 && !lesson.has_ended()) {
    const auto next_tick = Clock::now() + kTick;
    RETURN_IF_ERROR(ControlStep(policy, scene, fallen));
    fallen = !scene.cart.pole_is_up() || !scene.cart.on_track();
    if (fallen) {
      scene.cart = start;
      ++falls;
    }
    // The untrained policy gets two tries first.
    if (falls >= 2 && !lesson.has_started()) {
      RETURN_IF_ERROR(explores ? lesson.StartFromRewards()
                               : lesson.StartFromExpert());
    }
    if (lesson.has_started() && scene.steps % 5 == 0)
      RETURN_IF_ERROR(lesson.Refresh());
    scene.news = absl::StrFormat(
        "Falls: %d. %s", falls,
        lesson.has_started() ? lesson.News() : "The policy is untrained.");
    if (screen.has_value()) {
      screen->Show(DrawScene(scene, Screen::size()));
    } else if (fallen || scene.steps % kRateHz == 0) {
      absl::PrintF("%s\n", StatusLine(scene));
    }
    std::fflush(stdout);
    std::this_thread::sleep_until(next_tick);
  }
  return absl::OkStatus();
}

// Whether the active version withstands a minute of pushes, unseen and at
// speed.
absl::StatusOr<bool> Rehearse(const Client& client, Scene scene) {
  Session policy(client, kModel, "rehearsal", {.timeout = kReplyLimit});
  while (scene.seconds() < 60) {
    RETURN_IF_ERROR(ControlStep(policy, scene, false));
    if (!scene.cart.pole_is_up() || !scene.cart.on_track()) return false;
  }
  return true;
}

absl::Status Learn(const Options& options, const Client& client,
                   const Scene& scene) {
  std::optional<Screen> screen;
  if (CanDraw()) screen.emplace();
  int falls = 0;
  bool is_ready = false;
  for (int i = 0; i < kMostLessons && !is_ready; ++i) {
    RETURN_IF_ERROR(Attend(options.teacher, client, scene, screen, falls));
    if (StopSignal() != 0) return absl::OkStatus();
    ASSIGN_OR_RETURN(is_ready, Rehearse(client, scene));
  }
  return options.save.empty() ? absl::OkStatus()
                              : SavePolicy(client, kModel, options.save);
}

// Runs until the time is up, the pole falls or a signal arrives.
absl::Status Balance(const Options& options, const Client& client,
                     Scene& scene) {
  Session policy(client, kModel, "demo", {.timeout = kReplyLimit});
  std::optional<Screen> screen;
  if (CanDraw()) screen.emplace();

  auto tick = Clock::now();
  while (scene.seconds() < options.seconds && scene.cart.pole_is_up() &&
         scene.cart.on_track() && StopSignal() == 0) {
    RETURN_IF_ERROR(ControlStep(policy, scene, scene.forgetful));
    if (!screen.has_value()) {
      if (scene.steps % kRateHz == 0) absl::PrintF("%s\n", StatusLine(scene));
    } else if (Clock::now() >= tick) {
      screen->Show(DrawScene(scene, Screen::size()));
    }
    std::fflush(stdout);
    // After a delay the clock goes on from now, rather than racing to catch up.
    if (Clock::now() >= tick) tick = std::max(tick + kTick, Clock::now());
    if (!options.fast) std::this_thread::sleep_until(tick);
  }
  return absl::OkStatus();
}

// Returns whether the pole stayed up.
bool PrintOutcome(const Scene& scene) {
  if (CanDraw()) {
    for (const std::string& line : DrawScene(scene, Screen::size())) {
      absl::PrintF("%s\n", line);
    }
  }
  const bool balanced = scene.cart.pole_is_up() && scene.cart.on_track();
  const char* outcome = balanced ? "Balanced for"
                        : scene.cart.on_track()
                            ? "The pole fell after"
                            : "The cart left the track after";
  absl::PrintF("\n%s %.1f s: %d steps, round trip %s.\n", outcome,
               scene.seconds(), scene.steps, LatencyText(scene));
  if (!scene.forgetful) {
    absl::PrintF("Add --forget to see how it does without its memory.\n");
  }
  return balanced;
}

void InviteToStep(const LocalServer& server) {
  const bool stays_up = CanDraw() && CanAsk();
  const auto grpcurl = FindProgram("grpcurl", kToolsDirectory);
  absl::PrintF("\nTo start this server again later:\n\n  %s\n\n",
               server.ShellCommand());
  absl::PrintF(
      "%s, send it a position and an angle from another terminal:\n\n"
      R"(  %s -plaintext -d '{"model":"%s","sessions":["cart-1"],)"
      R"("resets":[true],"inputs":[{"values":[0,0.05]}]}' )"
      "%s reflex.v1.Inference/EvaluateStep"
      "\n",
      stays_up ? "It is still running. To try it" : "Then",
      grpcurl.value_or("grpcurl"), kModel, server.address());
  if (!grpcurl.has_value()) {
    absl::PrintF(
        "\ngrpcurl is not installed; Homebrew and conda-forge have it.\n");
  }
  if (stays_up) absl::PrintF("\nPress Enter to stop the server.\n");
  std::fflush(stdout);
  if (stays_up) WaitForEnter();
}

// Returns the exit code.
absl::StatusOr<int> Run(const Options& options) {
  const bool learns = options.teacher != Teacher::kNone;
  ASSIGN_OR_RETURN(
      const auto server,
      LocalServer::Start(kModel, learns ? kUntrainedFile : kPolicyFile));
  ASSIGN_OR_RETURN(const Client client,
                   Client::Connect({.server = server->address(),
                                    .connect_timeout = kReplyLimit,
                                    .use_environment = false}));
  Scene scene = {.address = server->address(),
                 .forgetful = options.forget,
                 .cart = {.position = -0.5, .angle = 0.1}};
  if (!CanDraw()) {
    absl::PrintF("Balancing a cart-pole through reflexd at %s\n",
                 scene.address);
  }
  if (learns) RETURN_IF_ERROR(Learn(options, client, scene));
  RETURN_IF_ERROR(Balance(options, client, scene));
  if (StopSignal() != 0) return absl::CancelledError("interrupted");
  const bool balanced = PrintOutcome(scene);
  if (!learns) InviteToStep(*server);
  return balanced ? 0 : 1;
}

int Fail(int exit_code, const absl::Status& status) {
  absl::FPrintF(stderr, "cartpole_demo: %s\n", status.message());
  return exit_code;
}

}  // namespace
}  // namespace cartpole

int main(int argc, char** argv) {
  const auto options = cartpole::ParseOptions(argc, argv);
  if (!options.ok()) return cartpole::Fail(2, options.status());
  if (options->help) {
    std::fputs(cartpole::kUsage, stdout);
    return 0;
  }
  cartpole::CatchStopSignals();
  const absl::StatusOr<int> exit_code = cartpole::Run(*options);
  if (exit_code.ok()) return *exit_code;
  const int signal = cartpole::StopSignal();
  return cartpole::Fail(signal == 0 ? 1 : 128 + signal, exit_code.status());
}
