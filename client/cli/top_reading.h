#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "client/cli/connection.h"

namespace reflexd::cli {

// What a server holds and has counted, at one moment. Rates come from two.
struct TopReading {
  struct Model {
    reflex::v1::ModelInfo info;
    // Its first page, and when that was read.
    reflex::v1::ListSessionsResponse sessions;
    std::chrono::steady_clock::time_point sessions_time;
    // By version.
    std::map<uint64_t, reflex::v1::VersionOutcomes> outcomes;
    std::map<uint64_t, double> drift;
  };

  // Reads one model, or all if `model` is empty. Outcomes cover the last
  // `window`.
  static absl::StatusOr<TopReading> Take(const Connection& server,
                                         const std::string& model,
                                         std::chrono::nanoseconds window);

  std::chrono::steady_clock::time_point time;  // Of `metrics`.
  reflex::v1::GetMetricsResponse metrics;
  std::map<std::string, Model> models;
  // The running jobs that learn from rewards.
  std::vector<reflex::v1::Job> learning;
  // What could not be read, although the rest could.
  std::vector<std::string> notices;
};

}  // namespace reflexd::cli
