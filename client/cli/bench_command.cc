#include <nlohmann/json.hpp>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "client/cli/connection.h"
#include "client/cli/output.h"
#include "client/load/load.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/graph/tensor.h"

namespace reflexd::cli {
namespace {

constexpr struct {
  const char* label;
  const char* key;
  double fraction;
} kQuantiles[] = {
    {"p50", "p50", 0.5},
    {"p99", "p99", 0.99},
    {"p99.9", "p999", 0.999},
    {"max", "max", 1},
};

std::string QuantilesText(const LatencyHistogram& histogram) {
  if (histogram.count() == 0) return "nothing was measured";
  std::string text;
  for (const auto& quantile : kQuantiles) {
    absl::StrAppend(&text, text.empty() ? "" : ", ", quantile.label, " ",
                    TimeText(histogram.Quantile(quantile.fraction)));
  }
  return text;
}

Json QuantilesInMicroseconds(const LatencyHistogram& histogram) {
  if (histogram.count() == 0) return nullptr;
  Json json;
  for (const auto& quantile : kQuantiles) {
    json[quantile.key] = std::chrono::duration<double, std::micro>(
                             histogram.Quantile(quantile.fraction))
                             .count();
  }
  return json;
}

class BenchCommand : public Command {
 public:
  void Declare(Arguments& arguments) override {
    arguments.ModelName(options_.model);
    arguments.Integer("--streams", "Messages in flight", options_.streams);
    arguments.Integer("--sessions", "Robots in each message",
                      options_.sessions_per_message);
    arguments.Integer("--connections", "TCP connections", options_.connections);
    arguments.Integer("--threads", "Client threads", options_.threads);
    arguments.Flag("--unary", "Call EvaluateStep instead of StreamSteps",
                   options_.unary);
    arguments.Value(
        "--transport", "KIND",
        "auto, which is shared memory on unix:PATH, or grpc",
        Arguments::Count::kOptional, [this](const std::string& text) {
          forces_grpc_ = text == "grpc";
          return forces_grpc_ || text == "auto"
                     ? absl::OkStatus()
                     : Invalid("%s is neither auto nor grpc", Quote(text));
        });
    arguments.Duration("--spin", "How long to poll shared memory for a reply",
                       spin_);
    arguments.Duration("--duration", "How long to measure", options_.duration);
    arguments.Duration("--warmup", "How long to run first", options_.warmup);
    arguments.Value(
        "--rate", "HZ",
        "Send this often on each stream, and count missed deadlines",
        Arguments::Count::kOptional, [this](const std::string& text) {
          return absl::SimpleAtod(text, &options_.rate_hz)
                     ? absl::OkStatus()
                     : Invalid("%s is not a number", Quote(text));
        });
    arguments.Duration("--deadline",
                       "From a tick to its reply (default: one period)",
                       options_.deadline);
    arguments.Flag("--keep-sessions", "Leave the sessions open at the end",
                   keep_sessions_);
  }

  absl::Status Run(const Settings& settings) override {
    ASSIGN_OR_RETURN(const Connection server, Connection::Open(settings));
    ASSIGN_OR_RETURN(const auto model, server.GetModel(options_.model));
    const auto quaternion = model.metadata().find("reflexd.quaternion");
    for (const reflex::v1::PortInfo& port : model.inputs()) {
      ASSIGN_OR_RETURN(const int64_t size,
                       CheckedElementCount(port.shape(), INT32_MAX));
      options_.inputs.push_back(
          {port.name(), size,
           port.has_whole_numbers() ? port.whole_numbers().highest() + 1 : 0});
      options_.inputs.back().is_quaternion =
          quaternion != model.metadata().end() &&
          quaternion->second == port.name();
    }
    options_.target = settings.connection;
    options_.target.shared_memory = !forces_grpc_;
    options_.target.spin = spin_;
    options_.timeout = settings.timeout;
    options_.close_sessions = !keep_sessions_;
    ASSIGN_OR_RETURN(const LoadReport report, RunLoad(options_));
    if (settings.json) {
      PrintJson(ReportJson(report));
    } else {
      PrintTable(ReportTable(report));
    }
    if (report.errors.empty()) return absl::OkStatus();
    const auto& [code, errors] = *report.errors.begin();
    return {code, absl::StrCat("the run had errors: ", errors.first_message)};
  }

 private:
  std::string TransportText(const LoadReport& report) const {
    const int shared = report.shared_memory_streams;
    if (shared == 0) return "grpc";
    if (shared == options_.streams) return "shared memory";
    return absl::StrFormat("shared memory for %d streams, and grpc", shared);
  }

  Table ReportTable(const LoadReport& report) const {
    Table table = {
        {"Load",
         absl::StrFormat("%d x %d sessions, %s, for %s", options_.streams,
                         options_.sessions_per_message,
                         options_.unary ? "unary" : "streamed",
                         TimeText(options_.duration))},
        {"Transport", TransportText(report)},
        {"Rate",
         absl::StrFormat("%.0f messages/s, %.0f robot steps/s",
                         report.messages_per_second, report.steps_per_second)},
        {"Latency", QuantilesText(report.latency)},
    };
    if (options_.rate_hz > 0) {
      table.push_back({"Send lag", QuantilesText(report.send_lag)});
      table.push_back(
          {"Deadlines",
           absl::StrFormat("%d of %d missed at %g Hz", report.missed_deadlines,
                           report.ticks, options_.rate_hz)});
    }
    if (report.errors.empty()) table.push_back({"Errors", "none"});
    for (const auto& [code, errors] : report.errors) {
      table.push_back(
          {"Errors", absl::StrFormat("%d %s, the first: %s", errors.count,
                                     absl::StatusCodeToString(code),
                                     errors.first_message)});
    }
    return table;
  }

  Json ReportJson(const LoadReport& report) const {
    Json json = {
        {"transport", TransportText(report)},
        {"messages", report.messages},
        {"messages_per_second", report.messages_per_second},
        {"steps_per_second", report.steps_per_second},
        {"latency_us", QuantilesInMicroseconds(report.latency)},
    };
    if (options_.rate_hz > 0) {
      json["send_lag_us"] = QuantilesInMicroseconds(report.send_lag);
      json["ticks"] = report.ticks;
      json["missed_deadlines"] = report.missed_deadlines;
    }
    json["errors"] = Json::object();
    for (const auto& [code, errors] : report.errors) {
      json["errors"][absl::StatusCodeToString(code)] = {
          {"count", errors.count}, {"first_message", errors.first_message}};
    }
    return json;
  }

  LoadOptions options_;
  bool forces_grpc_ = false;
  std::chrono::nanoseconds spin_ = client::ClientOptions().spin;
  bool keep_sessions_ = false;
};

}  // namespace

std::unique_ptr<Command> NewBenchCommand() {
  return std::make_unique<BenchCommand>();
}

}  // namespace reflexd::cli
