// reflexctl: the table of commands, and the only file that sees CLI11.

#include <CLI/CLI.hpp>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "client/cli/command.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/formats/isolated.h"

namespace reflexd::cli {
namespace {

constexpr int kExitFailure = 1;
constexpr int kExitUsage = 2;

// A name of two words is in the group, which has no `create`, that its first
// word names.
constexpr struct {
  const char* name;
  const char* summary;
  std::unique_ptr<Command> (*create)();
} kCommands[] = {
    {"models", "List the server's models", NewModelsCommand},
    {"describe", "Show a served model's ports and layers", NewDescribeCommand},
    {"analyze", "Show each layer's weights, activations and gradients",
     NewAnalyzeCommand},
    {"upload", "Add a version of a model", NewUploadCommand},
    {"download", "Save a version, with its current statistics",
     NewDownloadCommand},
    {"versions", "List a model's versions", NewVersionsCommand},
    {"activate", "Choose the version for new sessions, or roll back",
     NewActivateCommand},
    {"canary", "Send some sessions to a version", NewCanaryCommand},
    {"shadow", "Run a version on live inputs, and see how its actions differ",
     NewShadowCommand},
    {"compare", "Tell which of two versions earns more", NewCompareCommand},
    {"revoke", "Stop a version from running", NewRevokeCommand},
    {"set", "Change a model's settings", NewSetCommand},
    {"delete", "Remove a model", NewDeleteCommand},
    {"normalization", "Show and change a model's input statistics", nullptr},
    {"normalization show", "Show the statistics", NewShowNormalizationCommand},
    {"normalization update", "Merge samples into them",
     NewUpdateNormalizationCommand},
    {"normalization rollback", "Return to an earlier revision's values",
     NewRollbackNormalizationCommand},
    {"normalization freeze", "Refuse updates", NewFreezeNormalizationCommand},
    {"normalization unfreeze", "Allow updates again",
     NewUnfreezeNormalizationCommand},
    {"train", "Train or fine-tune a model on the server", NewTrainCommand},
    {"learn", "Improve a policy from the rewards that robots report",
     NewLearnCommand},
    {"job", "Follow and steer training jobs", nullptr},
    {"job list", "List the jobs", NewListJobsCommand},
    {"job show", "Show a job, and its loss or its return", NewShowJobCommand},
    {"job watch", "Follow a job until it stops", NewWatchJobCommand},
    {"job publish", "Make a version of its latest weights",
     NewPublishJobCommand},
    {"job finish", "End it early, as a success", NewFinishJobCommand},
    {"job cancel", "Stop it at a checkpoint", NewCancelJobCommand},
    {"job resume", "Go on from its checkpoint", NewResumeJobCommand},
    {"job delete", "Forget a job that is not running", NewDeleteJobCommand},
    {"dataset", "List and delete uploaded training data", nullptr},
    {"dataset list", "List the datasets", NewListDatasetsCommand},
    {"dataset delete", "Remove one", NewDeleteDatasetCommand},
    {"recording", "Save the steps that a model has recorded, as .npz or MCAP",
     NewRecordingCommand},
    {"replay", "Run a recording through a version, and compare the actions",
     NewReplayCommand},
    {"top", "Watch robots, rates, latency, refusals, drift and returns",
     NewTopCommand},
    {"sessions", "List a model's open sessions", NewSessionsCommand},
    {"step", "Send an observation and print the action", NewStepCommand},
    {"close", "Close sessions", NewCloseCommand},
    {"export", "Save a model's sessions to a file", NewExportCommand},
    {"import", "Open the sessions in a file", NewImportCommand},
    {"health", "Check that the server is ready", NewHealthCommand},
    {"bench", "Measure the server's rate and latency", NewBenchCommand},
    {"inspect", "Check and describe a local model file", NewInspectCommand},
    {"convert", "Write a local model file in another format",
     NewConvertCommand},
};

// CLI11 takes "-.5" for an option and rewrites "[a,b]". Such words pass through
// it behind this mark.
constexpr char kLiteralMark[] = "\x01";

// In reverse, as CLI11 wants them.
std::vector<std::string> MarkedWords(int argc, char** argv) {
  std::vector<std::string> words;
  for (int i = argc - 1; i > 0; --i) {
    const bool mark = absl::StartsWith(argv[i], "[") ||
                      absl::StartsWith(argv[i], "-.") ||
                      absl::StartsWith(argv[i], kLiteralMark);
    std::string& word =
        words.emplace_back(std::string(mark ? kLiteralMark : "") + argv[i]);
    // Or else "--prefix=" would take the next word for its value.
    if (absl::StartsWith(word, "--") && word.find('=') == word.size() - 1)
      word += kLiteralMark;
  }
  return words;
}

class Cli11Arguments : public Arguments {
 public:
  explicit Cli11Arguments(CLI::App& app) : app_(app) {}

