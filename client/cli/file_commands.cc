// `inspect` and `convert`, which need no server.

#include <filesystem>
#include <nlohmann/json.hpp>

#include "client/cli/command.h"
#include "client/cli/format_arguments.h"
#include "client/cli/model_info.h"
#include "client/cli/output_file.h"
#include "core/base/status.h"
#include "core/formats/isolated.h"
#include "core/formats/json.h"
#include "core/formats/native.h"

namespace reflexd::cli {
namespace {

// The arguments that say which file to read, and how.
struct Source {
  std::string path;
  ImportOptions options;

  void Declare(Arguments& arguments) {
    arguments.Path("FILE", "A model in any format that Reflexd reads", path);
    arguments.Import(options);
  }

  absl::StatusOr<Checkpoint> Load() const {
    return LoadCheckpointIsolated(path, options);
  }
};

class InspectCommand : public Command {
 public:
  void Declare(Arguments& arguments) override { source_.Declare(arguments); }

  absl::Status Run(const Settings& settings) override {
    ASSIGN_OR_RETURN(const Checkpoint checkpoint, source_.Load());
    const reflex::v1::ModelInfo model = DescribeCheckpoint(checkpoint);
    if (!settings.json) {
      PrintModel({{"File", source_.path}, {"Example", ExampleText(checkpoint)}},
                 model);
      return absl::OkStatus();
    }
    Json json = ToJson(model);
    for (const char* only_when_served :
         {"name", "active_version", "sessions", "versions", "canary_version",
          "canary_share", "canary_sessions", "shadow_version", "version"}) {
      json.erase(only_when_served);
    }
    json["example_replayed"] = checkpoint.example.has_value();
    PrintJson(json);
    return absl::OkStatus();
  }

 private:
  static std::string ExampleText(const Checkpoint& checkpoint) {
    if (!checkpoint.example.has_value()) return "none, so nothing was replayed";
    const Shape& shape = checkpoint.example->inputs.front().shape;
    return absl::StrFormat("replayed and matched (steps: %d, rows: %d)",
                           shape[0], shape[1]);
  }

  Source source_;
};

class ConvertCommand : public Command {
 public:
  void Declare(Arguments& arguments) override {
    source_.Declare(arguments);
    target_.Declare(arguments);
    output_.Declare(arguments);
  }

  absl::Status Check() const override { return target_.Check(); }

  absl::Status Run(const Settings& settings) override {
    ASSIGN_OR_RETURN(const Checkpoint checkpoint, source_.Load());
    // The written file does not carry them.
    PrintNotices(checkpoint.notices);
    ASSIGN_OR_RETURN(const Exported file, Convert(checkpoint));
    PrintNotices(file.notices);
    return output_.Write(settings, file.bytes, {.format = target_.format});
  }

 private:
  absl::StatusOr<Exported> Convert(const Checkpoint& checkpoint) const {
    if (const auto format = target_.foreign()) {
      return Export(checkpoint.graph, checkpoint.example,
                    {*format, std::filesystem::path(source_.path).stem(),
                     target_.cpp_namespace});
    }
    const auto write = target_.format == "json" ? WriteJson : WriteNative;
    return Exported{write(checkpoint.graph, checkpoint.example)};
  }

  Source source_;
  FormatArguments target_;
  OutputFile output_;
};

}  // namespace

std::unique_ptr<Command> NewInspectCommand() {
  return std::make_unique<InspectCommand>();
}

std::unique_ptr<Command> NewConvertCommand() {
  return std::make_unique<ConvertCommand>();
}

}  // namespace reflexd::cli
