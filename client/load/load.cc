#include "client/load/load.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <random>
#include <thread>

#include "absl/strings/str_format.h"
#include "absl/synchronization/mutex.h"
#include "client/cpp/transport.h"
#include "client/load/worker.h"
#include "reflex/v1/inference.grpc.pb.h"

namespace reflexd {
namespace {

using reflex::v1::Inference;
using std::chrono::nanoseconds;
using Seconds = std::chrono::duration<double>;

constexpr double kMaxSessions = 1e7;
constexpr double kMaxValues = 1 << 28;
constexpr double kMinRateHz = 0.001;
constexpr double kMaxRateHz = 1e5;
constexpr auto kMaxTime = std::chrono::hours(24 * 365);

nanoseconds Period(double rate_hz) {
  return nanoseconds(rate_hz > 0 ? std::llround(1e9 / rate_hz) : 0);
}

absl::Status CheckOptions(const LoadOptions& options) {
  const auto invalid = [](const std::string& message) {
    return absl::InvalidArgumentError(message);
  };
  const struct {
    const char* name;
    int value;
    int limit;
  } counts[] = {
      {"streams", options.streams, 100'000},
      {"sessions in a message", options.sessions_per_message, 1'000'000},
      {"connections", options.connections, 10'000},
      {"threads", options.threads, 256},
  };
  for (const auto& [name, value, limit] : counts) {
    if (value < 1 || value > limit) {
      return invalid(absl::StrFormat("the number of %s is %d; choose 1 to %d",
                                     name, value, limit));
    }
  }
  double row_size = 0;
  for (const LoadPort& port : options.inputs) {
    if (port.row_size < 1) return invalid("an input port has no values");
    row_size += static_cast<double>(port.row_size);
  }
  const double sessions = 1.0 * options.streams * options.sessions_per_message;
  if (sessions > kMaxSessions || sessions * row_size > kMaxValues) {
    return invalid(absl::StrFormat(
        "%.0f sessions of %.0f input values are too many (at most %.0f "
        "sessions and %.0f values); use fewer streams or sessions",
        sessions, row_size, kMaxSessions, kMaxValues));
  }
  if (options.duration.count() <= 0 || options.timeout.count() <= 0 ||
      options.warmup.count() < 0 ||
      std::max({options.duration, options.timeout, options.warmup}) >
          kMaxTime) {
    return invalid(
        "the duration and the timeout must be above zero, the warm-up at least "
        "zero, and each at most a year");
  }
  if (options.rate_hz == 0) {
    if (options.deadline.count() == 0) return absl::OkStatus();
    return invalid("a deadline needs a fixed rate");
  }
  if (!(options.rate_hz >= kMinRateHz && options.rate_hz <= kMaxRateHz)) {
    return invalid(absl::StrFormat("the rate is %g Hz; choose %g to %g",
                                   options.rate_hz, kMinRateHz, kMaxRateHz));
  }
  const nanoseconds period = Period(options.rate_hz);
  if (options.deadline.count() < 0 || options.deadline > period) {
    return invalid(absl::StrFormat(
        "the deadline must lie within the period of %g ms, because a robot "
        "needs each action before its next step; shorten it or lower the rate",
        Seconds(period).count() * 1e3));
  }
  return absl::OkStatus();
}

// Runs that share a server must not share sessions.
std::string NewRunId() {
  std::random_device device;
  return absl::StrFormat("%08x", device());
}

std::string SessionId(const std::string& run_id, int64_t number) {
  return absl::StrFormat("bench-%s-%d", run_id, number);
}

reflex::v1::EvaluateStepRequest FirstRequest(const LoadOptions& options,
                                             const std::string& run_id,
                                             int stream,
                                             std::mt19937_64& random) {
  const int64_t rows = options.sessions_per_message;
  reflex::v1::EvaluateStepRequest request;
  request.set_model(options.model);
  for (int64_t row = 0; row < rows; ++row) {
    request.add_sessions(SessionId(run_id, stream * rows + row));
  }
  std::uniform_real_distribution<float> observation(-1, 1);
  for (const LoadPort& port : options.inputs) {
    reflex::v1::Tensor& tensor = *request.add_inputs();
    tensor.set_name(port.name);
    for (int64_t i = 0; i < rows * port.row_size; ++i) {
      if (port.is_quaternion) {
        tensor.add_values(i % 4 == 0 ? 1 : 0);
      } else if (port.whole_numbers > 0) {
        tensor.add_values(static_cast<float>(random() % port.whole_numbers));
      } else {
        tensor.add_values(observation(random));
      }
    }
  }
  return request;
}

// Stream by stream, since each may be on a replica of its own.
absl::Status CloseSessions(const LoadOptions& options,
                           const std::string& run_id,
                           const client::Link& link) {
  Inference::Stub stub(link.channel());
  const int64_t rows = options.sessions_per_message;
  for (int stream = 0; stream < options.streams; ++stream) {
    reflex::v1::CloseSessionsRequest request;
    request.set_model(options.model);
    for (int64_t row = 0; row < rows; ++row) {
      request.add_sessions(SessionId(run_id, stream * rows + row));
    }
    grpc::ClientContext context;
    link.AddHeaders(request.sessions(0), context);
    context.set_deadline(client::DeadlineIn(options.timeout));
    reflex::v1::CloseSessionsResponse response;
    const grpc::Status status =
        stub.CloseSessions(&context, request, &response);
    if (status.error_code() == grpc::UNIMPLEMENTED) break;
    if (!status.ok()) return client::FromGrpc(status);
  }
  return absl::OkStatus();
}

LoadSchedule ScheduleFromNow(const LoadOptions& options) {
  LoadSchedule schedule;
  schedule.period = Period(options.rate_hz);
  schedule.deadline =
      options.deadline.count() > 0 ? options.deadline : schedule.period;
  // The first tick must not fall due while the threads are still starting.
  schedule.start = LoadSchedule::Clock::now() +
                   std::chrono::milliseconds(schedule.paced() ? 10 : 0);
  schedule.measured_from = schedule.start + options.warmup;
  schedule.end = schedule.measured_from + options.duration;
  schedule.give_up = schedule.end + options.timeout;
  return schedule;
}

}  // namespace

absl::StatusOr<LoadReport> RunLoad(const LoadOptions& options) {
  if (absl::Status status = CheckOptions(options); !status.ok()) return status;

  // Debian builds Abseil with this debugging aid on, and gRPC takes its mutexes
  // several times for each message.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  client::ClientOptions target = options.target;
  target.connect_timeout = options.timeout;
  if (options.unary) target.shared_memory = target.resend = false;
  std::vector<std::shared_ptr<client::Transport>> transports;
  for (int i = 0; i < std::min(options.connections, options.streams); ++i) {
    const auto transport = client::Transport::Open(target);
    if (!transport.ok()) return transport.status();
    transports.push_back(*transport);
  }
  std::deque<LoadWorker> workers;
  for (int i = 0; i < std::min(options.threads, options.streams); ++i) {
    workers.emplace_back(options);
  }
  const std::string run_id = NewRunId();
  std::mt19937_64 random(options.seed);
  for (int i = 0; i < options.streams; ++i) {
    workers[i % workers.size()].AddStream(
        i, transports[i % transports.size()],
        FirstRequest(options, run_id, i, random));
  }

  const LoadSchedule schedule = ScheduleFromNow(options);
  std::vector<std::thread> threads;
  for (LoadWorker& worker : workers) {
    threads.emplace_back([&worker, &schedule] { worker.Run(schedule); });
  }
  for (std::thread& thread : threads) thread.join();

  LoadReport report;
  for (const LoadWorker& worker : workers) worker.AddTo(report);
  report.messages_per_second =
      static_cast<double>(report.messages) / Seconds(options.duration).count();
  report.steps_per_second =
      report.messages_per_second * options.sessions_per_message;
  if (options.close_sessions) {
    const absl::Status status =
        CloseSessions(options, run_id, *transports.front()->link());
    if (!status.ok() && report.errors[status.code()].count++ == 0) {
      report.errors[status.code()].first_message =
          absl::StrFormat("closing the sessions: %s", status.message());
    }
  }
  return report;
}

}  // namespace reflexd
