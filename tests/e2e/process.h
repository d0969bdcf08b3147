#pragma once

#include <sys/types.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "tests/support/testing.h"

namespace reflexd {

struct Command {
  std::vector<std::string> arguments;    // The program first.
  std::vector<std::string> environment;  // "NAME=value", added to ours.
  std::string input;
};

// A child that is killed with this object, or with the thread that made it.
class Process {
 public:
  explicit Process(const Command& command);
  ~Process();

  pid_t pid() const { return pid_; }
  void Signal(int signal) const;
  // The exit code, or 128 plus the signal that ended it; unset while it runs.
  std::optional<int> Poll();
  int Wait();

  // What it has written so far.
  std::string out() const;
  std::string err() const;

 private:
  TempDir files_;
  pid_t pid_ = 0;
  std::optional<int> exit_code_;
};

struct Finished {
  int exit_code = 0;
  std::string out;
  std::string err;
};

Finished RunCommand(const Command& command);

// Polls until `condition` holds. After two minutes it ends the test instead.
void Await(const std::string& what, const std::function<bool()>& condition);

}  // namespace reflexd
