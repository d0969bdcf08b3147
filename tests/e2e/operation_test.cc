// Starting, watching and stopping a real server.

#include <csignal>
#include <nlohmann/json.hpp>

#include "absl/strings/str_split.h"
#include "grpc/health/v1/health.pb.h"
#include "grpc/reflection/v1/reflection.pb.h"
#include "tests/e2e/client.h"
#include "tests/e2e/harness.h"
#include "tests/support/corpus.h"

namespace reflexd {
namespace {

using absl::StatusCode;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using HealthReply = grpc::health::v1::HealthCheckResponse;

const std::vector<float> kObservation(22, 0.5F);

std::vector<std::string> WithPolicy(std::vector<std::string> flags = {}) {
  flags.insert(flags.end(), {"--model", "q=" + QuadrotorPolicyPath()});
  return flags;
}

Finished StartAndFail(const std::vector<std::string>& flags) {
  const TempDir data;
  Command command{{ProgramPath("reflexd"), "--listen", "127.0.0.1:0",
                   "--metrics-listen", "off", "--data-dir", data.path()}};
  command.arguments.insert(command.arguments.end(), flags.begin(), flags.end());
  return RunCommand(command);
}

TEST(StartUp, APortInUseIsAnError) {
  const Server first({});
  const std::string port = first.address().substr(first.address().find(':'));
  for (const auto& [flag, address] :
       {std::pair{"--listen", first.address()},
        {"--listen", "localhost" + port},
        {"--metrics-listen", first.metrics_address()}}) {
    const Finished second = StartAndFail({flag, address});
    EXPECT_EQ(second.exit_code, 1);
    EXPECT_THAT(second.err, AllOf(HasSubstr(flag), HasSubstr(address),
                                  HasSubstr("already in use")));
  }
}

TEST(StartUp, ABadFileIsNamedWithItsCause) {
  const TempDir files;
  const std::pair<std::string, std::string> cases[] = {
      {files.Write("nothing.h5", ""), "empty"},
      {files.Write(
           "pointer.h5",
           "version https://git-lfs.github.com/spec/v1\noid sha256:0\n"),
       "LFS"},
      {files.Write("model.pkl", "\x80\x04\x95 and so on."), "pickle"},
      {files.Write("cut.h5", "\x89HDF\r\n\x1a\n" + std::string(200, '\0')),
       "HDF5"},
      {files.Write("layer.json",
                   R"({"inputs": [{"name": "x", "shape": [2]}], "seed": 1,
                       "layers": [{"name": "odd", "type": "capsule"}]})"),
       "'capsule'"},
      {files.path() + "/absent", "No such file"},
      {files.path(), "directory"}};
  for (const auto& [file, cause] : cases) {
    const Finished outcome = StartAndFail({"--model", "m=" + file});
    EXPECT_EQ(outcome.exit_code, 1);
    EXPECT_THAT(outcome.err, AllOf(HasSubstr(file), HasSubstr(cause)));
  }
}

TEST(StartUp, ABadFlagIsNamed) {
  const Finished outcome = StartAndFail({"--session-ttl", "10"});
  EXPECT_EQ(outcome.exit_code, 2);
  EXPECT_THAT(outcome.err, AllOf(HasSubstr("--session-ttl"), HasSubstr("10m")));
  EXPECT_THAT(StartAndFail({"--help"}).out, HasSubstr("--max-sessions"));
}

TEST(StartUp, TheEnvironmentSetsModelsAndLimits) {
  Server server({}, {"REFLEXD_MODEL=a=" + QuadrotorPolicyPath() +
                         ";b=" + QuadrotorPolicyPath(),
                     "REFLEXD_MODEL_OPTION=b:require-steps=true",
                     "REFLEXD_MAX_SESSIONS=1"});
  const TestClient client(server.address());
  EXPECT_OK(client.Step(StepRequestFor("a", {"r"}, kObservation, {0})));
  EXPECT_TRUE(IsInvalid(client.Step(StepRequestFor("b", {"r"}, kObservation)),
                        {"numbered"}));
  EXPECT_TRUE(IsError(
      client.Step(StepRequestFor("b", {"r"}, kObservation, {0})).status(),
      StatusCode::kResourceExhausted, {"--max-sessions"}));
}

TEST(Shutdown, ReadinessFailsAtOnceAndStepsGoOnThroughTheDrain) {
  Server server(WithPolicy({"--drain", "1h"}));
  const TestClient client(server.address());
  EXPECT_EQ(Must(client.Health()), "SERVING");
  EXPECT_EQ(Must(client.Health("reflex.v1.Inference")), "SERVING");
  EXPECT_TRUE(IsError(client.Health("other").status(), StatusCode::kNotFound));
  const auto watch = client.Open("grpc.health.v1.Health/Watch");
  HealthReply news;
  watch->Write(grpc::health::v1::HealthCheckRequest());
  ASSERT_TRUE(watch->Read(news));
  EXPECT_EQ(news.status(), HealthReply::SERVING);
  const auto stream = client.OpenSteps();

  server.process().Signal(SIGTERM);
  ASSERT_TRUE(watch->Read(news));
  EXPECT_EQ(news.status(), HealthReply::NOT_SERVING);
  EXPECT_EQ(Must(client.Health()), "NOT_SERVING");
  EXPECT_EQ(Must(client.Health("liveness")), "SERVING");
  EXPECT_THAT(
      Exchange(*stream, StepRequestFor("q", {"a"}, kObservation, {0})).steps(),
      ElementsAre(0));

  server.process().Signal(SIGTERM);  // Cuts the drain short.
  EXPECT_EQ(server.process().Wait(), 0);
  EXPECT_TRUE(IsError(stream->Finish(), StatusCode::kUnavailable));
}

TEST(Shutdown, NeitherIdleStreamsNorALongEvaluationHoldItUp) {
  const TempDir files;
  // Tens of minutes of work, so waiting for it would fail the test.
  const std::string slow = files.Write("slow.json", R"({
      "inputs": [{"name": "x", "shape": [1]}], "seed": 1,
      "layers": [{"type": "gru", "hidden": 1500}, {"type": "dense", "out": 1}]})");
  Server server(WithPolicy(
      {"--drain", "10ms", "--device", "cpu", "--model", "slow=" + slow}));
  const TestClient client(server.address());
  const auto evaluation = client.Open("reflex.v1.Inference/Evaluate");
  evaluation->Write(EvaluateRequestFor("slow", {4'000'000, 1, 1},
                                       std::vector<float>(4'000'000, 1)));
  const auto stream = client.OpenSteps();
  Exchange(*stream, StepRequestFor("q", {"a"}, kObservation));
  server.process().Signal(SIGTERM);
  EXPECT_EQ(server.process().Wait(), 0);
  EXPECT_FALSE(evaluation->Finish().ok());
}

