#include "client/cli/command.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/time/time.h"
#include "client/cpp/random_ids.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/formats/checkpoint.h"

namespace reflexd::cli {

absl::Status ParseVersion(const std::string& text, uint64_t& target) {
  if (absl::SimpleAtoi(text, &target) && target > 0) return absl::OkStatus();
  return Invalid("%s is not a version; they count from 1", Quote(text));
}

Arguments::Setter NumberInto(uint64_t& target) {
  return [&](const std::string& text) { return ParseUnsigned(text, target); };
}

Arguments::Setter NumberInto(double& target) {
  return [&](const std::string& text) { return ParseFinite(text, target); };
}

std::string EnumName(const char* prefix, const std::string& word) {
  return prefix +
         absl::AsciiStrToUpper(absl::StrReplaceAll(word, {{"-", "_"}}));
}

void Arguments::Flag(const std::string& names, const std::string& help,
                     bool& target) {
  Switch(names, help, [&target](bool value) { target = value; });
}

void Arguments::Path(const std::string& names, const std::string& help,
                     std::string& target) {
  Value(names, "PATH", help, Count::kRequired,
        [&target](const std::string& text) {
          target = text;
          return text.empty() ? Invalid("the path is empty") : absl::OkStatus();
        });
}

void Arguments::ModelName(std::string& target) {
  Value(
      "NAME", "", "The model", Count::kRequired,
      [&target](const std::string& text) { return CheckUtf8(target = text); });
}

void Arguments::ModelVersion(uint64_t& target) {
  Value("--model-version", "N", "A version other than the active one",
        Count::kOptional, NumberInto(target));
}

void Arguments::Version(Count count, uint64_t& target) {
  Value("VERSION", "", "As `reflexctl versions` lists it", count,
        [&target](const std::string& text) {
          return ParseVersion(text, target);
        });
}

std::string RandomRequestId() {
  return "reflexctl-" + client::RandomRequestId();
}

void Arguments::RequestId(std::string& target) {
  target = RandomRequestId();
  Text(
      "--request-id", "ID",
      "Repeated with the same id, the change is applied once (default: random)",
      target);
}

void Arguments::Import(ImportOptions& target) {
  Switch("--gru-fast-tanh",
         "An RLtools GRU uses FAST_TANH; =false if it does not "
         "(default: the file's example decides)",
         [&target](bool value) { target.gru_fast_tanh = value; });
  Switch("--td3-head",
         "An RLtools tar ends in a TD3 head; =false if it does not "
         "(default: the file's example decides)",
         [&target](bool value) { target.td3_head = value; });
  const auto onnx = [&](const std::string& key, const char* placeholder,
                        const char* help) {
    Value("--" + key, placeholder, help, Count::kAny,
          [&target, key](const std::string& text) {
            return target.onnx.Set(key, text);
          });
  };
  onnx("state", "INPUT=OUTPUT", "Keep these ONNX ports as session state");
  onnx("not-state", "PORT", "Keep this ONNX port as a port");
  onnx("dim", "NAME=LENGTH", "The length of a symbolic ONNX axis");
  Value("--hidden-state", "carry|reset",
        "Keep a recurrent state that the ONNX file does not pass on, or start "
        "every step afresh",
        Count::kOptional, [&target](const std::string& text) {
          return target.onnx.Set("hidden-state", text);
        });
  Value("--cache-length", "N",
        "The most entries of a growing ONNX cache that a session holds "
        "(default: 1024, or what the file allows)",
        Count::kOptional, [&target](const std::string& text) {
          return target.onnx.Set("cache-length", text);
        });
  Switch("--batch-axis",
         "The ONNX ports have a batch axis; =false if they do not "
         "(default: their shapes decide)",
         [&target](bool value) { target.onnx.batch_axis = value; });
}

void Arguments::Text(const std::string& names, const std::string& placeholder,
                     const std::string& help, std::string& target) {
  Value(names, placeholder, help, Count::kOptional,
        [&target](const std::string& text) {
          return text.empty() ? Invalid("it is empty")
                              : CheckUtf8(target = text);
        });
}

void Arguments::Choice(const std::string& names,
                       const std::vector<std::string>& choices,
                       const std::string& help, std::string& target) {
  const std::string all = absl::StrJoin(choices, "|");
  const bool required = target.empty();
  Value(names, all,
        required ? help : absl::StrCat(help, " (default ", target, ")"),
        required ? Count::kRequired : Count::kOptional,
        [&target, choices, all](const std::string& text) {
          target = text;
          if (std::ranges::count(choices, text) > 0) return absl::OkStatus();
          return Invalid("%s is not one of %s", Quote(text), all);
        });
}

void Arguments::Loss(const std::string& help, std::string& target) {
  Choice("--loss", {"mse", "huber", "cross-entropy", "gaussian-nll"}, help,
         target);
}

void Arguments::Sessions(const std::string& names, const std::string& help,
                         Count count, std::vector<std::string>& target) {
  Value(names, "ID", help, count, [&target](const std::string& text) {
    return CheckUtf8(target.emplace_back(text));
  });
}

void Arguments::Integer(const std::string& names, const std::string& help,
                        int& target) {
  Value(names, "N", absl::StrCat(help, " (default ", target, ")"),
        Count::kOptional, [&target](const std::string& text) {
          if (absl::SimpleAtoi(text, &target)) return absl::OkStatus();
          return Invalid("%s is not a whole number below 2^31", Quote(text));
        });
}

void Arguments::Duration(const std::string& names, const std::string& help,
                         std::chrono::nanoseconds& target) {
  const std::string shown = absl::FormatDuration(absl::FromChrono(target));
  Value(
      names, "TIME",
      target.count() == 0 ? help : absl::StrCat(help, " (default ", shown, ")"),
      Count::kOptional, [&target](const std::string& text) {
        absl::Duration time;
        const bool parsed = absl::ParseDuration(text, &time) ||
                            absl::ParseDuration(text + "s", &time);
        if (!parsed || time < absl::ZeroDuration() ||
            time > absl::Hours(24 * 365)) {
          return Invalid(
              "%s is not a time between zero and a year; write it as 500us, "
              "20ms, 1.5s or 10m",
              Quote(text));
        }
        target = absl::ToChronoNanoseconds(time);
        return absl::OkStatus();
      });
}

}  // namespace reflexd::cli
