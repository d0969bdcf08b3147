// Times one robot's steps: through the C++ client, or with ONNX Runtime in this
// process if "onnx" names a file. It takes its options as one JSON object, and
// prints its report as another.

#include <sys/prctl.h>

#include <ctime>
#include <functional>
#include <iostream>
#include <nlohmann/json.hpp>
#include <random>
#include <thread>

#include "client/load/histogram.h"
#include "reflexd/session.h"
#include "tests/bench/peers/onnx_policy.h"

namespace {

using Json = nlohmann::json;
using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;
// Returns whether the robot got an action.
using Step = std::function<bool()>;

Json Measure(const Json& asked, const Step& step) {
  prctl(PR_SET_TIMERSLACK, 1);
  const double hz = asked.value("hz", 0.0);
  const auto time_of = [](double seconds) {
    return std::chrono::duration_cast<Clock::duration>(Seconds(seconds));
  };
  const Clock::time_point start = Clock::now();
  const Clock::time_point from = start + time_of(asked.value("warmup", 0.1));
  const Clock::time_point end = from + time_of(asked.value("seconds", 0.4));
  reflexd::LatencyHistogram times;
  int64_t missed = 0;
  int64_t ticks = 0;
  const std::clock_t cpu_before = std::clock();
  for (Clock::time_point now = start; now < end; ++ticks) {
    if (hz > 0) {
      std::this_thread::sleep_until(start + time_of(ticks / hz));
      now = Clock::now();
    }
    const bool answered = step();
    const Clock::time_point began = std::exchange(now, Clock::now());
    if (began < from) continue;
    times.Record(now - began);
    if (!answered) ++missed;
  }
  const auto microseconds = [&](double fraction) {
    return Seconds(times.Quantile(fraction)).count() * 1e6;
  };
  return {{"p50", microseconds(0.5)},
          {"p99", microseconds(0.99)},
          {"mean", Seconds(end - from).count() * 1e6 / times.count()},
          {"steps", times.count()},
          {"missed", missed},
          {"cpu", static_cast<double>(std::clock() - cpu_before) /
                      CLOCKS_PER_SEC / Seconds(end - start).count()}};
}

Json InProcess(const Json& asked, const std::vector<float>& input) {
  reflexd::OnnxPolicy policy(asked.at("onnx"));
  std::vector<float> action(policy.output_size());
  std::vector<float> even(policy.state_size());
  std::vector<float> odd(policy.state_size());
  std::array bindings = {
      policy.Bind(1, input.data(), even.data(), action.data(), odd.data()),
      policy.Bind(1, input.data(), odd.data(), action.data(), even.data())};
  size_t steps = 0;
  return Measure(asked, [&] {
    policy.Run(bindings[steps++ % 2]);
    return true;
  });
}

Json Served(const Json& asked, const std::vector<float>& input) {
  namespace client = reflexd::client;
  const client::Client connection =
      client::Client::Connect(
          {.server = asked.at("server"),
           .connect_timeout = std::chrono::seconds(30),
           .shared_memory = asked.value("shared_memory", true),
           .resend = asked.value("resend", true)})
          .value();
  client::Session session(
      connection, "m", std::to_string(std::random_device()()),
      {.timeout = std::chrono::milliseconds(asked.value("timeout_ms", 5000))});
  // A model with several inputs has "ports": the width of each, by its name.
  std::vector<client::Input> ports;
  const Json widths = asked.value("ports", Json::object());
  for (const auto& [name, width] : widths.items()) {
    ports.push_back({name, absl::MakeSpan(input).first(width.get<size_t>())});
  }
  Json report = Measure(asked, [&] {
    return (ports.empty() ? session.Step(input) : session.StepInputs(ports))
        .ok();
  });
  report["shared_memory"] = session.uses_shared_memory();
  session.Close().IgnoreError();
  return report;
}

}  // namespace

int main(int argc, char** argv) {
  const Json asked = Json::parse(argc == 2 ? argv[1] : "");
  const std::vector<float> input(asked.at("inputs").get<size_t>(), 0.5F);
  std::cout << (asked.contains("onnx") ? InProcess(asked, input)
                                       : Served(asked, input));
}