TEST(Observing, IdleSessionsExpire) {
  Server server(WithPolicy({"--session-ttl", "50ms"}));
  const TestClient client(server.address());
  ASSERT_OK(client.Step(StepRequestFor("q", {"a"}, kObservation, {0})));
  Await("the session to expire", [&] {
    return server.Metric("reflexd_sessions_expired_total{model=\"q\"}") == 1;
  });
  EXPECT_EQ(server.Metric("reflexd_sessions_open{model=\"q\"}"), 0);
  EXPECT_TRUE(IsError(
      client.Step(StepRequestFor("q", {"a"}, kObservation, {1})).status(),
      StatusCode::kNotFound, {"expired"}));
}

TEST(Observing, MetricsCountCallsStepsAndRetries) {
  Server server(WithPolicy());
  const TestClient client(server.address());
  const auto request = StepRequestFor("q", {"a", "b", "c"},
                                      std::vector<float>(66, 1), {0, 0, 0});
  ASSERT_OK(client.Step(request));
  const auto stream = client.OpenSteps();
  Exchange(*stream, request);
  Exchange(*stream, StepRequestFor("no\"such\nmodel", {"a"}, kObservation));

  const std::string unary =
      R"(service="reflex.v1.Inference",method="EvaluateStep")";
  const std::string streamed =
      R"(service="reflex.v1.Inference",method="StreamSteps")";
  const std::pair<std::string, double> expected[] = {
      {"reflexd_requests_total{" + unary + ",code=\"OK\"}", 1},
      {"reflexd_requests_total{" + streamed + ",code=\"OK\"}", 1},
      {"reflexd_requests_total{" + streamed + ",code=\"NOT_FOUND\"}", 1},
      {"reflexd_request_duration_seconds_count{" + streamed + "}", 2},
      {"reflexd_streams_open{" + streamed + "}", 1},
      {R"(reflexd_steps_total{model="q"})", 3},
      {R"(reflexd_step_retries_total{model="q"})", 3},
      {R"(reflexd_sessions_open{model="q"})", 3},
      {R"(reflexd_version_sessions{model="q",version="1"})", 3},
      {R"(reflexd_queue_duration_seconds_count{model="q"})", 2},
      {R"(reflexd_batch_rows_bucket{model="q",le="2"})", 0},
      {R"(reflexd_batch_rows_bucket{model="q",le="4"})", 1},
      {R"(reflexd_batch_rows_sum{model="q"})", 3}};
  for (const auto& [series, value] : expected) {
    EXPECT_EQ(server.Metric(series), value) << series;
  }
  EXPECT_THAT(server.Metrics(), testing::Not(HasSubstr("such")));
}