  void Value(const std::string& names, const std::string& placeholder,
             const std::string& help, Count count, Setter set) override {
    const auto set_all = [names, set](const CLI::results_t& words) {
      for (const std::string& word : words) {
        const absl::Status status =
            set(std::string(absl::StripPrefix(word, kLiteralMark)));
        if (!status.ok()) {
          throw CLI::ValidationError(names.substr(names.rfind(',') + 1),
                                     std::string(status.message()));
        }
      }
      return true;
    };
    CLI::Option& option = *app_.add_option(names, set_all, help);
    option.type_name(option.get_positional() ? "" : placeholder);
    option.required(count == Count::kRequired || count == Count::kAtLeastOne);
    if (count == Count::kAny || count == Count::kAtLeastOne) {
      option.take_all();
      if (option.get_positional()) option.expected(1, -1)->allow_extra_args();
    }
  }

  void Switch(const std::string& names, const std::string& help,
              std::function<void(bool)> set) override {
    app_.add_flag_function(
        names, [set](int64_t count) { set(count > 0); }, help);
  }

 private:
  CLI::App& app_;
};

// They are accepted both before and after the command's name.
void DeclareSettings(CLI::App& app, Settings& settings) {
  Cli11Arguments arguments(app);
  const auto text = [&](const char* name, const char* placeholder,
                        const char* help, std::string& target) {
    // An empty one would quietly fall back on the environment.
    arguments.Value(name, placeholder, help, Arguments::Count::kOptional,
                    [&target](const std::string& word) {
                      target = word;
                      return word.empty() ? Invalid("it is empty")
                                          : absl::OkStatus();
                    });
  };
  client::ClientOptions& connection = settings.connection;
  text("--server", "HOST:PORT",
       "Or unix:PATH. Default: $REFLEXD_SERVER, or 127.0.0.1:50051",
       connection.server);
  text("--token-file", "FILE",
       "A bearer token. Default: $REFLEXD_TOKEN_FILE, or $REFLEXD_TOKEN itself",
       connection.token_file);
  arguments.Flag("--tls", "Use TLS, with the system's authorities",
                 connection.tls);
  text("--tls-ca", "FILE",
       "Use TLS, with this authority. Default: $REFLEXD_CLIENT_TLS_CA",
       connection.tls_ca);
  text("--tls-cert", "FILE",
       "For mutual TLS. Default: $REFLEXD_CLIENT_TLS_CERT",
       connection.tls_cert);
  text("--tls-key", "FILE", "Its key. Default: $REFLEXD_CLIENT_TLS_KEY",
       connection.tls_key);
  text("--routing-key", "KEY",
       "Reach the replica that a proxy chooses for this session or group",
       settings.routing_key);
  arguments.Duration("--timeout",
                     "How long to wait for the server. Unless given, changes "
                     "and transfers get 10m",
                     settings.timeout);
  arguments.Flag("--json", "Print JSON", settings.json);
}

int Fail(int exit_code, absl::string_view message) {
  absl::FPrintF(stderr, "reflexctl: %s\n", Printable(message));
  return exit_code;
}

// The program, then any group and command that the arguments name.
std::vector<const CLI::App*> Chosen(const CLI::App& app) {
  std::vector<const CLI::App*> chosen = {&app};
  while (!chosen.back()->get_subcommands().empty()) {
    chosen.push_back(chosen.back()->get_subcommands().front());
  }
  return chosen;
}

int UsageError(const CLI::App& app, const CLI::ParseError& error) {
  const std::vector<const CLI::App*> chosen = Chosen(app);
  const CLI::App& last = *chosen.back();
  std::string message = absl::StrReplaceAll(error.what(), {{kLiteralMark, ""}});
  if (last.get_require_subcommand_max() > 0 && !last.remaining().empty()) {
    message =
        "there is no command or option " + Quote(last.remaining().front());
  }
  std::string words;
  for (const CLI::App* level : chosen) words += level->get_name() + " ";
  return Fail(kExitUsage,
              absl::StrFormat("%s; see `%s--help`", message, words));
}

int Main(int argc, char** argv) {
  Settings settings;
  if (const char* server = std::getenv("REFLEXCTL_SERVER"); server && *server) {
    settings.connection.server = server;
  }
  for (int i = 1; i < argc; ++i) {
    // The parser's own refusal would repeat the token.
    const absl::string_view word = argv[i];
    if (word == "--token" || absl::StartsWith(word, "--token=")) {
      return Fail(kExitUsage,
                  "other users can read a command line; give the token with "
                  "--token-file FILE, or in REFLEXD_TOKEN");
    }
  }
  CLI::App app("Talks to a Reflexd server, and works on model files.",
               "reflexctl");
  app.set_version_flag("--version", "reflexctl " REFLEXD_VERSION);
  app.require_subcommand(0, 1);
  DeclareSettings(app, settings);

  std::map<const CLI::App*, std::unique_ptr<Command>> commands;
  for (const auto& [name, summary, create] : kCommands) {
    const std::vector<std::string> words = absl::StrSplit(name, ' ');
    CLI::App* group = words.size() > 1 ? app.get_subcommand(words[0]) : &app;
    CLI::App* subcommand = group->add_subcommand(words.back(), summary);
    subcommand->require_subcommand(0, create == nullptr ? 1 : 0);
    Cli11Arguments arguments(*subcommand);
    if (create != nullptr)
      (commands[subcommand] = create())->Declare(arguments);
    DeclareSettings(*subcommand, settings);
  }
  try {
    app.parse(MarkedWords(argc, argv));
  } catch (const CLI::ParseError& error) {
    return error.get_exit_code() == 0 ? app.exit(error)
                                      : UsageError(app, error);
  }
  const std::vector<const CLI::App*> chosen = Chosen(app);
  const auto command = commands.find(chosen.back());
  if (command == commands.end()) {
    std::fputs(app.help().c_str(), stderr);
    return kExitUsage;
  }
  for (const CLI::App* level : chosen) {
    if (level->count("--timeout") > 0) settings.patience = settings.timeout;
  }
  if (settings.timeout.count() == 0) {
    return Fail(kExitUsage, "--timeout must be above zero");
  }
  if (const absl::Status usage = command->second->Check(); !usage.ok()) {
    return UsageError(app, CLI::ValidationError(std::string(usage.message())));
  }

  const absl::Status status = command->second->Run(settings);
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) {
    return Fail(kExitFailure, absl::StrFormat("cannot write the output: %s",
                                              std::strerror(errno)));
  }
  return status.ok() ? 0 : Fail(kExitFailure, status.message());
}

}  // namespace
}  // namespace reflexd::cli

int main(int argc, char** argv) {
  if (const auto code = reflexd::RunImportChild(argc, argv)) return *code;
  // gRPC's own log lines would repeat ours, less clearly.
  setenv("GRPC_VERBOSITY", "NONE", /*overwrite=*/0);
  return reflexd::cli::Main(argc, argv);
}
