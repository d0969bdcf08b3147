#pragma once

// Drives the real programs. Nothing here includes gRPC; client.h does.

#include <optional>
#include <string>
#include <vector>

#include "tests/e2e/process.h"

// CI installs grpcurl, so there its absence is a failure.
#define SKIP_WITHOUT_GRPCURL()                                       \
  if (::reflexd::GrpcurlPath().empty()) {                            \
    ASSERT_EQ(std::getenv("CI"), nullptr) << "CI must have grpcurl"; \
    GTEST_SKIP() << "grpcurl is not installed";                      \
  }

namespace reflexd {

// One of this build's programs, such as "reflexctl".
std::string ProgramPath(const std::string& name);

// From .tools/bin or the PATH. Empty if it is in neither.
std::string GrpcurlPath();

// A seeded recurrent policy with 22 inputs and 4 outputs.
std::string QuadrotorPolicyPath();

// A ready reflexd on free loopback ports. If it is still running at the end, it
// must stop cleanly, which is when a sanitizer reports what it found.
class Server {
 public:
  // `flags` come after the harness's own, and so override them.
  explicit Server(const std::vector<std::string>& flags,
                  const std::vector<std::string>& environment = {});
  ~Server();

  const std::string& address() const { return address_; }
  const std::string& metrics_address() const { return metrics_address_; }
  Process& process() { return process_; }
  std::string log() const { return process_.err(); }

  // The text of /metrics.
  std::string Metrics() const;
  // The sample written exactly as `series`, labels included.
  std::optional<double> Metric(const std::string& series) const;

 private:
  TempDir data_;
  Process process_;
  std::string address_;
  std::string metrics_address_;
};

}  // namespace reflexd