TEST(Observing, EveryLogLineIsJsonWhateverClientsSend) {
  Server server(WithPolicy({"--log-level", "debug"}));
  const TestClient client(server.address());
  EXPECT_FALSE(client.Step(StepRequestFor("a\"b\\\n{}%v", {"a"}, {})).ok());
  server.process().Signal(SIGINT);
  ASSERT_EQ(server.process().Wait(), 0);
  std::vector<std::string> events;
  const std::vector<std::string> lines =
      absl::StrSplit(server.log(), '\n', absl::SkipEmpty());
  for (const std::string& line : lines) {
    const auto entry = nlohmann::json::parse(line);
    EXPECT_TRUE(entry.contains("time") && entry.contains("level")) << line;
    events.push_back(entry.at("event"));
  }
  EXPECT_THAT(events, testing::IsSupersetOf({"model_loaded", "ready",
                                             "call_refused", "stopped"}));
}

TEST(Observing, ModelsAreDescribedAndSessionsPaged) {
  Server server(WithPolicy({"--model", "b=" + QuadrotorPolicyPath()}));
  const TestClient client(server.address());
  std::vector<std::string> ids(25);
  for (size_t i = 0; i < ids.size(); ++i) ids[i] = std::to_string(i);
  ASSERT_OK(client.Step(StepRequestFor("q", ids, std::vector<float>(25 * 22),
                                       std::vector<uint64_t>(25))));
  ASSERT_OK(client.Step(StepRequestFor("q", ids, std::vector<float>(25 * 22))));

  const api::ModelInfo info = Must(client.GetModel("q"));
  EXPECT_EQ(info.sessions(), 25);
  EXPECT_EQ(info.format(), "json");
  EXPECT_THAT(info.inputs(0).shape(), ElementsAre(22));
  EXPECT_THAT(info.states(0).shape(), ElementsAre(16));
  EXPECT_EQ(info.parameter_count(), 23 * 16 + 2 * 17 * 48 + 17 * 4);
  EXPECT_EQ(info.layers(2).type(), "gru");
  EXPECT_EQ(info.layers(2).options().at("hidden"), "16");
  EXPECT_GT(info.placement().memory_bytes(), 4 * info.parameter_count());
  EXPECT_TRUE(IsError(client.GetModel("q", 2).status(), StatusCode::kNotFound));
  EXPECT_TRUE(
      IsError(client.GetModel("c").status(), StatusCode::kNotFound, {"b, q"}));
  EXPECT_EQ(Must(client.Unary<api::ListModelsResponse>(
                     "reflex.v1.Models/ListModels", api::ListModelsRequest()))
                .models(0)
                .name(),
            "b");

  api::ListSessionsRequest request;
  request.set_model("q");
  request.set_page_size(10);
  const auto list = [&] {
    return client.Unary<api::ListSessionsResponse>(
        "reflex.v1.Models/ListSessions", request);
  };
  std::vector<std::string> listed;
  int pages = 0;
  do {
    const auto page = Must(list());
    for (const api::SessionInfo& session : page.sessions()) {
      listed.push_back(session.session());
      EXPECT_EQ(session.step(), 1);
      EXPECT_EQ(session.version(), 1);
      EXPECT_GT(session.idle().seconds() + session.idle().nanos(), 0);
    }
    request.set_page_token(page.next_page_token());
    ++pages;
  } while (!request.page_token().empty());
  EXPECT_EQ(pages, 3);
  EXPECT_THAT(listed, testing::UnorderedElementsAreArray(ids));
  request.set_page_token("-1");
  EXPECT_TRUE(IsInvalid(list(), {"page token"}));
}

