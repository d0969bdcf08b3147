// `inspect` and `convert`, which need no server.

#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>

#include "absl/strings/str_join.h"
#include "client/cli/command.h"
#include "client/cli/model_info.h"
#include "core/base/file.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/formats/isolated.h"
#include "core/formats/json.h"
#include "core/formats/native.h"

namespace reflexd::cli {
namespace {

constexpr struct Writer {
  const char* format;
  std::string (*write)(const Graph&, const std::optional<Example>&);
} kWriters[] = {
    {"native", WriteNative},
    {"json", WriteJson},
};

// WriteFile renames over its target, which must not befall a link or a device.
absl::Status WriteOutput(const std::string& path, absl::string_view bytes) {
  namespace fs = std::filesystem;
  std::error_code error;
  if (!fs::exists(path, error)) return WriteFile(path, bytes);
  const fs::path target = fs::canonical(path, error);
  if (fs::is_regular_file(target, error)) return WriteFile(target, bytes);
  return Invalid("%s is not a regular file; name one, or use -o - for a pipe",
                 Quote(path));
}

// The arguments that say which file to read, and how.
struct Source {
  std::string path;
  ImportOptions options;

  void Declare(Arguments& arguments) {
    arguments.Path("FILE", "A model in any format that Reflexd reads", path);
    arguments.Switch("--gru-fast-tanh",
                     "An RLtools GRU uses FAST_TANH; =false if it does not "
                     "(default: the file's example decides)",
                     [this](bool value) { options.gru_fast_tanh = value; });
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
         {"name", "active_version", "sessions", "require_steps", "version"}) {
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
    const std::string formats = absl::StrJoin(
        kWriters, "|",
        [](std::string* out, const Writer& writer) { *out += writer.format; });
    arguments.Value(
        "--format", formats, "What to write", Arguments::Count::kRequired,
        [this, formats](const std::string& text) {
          for (const Writer& writer : kWriters) {
            if (text == writer.format) writer_ = &writer;
          }
          if (writer_ != nullptr) return absl::OkStatus();
          return Invalid("%s is not one of %s", Quote(text), formats);
        });
    arguments.Path("-o,--output", "Where to write it; - is standard output",
                   output_);
  }

  absl::Status Run(const Settings& settings) override {
    ASSIGN_OR_RETURN(const Checkpoint checkpoint, source_.Load());
    const std::string bytes =
        writer_->write(checkpoint.graph, checkpoint.example);
    // The written file does not carry them.
    for (const std::string& notice : checkpoint.notices) {
      absl::FPrintF(stderr, "reflexctl: notice: %s\n", Printable(notice));
    }
    if (output_ == "-") {
      absl::PrintF("%s", bytes);
      return absl::OkStatus();
    }
    RETURN_IF_ERROR(WriteOutput(output_, bytes));
    if (settings.json) {
      PrintJson(Json{{"file", output_},
                     {"format", writer_->format},
                     {"bytes", bytes.size()}});
    } else {
      absl::PrintF("wrote %s (%s, %s)\n", Quote(output_), writer_->format,
                   FormatBytes(std::ssize(bytes)));
    }
    return absl::OkStatus();
  }

 private:
  Source source_;
  const Writer* writer_ = nullptr;
  std::string output_;
};

}  // namespace

std::unique_ptr<Command> NewInspectCommand() {
  return std::make_unique<InspectCommand>();
}

std::unique_ptr<Command> NewConvertCommand() {
  return std::make_unique<ConvertCommand>();
}

}  // namespace reflexd::cli
