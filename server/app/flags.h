#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>

#include "server/app/security.h"
#include "server/lifecycle/start_up.h"
#include "server/transport/address.h"

namespace reflexd {

struct ServerOptions {
  std::optional<Address> listen;
  std::string unix_socket;
  std::optional<Address> websocket_listen;
  std::optional<Address> health_listen;
  std::optional<Address> metrics_listen;
  int64_t max_connections = 0;  // 0 for as many as memory allows.
  int64_t max_request_bytes = 0;
  SecurityFlags security;
  std::string data_dir;  // Empty for none.
  std::string store;     // A PostgreSQL URI, which may hold a password.
  bool require_steps = false;
  std::map<std::string, ModelFlags> models;  // By name.
  DeviceChoice device = DeviceChoice::kAuto;
  int threads = 1;
  Duration session_ttl{};
  SessionLoad session_limit;
  Duration max_queue_time{};
  Duration spin{};
  Duration drain{};
  int64_t max_upload_bytes = 0;
  int64_t max_model_bytes = 0;
  int64_t max_training_bytes = 0;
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