TEST(Reflection, AnswersUnderBothNames) {
  const Server server({});
  const TestClient client(server.address());
  for (const std::string package : {"v1", "v1alpha"}) {
    const auto call = client.Open("grpc.reflection." + package +
                                  ".ServerReflection/ServerReflectionInfo");
    grpc::reflection::v1::ServerReflectionRequest request;
    grpc::reflection::v1::ServerReflectionResponse response;
    request.set_file_containing_symbol("reflex.v1.Inference.StreamSteps");
    ASSERT_TRUE(call->Write(request) && call->Read(response));
    EXPECT_THAT(
        response.file_descriptor_response().file_descriptor_proto(),
        ElementsAre(HasSubstr("inference.proto"), HasSubstr("duration.proto"),
                    HasSubstr("tensor.proto")));
    request.set_file_by_filename("absent.proto");
    ASSERT_TRUE(call->Write(request) && call->Read(response));
    EXPECT_EQ(response.error_response().error_code(), 5);
  }
}

TEST(Grpcurl, ListsDescribesAndStepsRaptorWithoutProtoFiles) {
  SKIP_WITHOUT_CORPUS();
  SKIP_WITHOUT_GRPCURL();
  const CorpusCase raptor = ReadRltoolsCase("raptor");
  const Server server({"--model", "hover=" + raptor.model_path});
  const auto grpcurl = [&](const std::string& data, const std::string& what) {
    return RunCommand(
        {{GrpcurlPath(), "-plaintext", "-d", data, server.address(), what}});
  };
  EXPECT_THAT(
      grpcurl("", "list").out,
      AllOf(HasSubstr("reflex.v1.Inference\n"), HasSubstr("reflex.v1.Models\n"),
            HasSubstr("grpc.health.v1.Health\n")));
  EXPECT_THAT(grpcurl("", "describe").out, HasSubstr("rpc StreamSteps"));
  EXPECT_THAT(grpcurl("{}", "grpc.health.v1.Health/Check").out,
              HasSubstr("\"SERVING"));
  EXPECT_THAT(grpcurl(R"({"model": "hover"})", "reflex.v1.Models/GetModel").out,
              AllOf(HasSubstr("rltools-hdf5"), HasSubstr("\"gru\"")));

  const auto values = absl::MakeSpan(raptor.input.values);
  const auto request = [&](size_t step, const char* extra) {
    return absl::StrFormat(
        R"({"model":"hover","sessions":["drone-1"],%s"inputs":[{"values":%s}]})",
        extra, nlohmann::json(values.subspan(step * 44, 22)).dump());
  };
  for (size_t step = 0; step < 3; ++step) {
    const Finished outcome =
        grpcurl(request(step, step == 0 ? R"("resets":[true],)" : ""),
                step < 2 ? "reflex.v1.Inference/EvaluateStep"
                         : "reflex.v1.Inference/StreamSteps");
    ASSERT_EQ(outcome.exit_code, 0) << outcome.err;
    const std::vector<float> action =
        nlohmann::json::parse(outcome.out).at("outputs").at(0).at("values");
    EXPECT_TRUE(AllNear(
        action, absl::MakeSpan(raptor.output.values).subspan(step * 8, 4),
        raptor.tolerance));
  }
  EXPECT_THAT(
      grpcurl(request(0, R"("steps":[9],)"), "reflex.v1.Inference/EvaluateStep")
          .err,
      AllOf(HasSubstr("FailedPrecondition"),
            HasSubstr(R"("expectedStep": "3")")));
}

}  // namespace
}  // namespace reflexd
