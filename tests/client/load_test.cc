#include "client/load/load.h"

#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server_builder.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <set>
#include <thread>

#include "core/base/mutex.h"
#include "core/base/random.h"
#include "reflex/v1/inference.grpc.pb.h"
#include "tests/support/testing.h"

namespace reflexd {
namespace {

using reflex::v1::EvaluateStepRequest;
using reflex::v1::EvaluateStepResponse;
using std::chrono::milliseconds;
using std::chrono::nanoseconds;
using std::chrono::seconds;
using testing::ElementsAre;
using testing::IsEmpty;
using testing::Key;

TEST(LatencyHistogram, QuantilesAreWithinOnePercentOfSortedSamples) {
  Random random(7);
  std::vector<int64_t> samples;
  LatencyHistogram halves[2];
  for (int i = 0; i < 20'000; ++i) {
    samples.push_back(random.Below(int64_t{2} << random.Below(45)));
    halves[i % 2].Record(nanoseconds(samples.back()));
  }
  LatencyHistogram& all = halves[0];
  all.Merge(halves[1]);
  std::sort(samples.begin(), samples.end());
  EXPECT_EQ(all.count(), 20'000);
  EXPECT_EQ(all.max().count(), samples.back());
  for (int thousandths = 1; thousandths <= 1000; ++thousandths) {
    const int64_t exact = samples[thousandths * 20 - 1];
    const int64_t found = all.Quantile(thousandths / 1000.0).count();
    EXPECT_GE(found, exact) << thousandths;
    EXPECT_LE(found, exact + exact / 100) << thousandths;
  }
}

TEST(LatencyHistogram, HoldsNothingAndTheExtremes) {
  LatencyHistogram histogram;
  EXPECT_EQ(histogram.Quantile(0.5).count(), 0);
  histogram.Record(nanoseconds(-5));
  histogram.Record(nanoseconds::max());
  EXPECT_EQ(histogram.Quantile(0.5).count(), 0);
  EXPECT_EQ(histogram.Quantile(1), nanoseconds::max());
}

// Checks step numbers, and lets each test decide what else happens to a step.
// It has no CloseSessions.
class FakeServer : public reflex::v1::Inference::Service {
 public:
  using Hook = std::function<grpc::Status(grpc::ServerContext&, uint64_t step,
                                          EvaluateStepResponse&)>;

  explicit FakeServer(Hook hook = nullptr) : hook_(std::move(hook)) {
    grpc::ServerBuilder builder;
    builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(),
                             &port_);
    builder.RegisterService(this);
    server_ = builder.BuildAndStart();
  }
  ~FakeServer() override { Stop(); }

  void Stop() { server_->Shutdown(std::chrono::system_clock::now()); }

  LoadOptions Options(bool unary) const {
    return {.target = {.server = "127.0.0.1:" + std::to_string(port_),
                       .resend = false},
            .model = "m",
            .inputs = {{"input", 3}},
            .unary = unary,
            .warmup = seconds(0),
            .duration = milliseconds(400),
            .timeout = seconds(30)};
  }
  size_t sessions() {
    const MutexLock lock(mutex_);
    return next_step_.size();
  }
  size_t connections() {
    const MutexLock lock(mutex_);
    return peers_.size();
  }

  grpc::Status EvaluateStep(grpc::ServerContext* context,
                            const EvaluateStepRequest* request,
                            EvaluateStepResponse* response) override {
    if (hook_ != nullptr) {
      grpc::Status status = hook_(*context, request->steps(0), *response);
      if (!status.ok() || response->has_error()) return status;
    }
    const MutexLock lock(mutex_);
    peers_.insert(context->peer());
    EXPECT_EQ(request->inputs(0).values_size(), 3 * request->sessions_size());
    for (int i = 0; i < request->sessions_size(); ++i) {
      EXPECT_EQ(request->steps(i), next_step_[request->sessions(i)]++);
    }
    return grpc::Status::OK;
  }

  grpc::Status StreamSteps(
      grpc::ServerContext* context,
      grpc::ServerReaderWriter<EvaluateStepResponse, EvaluateStepRequest>*
          stream) override {
    for (EvaluateStepRequest request; stream->Read(&request);) {
      EvaluateStepResponse response;
      grpc::Status status = EvaluateStep(context, &request, &response);
      if (!status.ok()) return status;
      stream->Write(response);
    }
    return grpc::Status::OK;
  }

 private:
  const Hook hook_;
  int port_ = 0;
  Mutex mutex_;
  std::map<std::string, uint64_t> next_step_ ABSL_GUARDED_BY(mutex_);
  std::set<std::string> peers_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<grpc::Server> server_;
};

class LoadTest : public testing::TestWithParam<bool> {};
INSTANTIATE_TEST_SUITE_P(Calls, LoadTest, testing::Bool(),
                         [](const auto& info) {
                           return info.param ? "Unary" : "Stream";
                         });

TEST_P(LoadTest, StepsFreshSessionsInOrderOverSeparateConnections) {
  FakeServer server;
  LoadOptions options = server.Options(GetParam());
  options.streams = 5;
  options.sessions_per_message = 4;
  options.connections = 3;
  options.threads = 2;
  const LoadReport report = Must(RunLoad(options));
  EXPECT_THAT(report.errors, IsEmpty());
  EXPECT_GE(report.latency.count(), std::max<int64_t>(report.messages, 5));
  EXPECT_DOUBLE_EQ(report.steps_per_second, report.messages * 4 / 0.4);
  EXPECT_EQ(report.ticks, 0);
  EXPECT_EQ(server.sessions(), 20);
  EXPECT_EQ(server.connections(), 3);
  Must(RunLoad(options));
  EXPECT_EQ(server.sessions(), 40);
}

TEST_P(LoadTest, AStallMissesEveryTickThatItCovers) {
  FakeServer server([](auto&, uint64_t step, auto&) {
    if (step == 0) std::this_thread::sleep_for(milliseconds(205));
    return grpc::Status::OK;
  });
  LoadOptions options = server.Options(GetParam());
  options.rate_hz = 100;
  const LoadReport report = Must(RunLoad(options));
  EXPECT_THAT(report.errors, IsEmpty());
  EXPECT_EQ(report.ticks, 40);
  EXPECT_GE(report.missed_deadlines, 21);
  EXPECT_LE(report.messages, 20);
  // One slow reply is a quarter of the ticks waiting 100 ms or more.
  EXPECT_GE(report.latency.Quantile(0.75), milliseconds(100));
}

TEST_P(LoadTest, TimelyRepliesAreNotMissedAndTheWarmUpIsLeftOut) {
  FakeServer server;
  LoadOptions options = server.Options(GetParam());
  options.rate_hz = 0.01;  // One tick, with a deadline that no machine misses.
  LoadReport report = Must(RunLoad(options));
  EXPECT_EQ(report.ticks, 1);
  EXPECT_EQ(report.messages, 1);
  EXPECT_EQ(report.missed_deadlines, 0);

  options.deadline = nanoseconds(1);
  EXPECT_EQ(Must(RunLoad(options)).missed_deadlines, 1);

  options.warmup = milliseconds(1);
  report = Must(RunLoad(options));
  EXPECT_EQ(report.ticks, 0);
  EXPECT_EQ(report.latency.count(), 0);
}

TEST_P(LoadTest, GivesUpOnAServerThatNeverReplies) {
  FakeServer server([](grpc::ServerContext& context, auto, auto&) {
    while (!context.IsCancelled()) std::this_thread::sleep_for(milliseconds(5));
    return grpc::Status::CANCELLED;
  });
  for (const double rate_hz : {0, 50}) {
    LoadOptions options = server.Options(GetParam());
    options.streams = 2;
    options.rate_hz = rate_hz;
    options.timeout = seconds(3);  // Connecting must fit into it too.
    options.close_sessions = false;
    LoadReport report = Must(RunLoad(options));
    EXPECT_THAT(report.errors,
                ElementsAre(Key(absl::StatusCode::kDeadlineExceeded)));
    EXPECT_EQ(report.errors[absl::StatusCode::kDeadlineExceeded].count, 2);
    EXPECT_EQ(report.messages, 0);
    EXPECT_EQ(report.missed_deadlines, rate_hz > 0 ? 40 : 0);
  }
}

TEST_P(LoadTest, EndsEarlyWhenTheServerGoesAway) {
  FakeServer server([](auto&, uint64_t step, auto&) {
    return step < 2 ? grpc::Status::OK : grpc::Status(grpc::UNAVAILABLE, "bye");
  });
  for (const double rate_hz : {0, 50}) {
    LoadOptions options = server.Options(GetParam());
    options.streams = 3;
    options.rate_hz = rate_hz;
    options.duration = std::chrono::hours(1);
    LoadReport report = Must(RunLoad(options));
    EXPECT_EQ(report.messages, 6);
    EXPECT_EQ(report.errors[absl::StatusCode::kUnavailable].count, 3);
    EXPECT_THAT(report.errors[absl::StatusCode::kUnavailable].first_message,
                testing::HasSubstr("bye"));
  }
  server.Stop();
  EXPECT_TRUE(IsError(RunLoad(server.Options(GetParam())).status(),
                      absl::StatusCode::kUnavailable, {"cannot connect"}));
}

TEST(Load, CountsRefusalsOnAStreamAsErrors) {
  FakeServer server([](auto&, auto, EvaluateStepResponse& response) {
    response.mutable_error()->set_code(grpc::RESOURCE_EXHAUSTED);
    return grpc::Status::OK;
  });
  const LoadReport report = Must(RunLoad(server.Options(false)));
  EXPECT_EQ(report.messages, 0);
  EXPECT_EQ(report.latency.count(), 0);
  EXPECT_THAT(report.errors,
              ElementsAre(Key(absl::StatusCode::kResourceExhausted)));
}

TEST(Load, RefusesBadOptions) {
  EXPECT_TRUE(IsInvalid(RunLoad({.streams = 0}), {"streams"}));
  EXPECT_TRUE(
      IsInvalid(RunLoad({.streams = 100'000, .sessions_per_message = 1000}),
                {"too many"}));
  EXPECT_TRUE(IsInvalid(RunLoad({.duration = seconds(0)}), {"duration"}));
  EXPECT_TRUE(IsInvalid(RunLoad({.rate_hz = NAN}), {"rate"}));
  EXPECT_TRUE(IsInvalid(RunLoad({.deadline = seconds(1)}), {"fixed rate"}));
  EXPECT_TRUE(
      IsInvalid(RunLoad({.rate_hz = 50, .deadline = seconds(1)}), {"20 ms"}));
}

}  // namespace
}  // namespace reflexd
