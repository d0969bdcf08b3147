#include "tests/e2e/harness.h"

#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <nlohmann/json.hpp>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"

namespace reflexd {
namespace {

Command ServerCommand(const std::string& data_dir,
                      const std::vector<std::string>& flags,
                      const std::vector<std::string>& environment) {
  Command command{{ProgramPath("reflexd"), "--listen", "127.0.0.1:0",
                   "--metrics-listen", "127.0.0.1:0", "--data-dir", data_dir},
                  environment};
  command.arguments.insert(command.arguments.end(), flags.begin(), flags.end());
  return command;
}

}  // namespace

std::string ProgramPath(const std::string& name) {
  return REFLEXD_PROGRAM_DIR "/" + name;
}

std::string GrpcurlPath() {
  const char* path = std::getenv("PATH");
  const std::string folders =
      SourcePath(".tools/bin") + ":" + (path != nullptr ? path : "");
  for (const absl::string_view folder : absl::StrSplit(folders, ':')) {
    std::string candidate = std::string(folder) + "/grpcurl";
    if (access(candidate.c_str(), X_OK) == 0) return candidate;
  }
  return "";
}

std::string QuadrotorPolicyPath() {
  return SourcePath("tests/bench/policies/quadrotor.json");
}

Server::Server(const std::vector<std::string>& flags,
               const std::vector<std::string>& environment)
    : process_(ServerCommand(data_.path(), flags, environment)) {
  Await("the server to be ready", [this] {
    if (process_.Poll()) throw std::runtime_error("reflexd ended: " + log());
    const std::vector<std::string> lines = absl::StrSplit(log(), '\n');
    for (const std::string& line : lines) {
      const auto entry = nlohmann::json::parse(line, nullptr, false);
      if (!entry.is_object() || entry.at("event") != "ready") continue;
      address_ = entry.at("listen");
      metrics_address_ = entry.at("metrics_listen");
    }
    return !address_.empty();
  });
}

Server::~Server() {
  if (process_.Poll()) {
    // A test that ends the server does so with SIGTERM or SIGKILL.
    EXPECT_THAT(process_.Wait(), testing::AnyOf(0, 128 + SIGKILL)) << log();
    return;
  }
  process_.Signal(SIGINT);
  EXPECT_EQ(process_.Wait(), 0) << log();
}

std::string Server::Metrics() const {
  sockaddr_in peer{.sin_family = AF_INET};
  peer.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  peer.sin_port = htons(
      std::stoi(metrics_address_.substr(metrics_address_.rfind(':') + 1)));
  const int connection = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const absl::Cleanup closer = [connection] { close(connection); };
  const std::string request = "GET /metrics HTTP/1.0\r\n\r\n";
  if (connect(connection, reinterpret_cast<sockaddr*>(&peer), sizeof(peer)) !=
          0 ||
      write(connection, request.data(), request.size()) < 0) {
    throw std::runtime_error("cannot reach " + metrics_address_);
  }
  std::string reply;
  std::array<char, 4096> buffer;
  for (ssize_t count = 0;
       (count = read(connection, buffer.data(), buffer.size())) > 0;) {
    reply.append(buffer.data(), count);
  }
  return reply.substr(reply.find("\r\n\r\n") + 4);
}

std::optional<double> Server::Metric(const std::string& series) const {
  const std::vector<std::string> lines = absl::StrSplit(Metrics(), '\n');
  for (const std::string& line : lines) {
    if (absl::StartsWith(line, series + " ")) {
      return std::stod(line.substr(series.size()));
    }
  }
  return std::nullopt;
}

}  // namespace reflexd
