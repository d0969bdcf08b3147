// `step`.

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <optional>
#include <random>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "client/cli/connection.h"
#include "client/cli/frame_arguments.h"
#include "client/cli/output.h"
#include "client/cli/values.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "reflex/v1/inference.pb.h"

namespace reflexd::cli {
namespace {

using Count = Arguments::Count;

constexpr size_t kMaxStdinBytes = 256 << 20;
constexpr char kDefaultSession[] = "reflexctl";

absl::StatusOr<std::string> ReadStdin() {
  std::string text;
  char block[1 << 16];
  while (const size_t size = std::fread(block, 1, sizeof block, stdin)) {
    text.append(block, size);
    if (text.size() > kMaxStdinBytes) {
      return Invalid("standard input holds over %s; send one step's values",
                     FormatBytes(kMaxStdinBytes));
    }
  }
  if (std::ferror(stdin) != 0) return Invalid("cannot read standard input");
  return text;
}

// The server's remedies name the fields of a request.
absl::Status InOptions(const absl::Status& status) {
  return {
      status.code(),
      absl::StrReplaceAll(
          status.message(),
          {{R"("resets":[true], or to go on, send its state token)", "--reset"},
           {R"(fill in 'steps', such as "steps":[0])",
            "add --step, such as --step 0"},
           {"such as 0 to 1 or 0 to 255",
            "such as --range 0,1 or --range 0,255"}})};
}

class StepCommand : public Command {
 public:
  void Declare(Arguments& arguments) override {
    arguments.ModelName(model_);
    arguments.Value("VALUES", "",
                    "The observation: 0.5,-1 or [0.5 -1], or PORT=0.5,-1 for "
                    "each of several inputs. @FILE or PORT=@FILE is a JPEG or "
                    "a PNG. Default: standard input",
                    Count::kAny, [this](const std::string& word) {
                      if (frames_.Take(word)) return absl::OkStatus();
                      absl::StrAppend(&text_, text_.empty() ? "" : " ", word);
                      return absl::OkStatus();
                    });
    arguments.Sessions("-s,--session",
                       absl::StrCat("The session (default ", kDefaultSession,
                                    "). Repeat it to step several"),
                       Count::kAny, sessions_);
    arguments.Value("--step", "N", "The step's number (default: the next)",
                    Count::kOptional, NumberInto(step_));
    arguments.Flag("--reset",
                   "Start a new episode, as a session's first step must",
                   reset_);
    arguments.Flag("--explore", "Sample the action", explore_);
    arguments.Value(
        "--seed", "N",
        "Decides the noise, with the session and the step (default: "
        "random, or 0 with --step)",
        Count::kOptional, NumberInto(seed_));
    frames_.Declare(arguments);
    arguments.ModelVersion(version_);
  }

  absl::Status Run(const Settings& settings) override {
    if (sessions_.empty()) sessions_ = {kDefaultSession};
    if (text_ == "-" ||
        (text_.empty() && frames_.empty() && isatty(STDIN_FILENO) == 0)) {
      ASSIGN_OR_RETURN(text_, ReadStdin());
    }
    std::vector<NamedValues> inputs;
    if (!text_.empty() || frames_.empty()) {
      ASSIGN_OR_RETURN(inputs, ParseValues(text_));
    }
    reflex::v1::EvaluateStepRequest request = Request(inputs);
    RETURN_IF_ERROR(frames_.AddTo(request));
    ASSIGN_OR_RETURN(const Connection server, Connection::Open(settings));
    const auto response = server.RoutedBy(sessions_.front())
                              .Call<reflex::v1::EvaluateStepResponse>(request);
    if (!response.ok()) return InOptions(response.status());
    if (!settings.json) return Print(*response);
    PrintJson(*response);
    return absl::OkStatus();
  }

 private:
  reflex::v1::EvaluateStepRequest Request(
      const std::vector<NamedValues>& inputs) const {
    reflex::v1::EvaluateStepRequest request;
    request.set_model(model_);
    request.set_version(version_);
    request.set_explore(explore_);
    // A numbered step that is sent again is a retry, which needs the same key.
    request.set_noise_key(seed_.value_or(step_ ? 0 : std::random_device()()));
    for (const std::string& session : sessions_) {
      request.add_sessions(session);
      if (step_.has_value()) request.add_steps(*step_);
      if (reset_) request.add_resets(true);
    }
    for (const auto& [name, values] : inputs) {
      reflex::v1::Tensor& tensor = *request.add_inputs();
      tensor.set_name(name);
      tensor.mutable_values()->Add(values.begin(), values.end());
    }
    return request;
  }

  absl::Status Print(const reflex::v1::EvaluateStepResponse& response) const {
    const int rows = static_cast<int>(sessions_.size());
    if (response.steps_size() != rows || response.versions_size() != rows ||
        response.revisions_size() != rows || response.started_size() != rows) {
      return absl::InternalError(
          "the reply does not have a row for each session; check that the "
          "server is reflexd");
    }
    for (int row = 0; row < rows; ++row) {
      absl::PrintF("session %s, step %d, version %d, revision %d%s%s\n",
                   Quote(sessions_[row]), response.steps(row),
                   response.versions(row), response.revisions(row),
                   response.started(row) ? ", from the initial state" : "",
                   row < response.clamped_size() && response.clamped(row) != 0
                       ? ", clamped by a guard"
                       : "");
      for (const reflex::v1::Tensor& output : response.outputs()) {
        const int size = output.values_size() / rows;
        std::string line = Printable(output.name()) + ":";
        for (int i = row * size; i < (row + 1) * size; ++i) {
          absl::StrAppend(&line, " ", FloatText(output.values(i)));
        }
        absl::PrintF("%s\n", line);
      }
    }
    return absl::OkStatus();
  }

  std::string model_;
  std::string text_;
  FrameArguments frames_;
  std::vector<std::string> sessions_;
  std::optional<uint64_t> step_;
  bool reset_ = false;
  bool explore_ = false;
  std::optional<uint64_t> seed_;
  uint64_t version_ = 0;
};

}  // namespace

std::unique_ptr<Command> NewStepCommand() {
  return std::make_unique<StepCommand>();
}

}  // namespace reflexd::cli
