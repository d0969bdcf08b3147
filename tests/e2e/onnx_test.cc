// ONNX policies, through a real server and reflexctl.

#include <csignal>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "core/base/file.h"
#include "core/formats/checkpoint.h"
#include "tests/core/formats/onnx_file.h"
#include "tests/e2e/cli_support.h"
#include "tests/e2e/lifecycle.h"
#include "tests/support/corpus.h"

namespace reflexd {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::ElementsAre;
using testing::ElementsAreArray;
using testing::HasSubstr;

std::string BytesOf(const std::string& path) {
  return Must(ReadFile(path, 1 << 30));
}

// Step `step` of [T, B, ...] as [rows, ...], going round its B rows.
Tensor RowsAt(const Tensor& all, int64_t step, int64_t rows) {
  const int64_t recorded = all.shape[1];
  const int64_t size = std::ssize(all.values) / all.shape[0] / recorded;
  Tensor part{{all.shape.begin() + 1, all.shape.end()}};
  part.shape[0] = rows;
  for (int64_t row = 0; row < rows; ++row) {
    const float* first = &all.values[(step * recorded + row % recorded) * size];
    part.values.insert(part.values.end(), first, first + size);
  }
  return part;
}

void WriteTensor(const std::string& name, const Tensor& tensor,
                 api::Tensor& message) {
  message.set_name(name);
  message.mutable_shape()->Assign(tensor.shape.begin(), tensor.shape.end());
  message.mutable_values()->Assign(tensor.values.begin(), tensor.values.end());
}

void ExpectTensor(const api::Tensor& actual, const Tensor& expected,
                  double tolerance) {
  EXPECT_THAT(actual.shape(), ElementsAreArray(expected.shape))
      << actual.name();
  EXPECT_TRUE(AllNear(actual.values(), expected.values, tolerance))
      << actual.name();
}

// As whole sequences, and then step by step in sessions.
void ExpectServed(const std::string& address, const std::string& model,
                  const RecordedCase& c) {
  const TestClient client(address);
  api::EvaluateRequest whole;
  whole.set_model(model);
  for (const auto& [name, tensor] : c.inputs)
    WriteTensor(name, tensor, *whole.add_inputs());
  const api::EvaluateResponse response = Must(client.Evaluate(whole));
  ASSERT_EQ(response.outputs_size(), std::ssize(c.outputs));
  for (const api::Tensor& output : response.outputs()) {
    ExpectTensor(output, c.outputs.at(output.name()), c.tolerance);
  }

  for (const int64_t rows : {1, 3, 67}) {
    for (int64_t step = 0; step < c.inputs.begin()->second.shape[0]; ++step) {
      SCOPED_TRACE(absl::StrCat(rows, " rows, step ", step));
      api::EvaluateStepRequest request;
      request.set_model(model);
      for (int64_t row = 0; row < rows; ++row) {
        request.add_sessions(absl::StrCat(rows, "/", row));
        request.add_steps(step);
      }
      for (const auto& [name, tensor] : c.inputs)
        WriteTensor(name, RowsAt(tensor, step, rows), *request.add_inputs());
      const api::EvaluateStepResponse reply = Must(client.Step(request));
      ASSERT_EQ(reply.outputs_size(), std::ssize(c.outputs));
      for (const api::Tensor& output : reply.outputs()) {
        ExpectTensor(output, RowsAt(c.outputs.at(output.name()), step, rows),
                     c.tolerance);
      }
    }
  }
}

void ExpectServedBeforeAndAfterDownload(const RecordedCase& c) {
  const Server server({"--model", "m=" + c.model_path});
  const ModelClient model(server.address());
  EXPECT_EQ(Must(model.Info()).format(), "onnx");
  ExpectServed(server.address(), "m", c);

  const ModelClient copy(server.address(), "copy");
  ASSERT_OK(copy.Upload(Must(model.Download()).data()));
  EXPECT_EQ(Must(copy.Info()).format(), "native");
  EXPECT_EQ(Must(copy.Info()).metadata_size(),
            Must(model.Info()).metadata_size());
  ExpectServed(server.address(), "copy", c);
}

class ServedOnnxCorpus : public testing::TestWithParam<std::string> {};
INSTANTIATE_TEST_SUITE_P(All, ServedOnnxCorpus,
                         testing::ValuesIn(OnnxCorpusCases()),
                         [](const auto& info) { return info.param; });

TEST_P(ServedOnnxCorpus, MatchesBeforeAndAfterDownload) {
  SKIP_WITHOUT_CORPUS();
  ExpectServedBeforeAndAfterDownload(ReadOnnxCase(GetParam()));
}

class OnnxTest : public LifecycleTest {
 protected:
  Finished Ctl(Words words) {
    words.insert(words.begin(),
                 {"--server", server_->address(), "--timeout", "1m"});
    return Reflexctl(words);
  }
  std::vector<std::string> StateNames(const std::string& name = "m") {
    const api::ModelInfo info = Must(model().connection().GetModel(name));
    std::vector<std::string> names;
    for (const api::PortInfo& state : info.states())
      names.push_back(state.name());
    return names;
  }
};

TEST_F(OnnxTest, FixturesWithStateAndWholeNumbersAreServed) {
  ExpectServedBeforeAndAfterDownload(ReadOnnxCase("rl_games_lstm"));
  ExpectServedBeforeAndAfterDownload(ReadOnnxCase("masked_attention_dynamo"));
}

TEST_F(OnnxTest, GetModelShowsMetadataAndNoticesAfterARestart) {
  SKIP_WITHOUT_CORPUS();
  Start();
  const ModelClient unity(server_->address(), "unity");
  const auto uploaded =
      Must(unity.Upload(BytesOf(ReadOnnxCase("mlagents_car_conv").model_path)));
  const auto left_out =
      Contains(AllOf(HasSubstr("'continuous_actions' is left out"),
                     HasSubstr("RandomNormalLike")));
  EXPECT_THAT(uploaded.notices(), left_out);
  ASSERT_OK(model().Upload(
      BytesOf(ReadOnnxCase("mjlab_g1_spinkick_motion").model_path)));

  Restart(SIGTERM);
  const api::ModelInfo info = Must(model().connection().GetModel("unity"));
  EXPECT_THAT(info.notices(), left_out);
  EXPECT_EQ(info.metadata().at("version_number"), "3");
  EXPECT_THAT(Must(model().Info()).metadata().at("joint_names"),
              testing::StartsWith("left_hip_pitch_joint,"));
  EXPECT_THAT(Output(Ctl({"describe", "m"})), HasSubstr("joint_names"));
}

// After the update, inputs that stand as far from the new statistics as the
// recorded ones do from the file's must give the recorded actions.
TEST_F(OnnxTest, UpdateNormalizationReplacesThePolicysNormalizer) {
  SKIP_WITHOUT_CORPUS();
  for (const char* name : {"playground_go1_tf2onnx", "made_isaaclab_lstm",
                           "holosoma_g1_fastsac"}) {
    SCOPED_TRACE(name);
    RecordedCase c = ReadOnnxCase(name);
    const Server server({"--model", "m=" + c.model_path});
    const ModelClient policy(server.address());
    const api::Normalization before = Must(policy.Normalization());
    auto& [port, input] = *c.inputs.begin();
    const int features = static_cast<int>(input.shape.back());
    EXPECT_EQ(before.layer(), port + "/standardize");

    // Three rows with a mean of 5 and a deviation of 2.
    std::vector<float> samples;
    for (const float value : {3, 5, 7})
      samples.insert(samples.end(), features, value);
    EXPECT_TRUE(IsRefused(policy.Normalize(samples), {"prior_count"}));
    const api::Normalization after =
        Must(policy.Normalize(samples, "prior_count: 0"));
    EXPECT_THAT(after.mean(), testing::Each(5));
    for (int i = 0; i < std::ssize(input.values); ++i) {
      const int f = i % features;
      input.values[i] =
          5 + (input.values[i] - before.mean(f)) / before.stddev(f) * 2;
    }
    ExpectServed(server.address(), "m", c);
  }
}

TEST_F(OnnxTest, ExternalDataComesWithReflexctlOrInAnArchive) {
  SKIP_WITHOUT_CORPUS();
  const RecordedCase c = ReadOnnxCase("mjlab_g1_external_data");
  const std::string file = BytesOf(c.model_path);
  const std::string data = BytesOf(
      std::filesystem::path(c.model_path).replace_filename("policy.onnx.data"));
  Start();
  EXPECT_TRUE(
      IsInvalid(model().Upload(file), {"'policy.onnx.data'", "tar or zip"}));
  const std::string renamed = files_.Write("walk.onnx", file);
  EXPECT_TRUE(Fails(Ctl({"upload", "m", renamed}), 1, "'policy.onnx.data'"));
  EXPECT_TRUE(IsNotFound(model().Info()));

  files_.Write("policy.onnx.data", data);
  Output(Ctl({"upload", "m", renamed}));
  ExpectServed(server_->address(), "m", c);
  EXPECT_THAT(Output(Reflexctl({"inspect", renamed})),
              HasSubstr("obs/standardize"));
  for (const Packing packing :
       {Packing::kTar, Packing::kTarGz, Packing::kZip}) {
    const std::string name = absl::StrCat("packed", static_cast<int>(packing));
    ASSERT_OK(ModelClient(server_->address(), name)
                  .Upload(Pack(packing, {{"walk.onnx", file},
                                         {"policy.onnx.data", data}})));
    ExpectServed(server_->address(), name, c);
  }
}

TEST_F(OnnxTest, ChangedExternalDataIsANewVersionAtStartUp) {
  const std::string file = WithExternalData(
      OnnxFile(
          "(float[N,1] x) => (float y) <float[1] w = {0}> { y = Mul(x, w) }"),
      {{"location", "w"}});
  const auto write_weight = [&](float weight) {
    files_.Write("w", {reinterpret_cast<const char*>(&weight), sizeof(weight)});
  };
  write_weight(2);
  Start({"--model", "m=" + files_.Write("m.onnx", file)});
  Restart(SIGTERM);
  EXPECT_THAT(Versions(), ElementsAre(1));
  write_weight(3);
  Restart(SIGTERM);
  EXPECT_THAT(Versions(), ElementsAre(1, 2));
  EXPECT_THAT(Must(model().Evaluate({10})).outputs(0).values(),
              ElementsAre(30));
}

TEST_F(OnnxTest, OptionsArriveByFlagByReflexctlAndByRpc) {
  // Left alone, it is refused for its axis, and then h_in would be the state.
  const std::string file = OnnxFile(
      R"((float[N,time] x, float[N,2] a, float[N,2] h_in) => (float y, float b, float h_out) {
    b = Add(x, a)  h_out = Neg(h_in)  y = Add(b, h_in)
  })");
  const std::string path = files_.Write("m.onnx", file);
  Start({"--model", "m=" + path, "--model-option",
         "m:state=a=b,not-state=h_in,dim=time=2"});
  EXPECT_THAT(StateNames(), ElementsAre("a"));

