#include "server/app/flags.h"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <cstdlib>
#include <functional>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/base/machine.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/formats/checkpoint.h"
#include "proto/text/model_settings.h"
#include "proto/text/values.h"
#include "server/lifecycle/settings.h"
#include "server/observe/log.h"

namespace reflexd {
namespace {

using Text = absl::string_view;

constexpr char kDefaultDataDir[] = "./reflexd-data";

template <typename T, typename U>
absl::Status Assign(T& target, absl::StatusOr<U> value) {
  ASSIGN_OR_RETURN(target, std::move(value));
  return absl::OkStatus();
}

absl::Status AddModel(Text text, ServerOptions& options) {
  const std::pair<std::string, std::string> parts =
      absl::StrSplit(text, absl::MaxSplits('=', 1));
  if (parts.second.empty()) {
    return Invalid("%s is not NAME=FILE, such as hover=policy.h5", Quote(text));
  }
  RETURN_IF_ERROR(CheckModelName(parts.first));
  if (std::exchange(options.models[parts.first].file, parts.second).empty())
    return absl::OkStatus();
  return Invalid("the name '%s' is given twice", parts.first);
}

absl::Status SetModelOption(Text key, Text value, ModelFlags& model) {
  if (OnnxOptions::Has(key)) return model.import.onnx.Set(key, value);
  if (key == "td3-head") return Assign(model.import.td3_head, ParseBool(value));
  if (key == "gru-fast-tanh")
    return Assign(model.import.gru_fast_tanh, ParseBool(value));
  reflex::v1::ModelSettings change;
  RETURN_IF_ERROR(ParseSetting(absl::StrCat(key, "=", value), change));
  return MergeSettings(change, model.settings);
}

absl::Status AddModelOptions(Text text, ServerOptions& options) {
  const std::pair<std::string, Text> parts =
      absl::StrSplit(text, absl::MaxSplits(':', 1));
  if (parts.second.empty()) {
    return Invalid("%s is not NAME:KEY=VALUE, such as hover:require-steps=true",
                   Quote(text));
  }
  RETURN_IF_ERROR(CheckModelName(parts.first));
  for (const Text setting : absl::StrSplit(parts.second, ',')) {
    const std::pair<Text, Text> pair =
        absl::StrSplit(setting, absl::MaxSplits('=', 1));
    RETURN_IF_ERROR(
        SetModelOption(pair.first, pair.second, options.models[parts.first]));
  }
  return absl::OkStatus();
}

struct Flag {
  std::string name;
  const char* value_name;  // Null for a switch.
  const char* fallback;    // Null for a flag that may be repeated.
  const char* help;
  std::function<absl::Status(Text)> set;
  std::vector<std::string> given = {};
};

using Setter = std::function<absl::Status(Text)>;

Setter KeepText(std::string& target) {
  return [&target](Text text) {
    target = std::string(text);
    return absl::OkStatus();
  };
}

Setter AddressOrOff(std::optional<Address>& target) {
  return [&target](Text text) {
    return text == "off" || text.empty() ? absl::OkStatus()
                                         : Assign(target, Address::Parse(text));
  };
}

std::vector<Flag> FlagsOf(ServerOptions& o) {
  return {
      {"listen", "HOST:PORT", "127.0.0.1:50051",
       "Where to serve gRPC, or 'off' to serve on the other listeners alone",
       AddressOrOff(o.listen)},
      {"websocket-listen", "HOST:PORT", "off",
       "Where to serve openpi's WebSocket protocol",
       AddressOrOff(o.websocket_listen)},
      {"metrics-listen", "HOST:PORT", "127.0.0.1:9464",
       "Where to serve /metrics, or 'off'", AddressOrOff(o.metrics_listen)},
      {"health-listen", "HOST:PORT", "off",
       "Where to serve gRPC health alone, in plaintext, for probes",
       AddressOrOff(o.health_listen)},
      {"unix-socket", "PATH", "", "A socket to serve on, without TLS",
       KeepText(o.unix_socket)},
      {"tls-cert", "FILE", "", "The server's certificate chain, in PEM",
       KeepText(o.security.tls_cert)},
      {"tls-key", "FILE", "", "Its private key", KeepText(o.security.tls_key)},
      {"tls-client-ca", "FILE", "",
       "Admit only clients with a certificate from these authorities",
       KeepText(o.security.tls_client_ca)},
      {"tokens", "FILE", "",
       "Admit only these bearer tokens: lines of NAME robot|operator TOKEN",
       KeepText(o.security.tokens)},
      {"allow-anonymous", nullptr, "false",
       "Listen beyond loopback without tokens or client certificates",
       [&](Text t) {
         return Assign(o.security.allow_anonymous, ParseBool(t));
       }},
      {"data-dir", "DIR", kDefaultDataDir,
       "Where models, statistics and drained sessions outlive the server; "
       "'none' keeps nothing",
       [&](Text t) {
         // An unset shell variable must not lose what is uploaded.
         o.data_dir = t == "none" ? ""
                      : t.empty() ? kDefaultDataDir
                                  : std::string(t);
         return absl::OkStatus();
       }},
      {"store", "URI", "",
       "Share all that with other replicas instead, in "
       "postgresql://USER@HOST/DATABASE",
       [&](Text t) {
         o.store = std::string(t);
         return t.empty() || absl::StartsWith(t, "postgresql://") ||
                        absl::StartsWith(t, "postgres://")
                    ? absl::OkStatus()
                    : Invalid(
                          "it must start with postgresql://; for a local store "
                          "give --data-dir");
       }},
      {"require-steps", nullptr, "false",
       "Refuse steps without a number, for every model; --store implies it",
       [&](Text t) { return Assign(o.require_steps, ParseBool(t)); }},
      {"model", "NAME=FILE", nullptr, "A model to serve",
       [&](Text t) { return AddModel(t, o); }},
      {"model-option", "NAME:KEY=VALUE,...", nullptr,
       "A model's settings, such as device or keep-versions, or an import "
       "option",
       [&](Text t) { return AddModelOptions(t, o); }},
      {"device", "auto|cpu|cuda", "auto", "Where models run",
       [&](Text t) { return Assign(o.device, ParseDeviceChoice(t)); }},
      {"threads", "N", "0", "Threads that compute; 0 for one a core",
       [&](Text t) { return Assign(o.threads, ParseCount(t, 0, 1024)); }},
      {"session-ttl", "DURATION", "10m",
       "How long an idle session lasts; 0 for ever",
       [&](Text t) { return Assign(o.session_ttl, ParseDuration(t)); }},
      {"max-sessions", "N", "1000000", "The most open sessions, of all models",
       [&](Text t) {
         return Assign(o.session_limit.sessions,
                       ParseCount(t, 1, 1'000'000'000));
       }},
      {"max-session-bytes", "SIZE", "0",
       "The most memory for sessions; 0 for a quarter of all",
       [&](Text t) {
         return Assign(o.session_limit.bytes, ParseBytes(t, int64_t{1} << 50));
       }},
      {"max-queue-time", "DURATION", "1s",
       "Refuse steps and evaluations that would wait longer; 0 for no limit",
       [&](Text t) { return Assign(o.max_queue_time, ParseDuration(t)); }},
      {"spin", "DURATION", AvailableCores() > 1 ? "250us" : "0",
       "How long to poll for a robot's next step before sleeping",
       [&](Text t) { return Assign(o.spin, ParseDuration(t)); }},
      {"drain", "DURATION", "2s", "How long steps go on after SIGTERM",
       [&](Text t) { return Assign(o.drain, ParseDuration(t)); }},
      {"max-connections", "N", "0",
       "The most connections of clients; 0 for what files and memory allow",
       [&](Text t) {
         return Assign(o.max_connections, ParseCount(t, 0, 1'000'000'000));
       }},
      {"max-request-bytes", "SIZE", "64MiB", "The largest request to accept",
       [&](Text t) {
         RETURN_IF_ERROR(Assign(o.max_request_bytes, ParseBytes(t, 1 << 30)));
         return o.max_request_bytes > 0 ? absl::OkStatus()
                                        : Invalid(
                                              "0 would refuse every request; "
                                              "give a size such as 64MiB");
       }},
      {"max-upload-bytes", "SIZE", "2GiB", "The largest checkpoint to accept",
       [&](Text t) {
         return Assign(o.max_upload_bytes, ParseBytes(t, kMaxCheckpointBytes));
       }},
      {"max-model-bytes", "SIZE", "0",
       "The most memory for loaded versions; 0 for half of all",
       [&](Text t) {
         return Assign(o.max_model_bytes, ParseBytes(t, int64_t{1} << 50));
       }},
      {"max-training-bytes", "SIZE", "0",
       "The most memory for training jobs and their data; 0 for a quarter of "
       "all",
       [&](Text t) {
         return Assign(o.max_training_bytes, ParseBytes(t, int64_t{1} << 50));
       }},
      {"log-level", "LEVEL", "info", "debug, info, warning or error",
       SetLogLevel},
  };
}

absl::Status Apply(const Flag& flag) {
  std::string source = "--" + flag.name;
  std::vector<std::string> values = flag.given;
  const std::string variable =
      "REFLEXD_" +
      absl::AsciiStrToUpper(absl::StrReplaceAll(flag.name, {{"-", "_"}}));
  const char* inherited = std::getenv(variable.c_str());
  if (values.empty() && inherited != nullptr && *inherited != '\0') {
    source = variable;
    values = {inherited};
    if (flag.fallback == nullptr) {
      values = absl::StrSplit(inherited, absl::ByAnyChar(";\n"),
                              absl::SkipWhitespace());
    }
  }
  if (flag.fallback != nullptr) {
    return Within(source,
                  flag.set(values.empty() ? flag.fallback : values.back()));
  }
  for (const std::string& value : values) {
    RETURN_IF_ERROR(
        Within(source, flag.set(absl::StripAsciiWhitespace(value))));
  }
  return absl::OkStatus();
}

// Last to first, as CLI11 takes them. It would give "--tokens=" the next flag
// for its value.
std::vector<std::string> WordsOf(int argc, const char* const* argv) {
  std::vector<std::string> words;
  for (int i = argc - 1; i > 0; --i) {
    Text word = argv[i];
    if (absl::StartsWith(word, "--") && word.find('=') == word.size() - 1) {
      words.emplace_back();
      word.remove_suffix(1);
    }
    words.emplace_back(word);
  }
  return words;
}

}  // namespace

absl::StatusOr<std::variant<ServerOptions, HelpText>> ParseFlags(
    int argc, const char* const* argv) {
  ServerOptions options;
  std::vector<Flag> flags = FlagsOf(options);
  CLI::App app("A gRPC server for robot policies.", "reflexd");
  app.set_version_flag("--version", "reflexd " REFLEXD_VERSION "\n");
  app.footer(
      "Each flag also reads REFLEXD_<FLAG>, such as REFLEXD_SESSION_TTL. "
      "There, "
      "';'\nseparates the values of a flag that may be repeated.");
  for (Flag& flag : flags) {
    if (flag.value_name == nullptr) {
      app.add_flag_function(
          "--" + flag.name,
          [&flag](int64_t count) {
            flag.given = {count > 0 ? "true" : "false"};
          },
          flag.help);
      continue;
    }
    const std::string note = flag.fallback == nullptr ? " (repeatable)"
                             : *flag.fallback == '\0'
                                 ? ""
                                 : absl::StrFormat(" (%s)", flag.fallback);
    app.add_option("--" + flag.name, flag.given, flag.help + note)
        ->option_text(flag.value_name)
        ->allow_extra_args(false);
  }
  try {
    app.parse(WordsOf(argc, argv));
  } catch (const CLI::CallForHelp&) {
    return HelpText{app.help()};
  } catch (const CLI::CallForVersion& version) {
    return HelpText{version.what()};
  } catch (const CLI::ParseError& error) {
    // What follows may be the password of a mistyped --store.
    const Text what = error.what();
    return Invalid("%s; see reflexd --help",
                   Printable(what.substr(0, what.find("://"))));
  }
  for (const Flag& flag : flags) RETURN_IF_ERROR(Apply(flag));
  if (!options.listen && !options.websocket_listen &&
      options.unix_socket.empty())
    return Invalid(
        "--listen is off, so no client could connect; give --unix-socket too");
  if (!options.store.empty()) {
    // An image sets REFLEXD_DATA_DIR, which must not stand in the way.
    const auto& directories =
        std::ranges::find(flags, "data-dir", &Flag::name)->given;
    if (!directories.empty() && !directories.back().empty() &&
        !options.data_dir.empty()) {
      return Invalid(
          "--store and --data-dir are two places for the same data; give one");
    }
    options.data_dir.clear();
    // A step without a number could meet an old copy of its session on another
    // replica.
    options.require_steps = true;
  }
  if (options.threads == 0) options.threads = AvailableCores();
  if (options.max_model_bytes == 0)
    options.max_model_bytes = AvailableMemoryBytes() / 2;
  if (options.max_training_bytes == 0)
    options.max_training_bytes = AvailableMemoryBytes() / 4;
  if (options.session_limit.bytes == 0)
    options.session_limit.bytes = AvailableMemoryBytes() / 4;
  return options;
}

}  // namespace reflexd
