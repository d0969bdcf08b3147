#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>

#include "core/devices/devices.h"
#include "core/formats/checkpoint.h"
#include "server/app/address.h"
#include "server/observe/clock.h"

namespace reflexd {

// From --model-option.
struct ModelOptions {
  PlacementOptions placement;
  ImportOptions import;
  bool require_steps = false;
};

struct ServerOptions {
  Address listen;
  std::optional<Address> metrics_listen;
  std::string data_dir;
  std::map<std::string, std::string> model_files;  // By name.
  std::map<std::string, ModelOptions> model_options;
  DeviceChoice device = DeviceChoice::kAuto;
  int threads = 1;
  Duration session_ttl{};
  int64_t max_sessions = 0;
  Duration drain{};
};

// What --help or --version asks to have printed.
struct HelpText {
  std::string text;
};

// Reads the command line, and REFLEXD_<FLAG> for each flag that it lacks. Sets
// the log level.
absl::StatusOr<std::variant<ServerOptions, HelpText>> ParseFlags(
    int argc, const char* const* argv);

}  // namespace reflexd