  EXPECT_TRUE(Fails(Ctl({"upload", "ctl", path}), 1, "dim=time=LENGTH"));
  Output(Ctl({"upload", "ctl", path, "--state", "a=b", "--not-state", "h_in",
              "--dim", "time=2", "--batch-axis"}));
  EXPECT_THAT(StateNames("ctl"), ElementsAre("a"));

  const ModelClient rpc(server_->address(), "rpc");
  const std::string time = R"(dimensions { name: "time" length: 2 })";
  EXPECT_TRUE(IsInvalid(
      rpc.Upload(file, "onnx { not_state: \"no\"" + time + "}"), {"'no'"}));
  ASSERT_OK(rpc.Upload(
      file, R"(onnx { states { input: "a" output: "b" })" + time + "}", 50));
  EXPECT_THAT(StateNames("rpc"), ElementsAre("a", "h_in"));
}

TEST_F(OnnxTest, WorkingMemoryCountsTowardTheLimit) {
  Start({"--max-model-bytes", "64MiB"});
  const auto spread = [&](const std::string& count) {
    return model().Upload(
        OnnxFile("(float[N,1] x) => (float y) <int64[2] s = {1, " + count +
                 "}> { e = Expand(x, s) v = Sin(e) y = ReduceSum(v) }"));
  };
  EXPECT_TRUE(IsError(spread("60000000").status(),
                      absl::StatusCode::kResourceExhausted,
                      {"--max-model-bytes"}));
  EXPECT_OK(spread("1000"));
}

