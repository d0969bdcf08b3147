#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "client/load/histogram.h"
#include "examples/cartpole/cartpole.h"
#include "examples/cartpole/terminal.h"

namespace cartpole {

// All that there is to show of the run so far.
struct Scene {
  std::string address;
  bool forgetful = false;
  std::string news;  // Of the training, while there is any.
  int64_t steps = 0;
  CartPole cart;
  double force = 0;
  double recent_push = 0;  // Lingers, so that the eye catches it.
  reflexd::LatencyHistogram latency;
  std::deque<std::chrono::nanoseconds> recent_latency;

  void RecordLatency(std::chrono::nanoseconds time);
  double seconds() const { return static_cast<double>(steps) * kPeriod; }
};

// The live picture, for a terminal of `size`.
std::vector<std::string> DrawScene(const Scene& scene, Screen::Size size);

// The same as one plain line.
std::string StatusLine(const Scene& scene);

// "p50 81 us, p99 240 us".
std::string LatencyText(const Scene& scene);

}  // namespace cartpole
