#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "reflexd/client.h"

namespace reflexd {
struct ImportOptions;
}  // namespace reflexd

namespace reflexd::cli {

// The options that every command takes.
struct Settings {
  client::ClientOptions connection;
  std::string routing_key;
  std::chrono::nanoseconds timeout = std::chrono::seconds(5);
  // The wait for a change, or for one message of a transfer. Loading a large
  // model takes time, so this is long unless --timeout is given.
  std::chrono::nanoseconds patience = std::chrono::minutes(10);
  bool json = false;
};

// Where a command declares its arguments. It keeps the parser's large header
// out of the commands' files. `names` is "-o,--output" for an option and
// "FILE" for a positional argument. Targets must outlive the parse.
class Arguments {
 public:
  using Setter = std::function<absl::Status(const std::string&)>;
  enum class Count { kOptional, kRequired, kAny, kAtLeastOne };

  virtual ~Arguments() = default;

  // Calls `set` with each value. `placeholder` stands for it in the help.
  virtual void Value(const std::string& names, const std::string& placeholder,
                     const std::string& help, Count count, Setter set) = 0;
  // A switch, which also takes "=true" and "=false".
  virtual void Switch(const std::string& names, const std::string& help,
                      std::function<void(bool)> set) = 0;

  void Flag(const std::string& names, const std::string& help, bool& target);
  void Path(const std::string& names, const std::string& help,
            std::string& target);
  // The NAME that most commands start with.
  void ModelName(std::string& target);
  void ModelVersion(uint64_t& target);
  // The VERSION that follows NAME.
  void Version(Count count, uint64_t& target);
  // Starts `target` as a random id.
  void RequestId(std::string& target);
  // What a model's file does not record.
  void Import(ImportOptions& target);
  void Text(const std::string& names, const std::string& placeholder,
            const std::string& help, std::string& target);
  // One of `choices`. It is required if `target` starts empty.
  void Choice(const std::string& names, const std::vector<std::string>& choices,
              const std::string& help, std::string& target);
  void Loss(const std::string& help, std::string& target);
  // Session ids, in order.
  void Sessions(const std::string& names, const std::string& help, Count count,
                std::vector<std::string>& target);
  // These two show the target's value as the default.
  void Integer(const std::string& names, const std::string& help, int& target);
  void Duration(const std::string& names, const std::string& help,
                std::chrono::nanoseconds& target);
};

// A new one at each call.
std::string RandomRequestId();

// For a Setter.
absl::Status ParseUnsigned(const std::string& text, uint64_t& target);
absl::Status ParseFinite(const std::string& text, double& target);
absl::Status ParseVersion(const std::string& text, uint64_t& target);
// Protobuf refuses other bytes in a string, with no hint of the cause.
absl::Status CheckUtf8(const std::string& text);

// Setters by ParseUnsigned or ParseFinite.
Arguments::Setter NumberInto(uint64_t& target);
Arguments::Setter NumberInto(double& target);
template <typename T>
Arguments::Setter NumberInto(std::optional<T>& target) {
  return [&target](const std::string& text) {
    return NumberInto(target.emplace())(text);
  };
}

// The API's name for an option's word: "LOSS_" and "gaussian-nll" give
// "LOSS_GAUSSIAN_NLL".
std::string EnumName(const char* prefix, const std::string& word);

// One of reflexctl's commands. To add one, write its class in a file of this
// folder, declare its factory below and list it in main.cc.
class Command {
 public:
  virtual ~Command() = default;
  virtual void Declare(Arguments& arguments) = 0;
  // Whether the arguments go together. An error is wrong usage.
  virtual absl::Status Check() const { return absl::OkStatus(); }
  // Prints results on stdout. The caller prints the error.
  virtual absl::Status Run(const Settings& settings) = 0;
};

std::unique_ptr<Command> NewHealthCommand();
std::unique_ptr<Command> NewModelsCommand();
std::unique_ptr<Command> NewDescribeCommand();
std::unique_ptr<Command> NewAnalyzeCommand();
std::unique_ptr<Command> NewSessionsCommand();
std::unique_ptr<Command> NewStepCommand();
std::unique_ptr<Command> NewCloseCommand();
std::unique_ptr<Command> NewInspectCommand();
std::unique_ptr<Command> NewConvertCommand();
std::unique_ptr<Command> NewBenchCommand();
std::unique_ptr<Command> NewUploadCommand();
std::unique_ptr<Command> NewDownloadCommand();
std::unique_ptr<Command> NewVersionsCommand();
std::unique_ptr<Command> NewActivateCommand();
std::unique_ptr<Command> NewCanaryCommand();
std::unique_ptr<Command> NewShadowCommand();
std::unique_ptr<Command> NewCompareCommand();
std::unique_ptr<Command> NewRevokeCommand();
std::unique_ptr<Command> NewDeleteCommand();
std::unique_ptr<Command> NewSetCommand();
std::unique_ptr<Command> NewShowNormalizationCommand();
std::unique_ptr<Command> NewUpdateNormalizationCommand();
std::unique_ptr<Command> NewRollbackNormalizationCommand();
std::unique_ptr<Command> NewFreezeNormalizationCommand();
std::unique_ptr<Command> NewUnfreezeNormalizationCommand();
std::unique_ptr<Command> NewExportCommand();
std::unique_ptr<Command> NewImportCommand();
std::unique_ptr<Command> NewTrainCommand();
std::unique_ptr<Command> NewLearnCommand();
std::unique_ptr<Command> NewListJobsCommand();
std::unique_ptr<Command> NewShowJobCommand();
std::unique_ptr<Command> NewWatchJobCommand();
std::unique_ptr<Command> NewPublishJobCommand();
std::unique_ptr<Command> NewFinishJobCommand();
std::unique_ptr<Command> NewCancelJobCommand();
std::unique_ptr<Command> NewResumeJobCommand();
std::unique_ptr<Command> NewDeleteJobCommand();
std::unique_ptr<Command> NewListDatasetsCommand();
std::unique_ptr<Command> NewDeleteDatasetCommand();
std::unique_ptr<Command> NewRecordingCommand();
std::unique_ptr<Command> NewReplayCommand();
std::unique_ptr<Command> NewTopCommand();

}  // namespace reflexd::cli