TEST_F(OnnxTest, WeightsThatGrowWhenPackedCountAgainstTheLimit) {
  Start({"--max-model-bytes", "32MiB", "--device", "cpu"});
  // Twice these 9 MiB would fit, but Winograd's method packs them into 36.
  const auto uploaded = model().Upload(
      R"({"inputs": [{"name": "x", "shape": [16, 16, 512]}], "seed": 1,
          "layers": [{"type": "convolution", "filters": 512, "kernel": 3,
                      "padding": 1}]})");
  EXPECT_TRUE(IsError(uploaded.status(), absl::StatusCode::kResourceExhausted,
                      {"--max-model-bytes"}));
}

TEST_F(OnnxTest, ARefusedUploadChangesNothing) {
  StartWithVersions(1);
  const std::string before = Snapshot();
  const auto upload = [&](const std::string& graph) {
    return model().Upload(OnnxFile(graph));
  };
  EXPECT_TRUE(IsInvalid(
      upload("(float[N,2,2] x) => (float y) { a = Det(x) y = Unique(a) }"),
      {"'Det'", "'Unique'"}));
  EXPECT_TRUE(IsInvalid(upload("(float[N,2] x) => (float y) <bool on = {1}> { "
                               "y = Dropout(x, , on) }"),
                        {"Dropout", "training mode"}));
  EXPECT_TRUE(
      IsInvalid(upload("(float[N,1] x) => (float y) <int64[2] s = {4294967296, "
                       "4294967296}> { y = Expand(x, s) }"),
                {"limit"}));

  // A thousand long names must still fit the trailer that carries a status.
  std::string nodes = "v0 = Neg(x)";
  for (int i = 1; i <= 1000; ++i)
    absl::StrAppend(&nodes, " v", i, " = ", std::string(60, 'Q'), i, "(v",
                    i - 1, ")");
  EXPECT_TRUE(
      IsInvalid(upload("(float[N,2] x) => (float v1000) {" + nodes + "}"),
                {"not supported", "and more"}));
  EXPECT_EQ(Snapshot(), before);
}

}  // namespace
}  // namespace reflexd
