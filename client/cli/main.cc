// reflexctl: the table of commands, and the only file that sees CLI11.

#include <CLI/CLI.hpp>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "client/cli/command.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/formats/isolated.h"

namespace reflexd::cli {
namespace {

constexpr int kExitFailure = 1;
constexpr int kExitUsage = 2;

constexpr struct {
  const char* name;
  const char* summary;
  std::unique_ptr<Command> (*create)();
} kCommands[] = {
    {"models", "List the server's models", NewModelsCommand},
    {"describe", "Show a served model's ports and layers", NewDescribeCommand},
    {"sessions", "List a model's open sessions", NewSessionsCommand},
    {"step", "Send an observation and print the action", NewStepCommand},
    {"close", "Close sessions", NewCloseCommand},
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
    words.push_back(std::string(mark ? kLiteralMark : "") + argv[i]);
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
  arguments.Value("--server", "HOST:PORT",
                  "Default: $REFLEXCTL_SERVER, or " + Settings().server,
                  Arguments::Count::kOptional, [&](const std::string& text) {
                    settings.server = text;
                    return absl::OkStatus();
                  });
  arguments.Duration("--timeout", "How long to wait for the server",
                     settings.timeout);
  arguments.Flag("--json", "Print JSON", settings.json);
}

int Fail(int exit_code, absl::string_view message) {
  absl::FPrintF(stderr, "reflexctl: %s\n", Printable(message));
  return exit_code;
}

int UsageError(const CLI::App& app, const CLI::ParseError& error) {
  const std::vector<CLI::App*> chosen = app.get_subcommands();
  std::string message = absl::StrReplaceAll(error.what(), {{kLiteralMark, ""}});
  if (chosen.empty() && !app.remaining().empty()) {
    message = "there is no command or option " + Quote(app.remaining().front());
  }
  return Fail(
      kExitUsage,
      absl::StrFormat("%s; see `reflexctl %s--help`", message,
                      chosen.empty() ? "" : chosen[0]->get_name() + " "));
}

int Main(int argc, char** argv) {
  Settings settings;
  if (const char* server = std::getenv("REFLEXCTL_SERVER"); server && *server) {
    settings.server = server;
  }
  CLI::App app("Talks to a Reflexd server, and works on model files.",
               "reflexctl");
  app.set_version_flag("--version", "reflexctl " REFLEXD_VERSION);
  app.require_subcommand(0, 1);
  DeclareSettings(app, settings);

  std::map<const CLI::App*, std::unique_ptr<Command>> commands;
  for (const auto& [name, summary, create] : kCommands) {
    CLI::App* subcommand = app.add_subcommand(name, summary);
    Cli11Arguments arguments(*subcommand);
    (commands[subcommand] = create())->Declare(arguments);
    DeclareSettings(*subcommand, settings);
  }
  try {
    app.parse(MarkedWords(argc, argv));
  } catch (const CLI::ParseError& error) {
    return error.get_exit_code() == 0 ? app.exit(error)
                                      : UsageError(app, error);
  }
  if (app.get_subcommands().empty()) {
    std::fputs(app.help().c_str(), stderr);
    return kExitUsage;
  }
  if (settings.timeout.count() == 0) {
    return Fail(kExitUsage, "--timeout must be above zero");
  }

  const absl::Status status = commands[app.get_subcommands()[0]]->Run(settings);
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
