// The load generator of `reflexctl bench`, for servers that have no GetModel.
// It takes its options as one JSON object, and prints its report as another.

#include "client/load/load.h"

#include <iostream>
#include <nlohmann/json.hpp>

namespace {

using Json = nlohmann::json;

std::chrono::nanoseconds TimeOf(double seconds) {
  return std::chrono::nanoseconds(std::llround(seconds * 1e9));
}

double Microseconds(const reflexd::LatencyHistogram& times, double fraction) {
  if (times.count() == 0) return 0;
  return std::chrono::duration<double, std::micro>(times.Quantile(fraction))
      .count();
}

}  // namespace

int main(int argc, char** argv) {
  const Json asked = Json::parse(argc == 2 ? argv[1] : "");
  const auto report = reflexd::RunLoad(
      {.target = {.server = asked.at("server"),
                  .shared_memory = asked.value("shared_memory", true)},
       .model = "m",
       .inputs = {{"input", asked.at("inputs")}},
       .streams = asked.value("streams", 1),
       .sessions_per_message = asked.value("rows", 1),
       .connections = asked.value("connections", 1),
       .warmup = TimeOf(asked.value("warmup", 0.1)),
       .duration = TimeOf(asked.value("seconds", 0.4)),
       .rate_hz = asked.value("hz", 0.0),
       .send_deadline = asked.value("send_deadline", false),
       .count_bytes = asked.value("count_bytes", false),
       .close_sessions = asked.value("close_sessions", false)});
  if (!report.ok()) {
    std::cerr << report.status() << '\n';
    return 1;
  }
  Json errors = Json::object();
  for (const auto& [code, seen] : report->errors)
    errors[absl::StatusCodeToString(code)] = seen.count;
  std::cout << Json{
      {"rate", report->steps_per_second},
      {"messages", report->messages},
      {"reply_bytes", report->reply_bytes},
      {"p50", Microseconds(report->latency, 0.5)},
      {"p99", Microseconds(report->latency, 0.99)},
      {"refusal_p50", Microseconds(report->refusal_latency, 0.5)},
      {"refusal_p99", Microseconds(report->refusal_latency, 0.99)},
      {"refused", report->refusal_latency.count()},
      {"ticks", report->ticks},
      {"missed", report->missed_deadlines},
      {"errors", errors}};
}
