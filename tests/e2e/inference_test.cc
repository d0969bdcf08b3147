// The Inference service, through a real server.

#include <cmath>
#include <limits>
#include <thread>

#include "core/formats/checkpoint.h"
#include "google/rpc/status.pb.h"
#include "tests/e2e/client.h"
#include "tests/e2e/harness.h"
#include "tests/e2e/model_client.h"
#include "tests/support/corpus.h"
#include "tests/support/graphs.h"

namespace reflexd {
namespace {

using absl::StatusCode;
using testing::ElementsAre;
using testing::HasSubstr;

class CorpusTest : public testing::TestWithParam<std::string> {};
INSTANTIATE_TEST_SUITE_P(Served, CorpusTest,
                         testing::ValuesIn(ServedRltoolsCases()),
                         [](const auto& info) { return info.param; });

TEST_P(CorpusTest, MatchesStepByStepAndAsASequence) {
  SKIP_WITHOUT_CORPUS();
  const CorpusCase c = ReadRltoolsCase(GetParam());
  Server server({"--model", "m=" + c.model_path});
  const TestClient client(server.address());

  const api::EvaluateResponse whole = Must(
      client.Evaluate(EvaluateRequestFor("m", c.input.shape, c.input.values)));
  EXPECT_EQ(whole.version(), 1);
  EXPECT_EQ(whole.outputs(0).name(), "output");
  EXPECT_THAT(whole.outputs(0).shape(),
              testing::ElementsAreArray(c.output.shape));
  EXPECT_TRUE(AllNear(whole.outputs(0).values(), c.output.values, c.tolerance));

  const int64_t rows = c.input.shape[1];
  const int64_t size = std::ssize(c.input.values) / c.input.shape[0];
  std::vector<std::string> sessions(rows);
  for (int64_t i = 0; i < rows; ++i) sessions[i] = "robot-" + std::to_string(i);
  const auto stream = client.OpenSteps();
  std::vector<float> stepped;
  for (int64_t step = 0; step < c.input.shape[0]; ++step) {
    const auto request = StepRequestFor(
        "m", sessions,
        absl::MakeSpan(c.input.values).subspan(step * size, size),
        std::vector<uint64_t>(rows, step));
    const auto reply =
        step % 5 == 0 ? Must(client.Step(request)) : Exchange(*stream, request);
    ASSERT_FALSE(reply.has_error()) << reply.error().message();
    const auto& values = reply.outputs(0).values();
    stepped.insert(stepped.end(), values.begin(), values.end());
  }
  EXPECT_TRUE(AllNear(stepped, c.output.values, c.tolerance));
  if (Must(client.GetModel("m")).placement().device() == "cpu") {
    EXPECT_TRUE(SameBits(stepped, whole.outputs(0).values()));
  }

  const ModelClient copy(server.address(), "copy");
  ASSERT_OK(copy.Upload(Must(ModelClient(server.address()).Download()).data()));
  EXPECT_TRUE(AllNear(Must(client.Evaluate(EvaluateRequestFor(
                               "copy", c.input.shape, c.input.values)))
                          .outputs(0)
                          .values(),
                      c.output.values, c.tolerance));
}

TEST(WholeNumberPorts, AreDescribedAndRefuseOtherValuesByRow) {
  const TempDir files;
  const Server server({"--model", "m=" + files.Write("m.json", R"({
      "inputs": [{"shape": [2], "dtype": "int64"}], "seed": 1,
      "layers": [{"type": "embedding_lookup", "vocabulary": 5, "dim": 2},
                 {"type": "history", "length": 2}]})")});
  const ModelClient model(server.address());
  const api::PortInfo port = Must(model.Info()).inputs(0);
  EXPECT_EQ(port.dtype(), api::DATA_TYPE_INT64);
  EXPECT_EQ(port.whole_numbers().highest(), 4);
  for (const float bad : {5.0F, -1.0F, 0.5F, 1e30F}) {
    EXPECT_TRUE(
        IsInvalid(model.Evaluate({0, bad}), {"value 1", "from 0 to 4"}));
    EXPECT_TRUE(IsInvalid(model.Reset({"a", "b"}, {0, 4, bad, 1}),
                          {"row 1", "value 0", "from 0 to 4"}));
  }
  EXPECT_THAT(Must(model.Reset({"a", "b"}, {0, 4, 2, 1})).steps(),
              ElementsAre(0, 0));
  const Finished bench =
      RunCommand({{ProgramPath("reflexctl"), "--server", server.address(),
                   "bench", "m", "--duration", "50ms", "--warmup", "10ms"}});
  EXPECT_EQ(bench.exit_code, 0) << bench.out << bench.err;
}

class InferenceTest : public testing::Test {
 protected:
  std::vector<float> Observations(int64_t rows = 1) {
    return RandomTensor({rows, 22}, random_).values;
  }

  Random random_{1};
  Server server_{{"--device", "cpu", "--model", "q=" + QuadrotorPolicyPath()}};
  TestClient client_{server_.address()};
};

TEST_F(InferenceTest, AStepReportsItsNumberVersionAndStart) {
  const auto first =
      Must(client_.Step(StepRequestFor("q", {"a"}, Observations(), {0})));
  EXPECT_THAT(first.outputs(0).shape(), ElementsAre(1, 4));
  auto unnumbered = StepRequestFor("q", {"b", "a"}, Observations(2));
  for (const bool reset : {true, false}) unnumbered.add_resets(reset);
  const auto second = Must(client_.Step(unnumbered));
  EXPECT_THAT(second.steps(), ElementsAre(0, 1));
  EXPECT_THAT(second.versions(), ElementsAre(1, 1));
  EXPECT_THAT(second.started(), ElementsAre(true, false));
  EXPECT_THAT(second.states(), ElementsAre());
}

TEST_F(InferenceTest, AUnaryRefusalCarriesItsRowAndExpectedStep) {
  ASSERT_OK(client_.Step(StepRequestFor("q", {"a"}, Observations(), {0})));
  const absl::Status status =
      client_.Step(StepRequestFor("q", {"b", "a"}, Observations(2), {0, 5}))
          .status();
  EXPECT_TRUE(IsError(status, StatusCode::kFailedPrecondition,
                      {"row 1", "'a'", "expected step 1"}));
  google::rpc::Status details;
  api::StepError error;
  ASSERT_TRUE(details.ParseFromString(
      std::string(status.GetPayload("details").value())));
  ASSERT_TRUE(details.details(0).UnpackTo(&error));
  EXPECT_EQ(error.row(), 1);
  EXPECT_EQ(error.expected_step(), 1);
}

TEST_F(InferenceTest, AStreamOutlivesEveryKindOfRefusal) {
  const auto stream = client_.OpenSteps();
  const auto code = [&](const api::EvaluateStepRequest& request) {
    const auto reply = Exchange(*stream, request);
    EXPECT_EQ(reply.outputs().empty(), reply.has_error());
    return static_cast<StatusCode>(reply.error().code());
  };
  const std::vector<float> x = Observations();
  EXPECT_EQ(code(StepRequestFor("nope", {"a"}, x)), StatusCode::kNotFound);
  EXPECT_EQ(code(StepRequestFor("q", {"a"}, x, {3})), StatusCode::kNotFound);
  EXPECT_EQ(code(StepRequestFor("q", {"a"}, {1, 2})),
            StatusCode::kInvalidArgument);
  EXPECT_EQ(code({}), StatusCode::kNotFound);
  auto timed = StepRequestFor("q", {"a"}, x, {0});
  timed.mutable_timeout()->set_nanos(1);
  EXPECT_EQ(code(timed), StatusCode::kDeadlineExceeded);
  timed.mutable_timeout()->set_seconds(-1);
  EXPECT_EQ(code(timed), StatusCode::kInvalidArgument);

  api::EvaluateStepResponse reply;
  ASSERT_TRUE(stream->WriteBytes("\xff\xff not a message"));
  ASSERT_TRUE(stream->Read(reply));
  EXPECT_THAT(reply.error().message(), HasSubstr("not a valid"));

  timed.mutable_timeout()->set_seconds(std::numeric_limits<int64_t>::max());
  reply = Exchange(*stream, timed);
  EXPECT_THAT(reply.steps(), ElementsAre(0));
  stream->CloseWrites();
  EXPECT_OK(stream->Finish());
}

TEST_F(InferenceTest, PipelinedRequestsAreAnsweredInOrder) {
  const auto stream = client_.OpenSteps();
  for (uint64_t step = 0; step < 200; ++step) {
    ASSERT_TRUE(
        stream->Write(StepRequestFor("q", {"a"}, Observations(), {step})));
  }
  stream->CloseWrites();
  uint64_t next = 0;
  for (api::EvaluateStepResponse reply; stream->Read(reply); ++next) {
    ASSERT_THAT(reply.steps(), ElementsAre(next));
  }
  EXPECT_EQ(next, 200);
  EXPECT_OK(stream->Finish());
}

TEST_F(InferenceTest, PartialRunsTheGoodRows) {
  auto request = StepRequestFor("q", {"a", "b"}, Observations(2), {7, 0});
  request.set_partial(true);
  const auto reply = Must(client_.Step(request));
  ASSERT_EQ(reply.row_errors_size(), 1);
  EXPECT_TRUE(reply.row_errors(0).has_row());
  EXPECT_EQ(reply.row_errors(0).row(), 0);
  EXPECT_EQ(reply.row_errors(0).code(),
            static_cast<int>(StatusCode::kNotFound));
  EXPECT_THAT(reply.versions(), ElementsAre(0, 1));
  EXPECT_TRUE(std::isnan(reply.outputs(0).values(3)));
  EXPECT_TRUE(std::isfinite(reply.outputs(0).values(4)));
}

TEST_F(InferenceTest, CloseSessionsCountsThoseThatWereOpen) {
  ASSERT_OK(
      client_.Step(StepRequestFor("q", {"a", "b"}, Observations(2), {0, 0})));
  api::CloseSessionsRequest request;
  request.set_model("q");
  for (const char* id : {"a", "a", "unknown"}) request.add_sessions(id);
  EXPECT_EQ(Must(client_.Unary<api::CloseSessionsResponse>(
                     "reflex.v1.Inference/CloseSessions", request))
                .closed(),
            1);
  EXPECT_TRUE(IsError(
      client_.Step(StepRequestFor("q", {"a"}, Observations(), {1})).status(),
      StatusCode::kNotFound));
  EXPECT_OK(client_.Step(StepRequestFor("q", {"b"}, Observations(), {1})));
}

template <typename T>
api::EvaluateRequest RawRequest(api::DataType dtype, T last = 1) {
  std::vector<T> elements(22);
  elements[3] = 1;
  elements[21] = last;
  api::EvaluateRequest request = EvaluateRequestFor("q", {}, {});
  request.mutable_inputs(0)->set_dtype(dtype);
  request.mutable_inputs(0)->set_raw(elements.data(), 22 * sizeof(T));
  return request;
}

TEST_F(InferenceTest, RawTensorsOfEachTypeMeanTheirValues) {
  std::vector<float> values(22);
  values[3] = values[21] = 1;
  const auto expected =
      Must(client_.Evaluate(EvaluateRequestFor("q", {}, values)));
  for (const auto& request : {RawRequest<float>(api::DATA_TYPE_UNSPECIFIED),
                              RawRequest<float>(api::DATA_TYPE_FLOAT32),
                              RawRequest<double>(api::DATA_TYPE_FLOAT64),
                              RawRequest<uint8_t>(api::DATA_TYPE_UINT8),
                              RawRequest<uint8_t>(api::DATA_TYPE_BOOL),
                              RawRequest<int32_t>(api::DATA_TYPE_INT32),
                              RawRequest<int64_t>(api::DATA_TYPE_INT64)}) {
    EXPECT_TRUE(SameBits(Must(client_.Evaluate(request)).outputs(0).values(),
                         expected.outputs(0).values()));
  }

  const auto refused = [&](const api::EvaluateRequest& request,
                           const char* why) {
    EXPECT_TRUE(IsInvalid(client_.Evaluate(request), {why}));
  };
  refused(RawRequest<int64_t>(api::DATA_TYPE_INT64, 1 << 25), "element 21");
  refused(RawRequest<uint8_t>(api::DATA_TYPE_BOOL, 2), "element 21");
  refused(RawRequest<double>(api::DATA_TYPE_FLOAT64, 1e300), "value 21");
  refused(RawRequest<uint8_t>(api::DATA_TYPE_FLOAT32), "22 bytes");
  refused(RawRequest<float>(static_cast<api::DataType>(99)), "dtype 99");
  auto both = RawRequest<float>(api::DATA_TYPE_FLOAT32);
  both.mutable_inputs(0)->add_values(1);
  refused(both, "both");
}

TEST_F(InferenceTest, EvaluateTouchesNoSessionAndMatchesTheReference) {
  const Graph graph = Must(LoadCheckpoint(QuadrotorPolicyPath())).graph;
  // Large enough to leave the thread that read it.
  const std::vector<Tensor> inputs = RandomInputs(graph, 40, 100, random_);
  const auto reply = Must(client_.Evaluate(
      EvaluateRequestFor("q", inputs[0].shape, inputs[0].values)));
  EXPECT_TRUE(AllNear(reply.outputs(0).values(),
                      RunReference(graph, inputs)[0].values, 1e-5));
  EXPECT_EQ(Must(client_.GetModel("q")).sessions(), 0);
}

TEST_F(InferenceTest, OversizedRequestsAreRefusedAndHarmNobody) {
  // Two million empty tensors: 4 MB to send, hundreds to parse.
  std::string bytes;
  for (int i = 0; i < 2'000'000; ++i) bytes.append("\x22\x00", 2);
  auto call = client_.Open("reflex.v1.Inference/EvaluateStep");
  call->WriteBytes(bytes);
  EXPECT_TRUE(
      IsError(call->Finish(), StatusCode::kResourceExhausted, {"limit"}));

  call = client_.Open("reflex.v1.Inference/Evaluate");
  call->WriteBytes(std::string(65 << 20, 'x'));
  EXPECT_TRUE(IsError(call->Finish(), StatusCode::kResourceExhausted));

  // The message must still fit in the reply's trailers.
  const std::string id(256, '\x01');
  EXPECT_TRUE(IsError(
      client_.Step(StepRequestFor("q", {id}, Observations(), {4})).status(),
      StatusCode::kNotFound));
  EXPECT_TRUE(
      IsError(client_.Step(StepRequestFor(std::string(1 << 20, '%'), {"a"}, {}))
                  .status(),
              StatusCode::kNotFound));
  EXPECT_OK(client_.Step(StepRequestFor("q", {"a"}, Observations(), {0})));
}

TEST_F(InferenceTest, CallsThatBreakTheProtocolGetAStatus) {
  EXPECT_TRUE(IsError(client_.Open("reflex.v1.Inference/Fly")->Finish(),
                      StatusCode::kUnimplemented, {"Fly"}));
  const auto silent = client_.Open("reflex.v1.Inference/EvaluateStep");
  silent->CloseWrites();
  EXPECT_TRUE(IsInvalid(silent->Finish(), {"no request"}));
  // Dropped in mid-air, at each stage.
  for (int writes = 0; writes < 20; ++writes) {
    const auto stream = client_.OpenSteps();
    for (int i = 0; i < writes % 4; ++i) {
      stream->Write(StepRequestFor("q", {"dropped"}, Observations(), {0}));
    }
  }
  Await("the streams to close", [&] {
    return server_.Metric(
               "reflexd_streams_open{service=\"reflex.v1.Inference\","
               "method=\"StreamSteps\"}") == 0;
  });
}

// What one client sends: its three sessions in changing company, with resets.
std::vector<api::EvaluateStepRequest> Script(int client, int64_t input_size) {
  Random random(client);
  uint64_t next[3] = {};
  std::vector<api::EvaluateStepRequest> script;
  while (script.size() < 30) {
    auto request = StepRequestFor("m", {}, {});
    for (int i = 0; i < 3; ++i) {
      if (random.Below(3) == 0) continue;
      const bool reset = random.Below(8) == 0;
      if (reset) next[i] += random.Below(3);
      request.add_sessions(absl::StrFormat("client-%d/%d", client, i));
      request.add_steps(next[i]++);
      request.add_resets(reset);
      for (const float x : RandomTensor({input_size}, random).values) {
        request.mutable_inputs(0)->add_values(x);
      }
    }
    if (!request.sessions().empty()) script.push_back(request);
  }
  return script;
}

// Sends each request, some of them twice at once by two routes, and some again
// afterwards. Returns a reply to each.
std::vector<std::string> PlayRoughly(
    const std::string& address, int seed,
    const std::vector<api::EvaluateStepRequest>& script) {
  const TestClient client(address);
  const auto stream = client.OpenSteps();
  Random random(seed, "retries");
  std::vector<std::string> replies;
  for (const api::EvaluateStepRequest& request : script) {
    stream->Write(request);
    std::vector<api::EvaluateStepResponse> repeats;
    if (random.Below(3) == 0) repeats.push_back(Must(client.Step(request)));
    api::EvaluateStepResponse reply;
    EXPECT_TRUE(stream->Read(reply));
    if (random.Below(4) == 0) repeats.push_back(Exchange(*stream, request));
    replies.push_back(reply.SerializeAsString());
    for (const auto& repeat : repeats) {
      EXPECT_EQ(repeat.SerializeAsString(), replies.back());
    }
  }
  return replies;
}

void ExpectTheSameAloneAndInACrowd(const std::string& file,
                                   int64_t input_size) {
  constexpr int kClients = 64;
  Server crowded({"--device", "cpu", "--threads", "4", "--model", "m=" + file});
  std::vector<std::vector<std::string>> replies(kClients);
  {
    std::vector<std::jthread> threads(kClients);
    for (int i = 0; i < kClients; ++i) {
      threads[i] = std::jthread([&, i] {
        EXPECT_NO_THROW(replies[i] = PlayRoughly(crowded.address(), i,
                                                 Script(i, input_size)));
      });
    }
  }
  EXPECT_GT(crowded.Metric("reflexd_step_retries_total{model=\"m\"}"), 0);

  Server quiet({"--device", "cpu", "--threads", "1", "--model", "m=" + file});
  const TestClient client(quiet.address());
  const auto stream = client.OpenSteps();
  for (int i = 0; i < kClients; ++i) {
    std::vector<std::string> alone;
    for (const auto& request : Script(i, input_size)) {
      const auto reply = Exchange(*stream, request);
      ASSERT_FALSE(reply.has_error()) << reply.error().message();
      alone.push_back(reply.SerializeAsString());
    }
    EXPECT_TRUE(replies[i] == alone) << "client " << i;
  }
  const std::string steps = "reflexd_steps_total{model=\"m\"}";
  EXPECT_EQ(crowded.Metric(steps).value(), quiet.Metric(steps).value());
}

TEST(SixtyFourClients, GetTheBitsThatEachGetsAloneFromRaptor) {
  SKIP_WITHOUT_CORPUS();
  ExpectTheSameAloneAndInACrowd(ReadRltoolsCase("raptor").model_path, 22);
}

// This one is dear enough that rows wait, and so share batches.
TEST(SixtyFourClients, GetTheBitsThatEachGetsAloneFromSharedBatches) {
  const TempDir files;
  ExpectTheSameAloneAndInACrowd(files.Write("policy.json", R"({
        "inputs": [{"name": "input", "shape": [10]}], "seed": 1,
        "layers": [{"type": "gru", "hidden": 40}, {"type": "lstm", "hidden": 30},
                   {"type": "combination", "out": 1100, "activation": "elu"},
                   {"type": "combination", "out": 900, "activation": "tanh"},
                   {"type": "combination", "out": 3}]})"),
                                10);
}

}  // namespace
}  // namespace reflexd
