#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace reflexd::cli {

// The options that every command takes.
struct Settings {
  std::string server = "127.0.0.1:50051";
  std::chrono::nanoseconds timeout = std::chrono::seconds(5);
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
  // Session ids, in order.
  void Sessions(const std::string& names, const std::string& help, Count count,
                std::vector<std::string>& target);
  // These two show the target's value as the default.
  void Integer(const std::string& names, const std::string& help, int& target);
  void Duration(const std::string& names, const std::string& help,
                std::chrono::nanoseconds& target);
};

// For a Setter.
absl::Status ParseUnsigned(const std::string& text, uint64_t& target);

// One of reflexctl's commands. To add one, write its class in a file of this
// folder, declare its factory below and list it in main.cc.
class Command {
 public:
  virtual ~Command() = default;
  virtual void Declare(Arguments& arguments) = 0;
  // Prints results on stdout. The caller prints the error.
  virtual absl::Status Run(const Settings& settings) = 0;
};

std::unique_ptr<Command> NewModelsCommand();
std::unique_ptr<Command> NewDescribeCommand();
std::unique_ptr<Command> NewSessionsCommand();
std::unique_ptr<Command> NewStepCommand();
std::unique_ptr<Command> NewCloseCommand();
std::unique_ptr<Command> NewInspectCommand();
std::unique_ptr<Command> NewConvertCommand();
std::unique_ptr<Command> NewBenchCommand();

}  // namespace reflexd::cli
