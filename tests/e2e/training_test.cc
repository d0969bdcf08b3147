// The Training service and `reflexctl train`, through real servers.

#include <cmath>
#include <csignal>
#include <numeric>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "client/arrays/arrays.h"
#include "client/arrays/npz_writer.h"
#include "core/formats/checkpoint.h"
#include "core/formats/native.h"
#include "tests/e2e/lifecycle.h"
#include "tests/e2e/training_client.h"
#include "tests/support/corpus.h"

namespace reflexd {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using Data = TrainingClient::Data;

double MeanSquaredError(absl::Span<const float> a, absl::Span<const float> b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += std::pow(a[i] - b[i], 2);
  return sum / static_cast<double>(a.size());
}

class TrainingTest : public LifecycleTest {
 protected:
  TrainingClient training() const { return TrainingClient(server_->address()); }

  // What the policy with seed 9 does.
  Data Demonstrations(int64_t steps = 5, int64_t count = 12) {
    const Tensor input = RandomTensor({steps, count, kFeatures}, random_, 2);
    return {{"input", input}, {"output", RunReference(Policy(9), {input})[0]}};
  }

  double ServedLoss(const Data& data, const std::string& name = "m") const {
    const Tensor& input = data.at("input");
    const auto reply = Must(model().connection().Evaluate(
        EvaluateRequestFor(name, input.shape, input.values)));
    return MeanSquaredError(reply.outputs(0).values(),
                            data.at("output").values);
  }

  std::string WeightsOf(const api::Job& job) const {
    return Must(model().Download(absl::StrCat(
                    "version: ", Must(training().Publish(job, "hold: true"))
                                     .publication()
                                     .version())))
        .sha256();
  }

  std::string Npz(const std::string& name, const Data& data,
                  std::map<std::string, arrays::RawArray> extra = {}) const {
    for (const auto& [key, array] : data) {
      const std::vector<double> wide(array.values.begin(), array.values.end());
      extra.emplace(
          key, arrays::RawArray{"<f8",
                                array.shape,
                                {reinterpret_cast<const char*>(wide.data()),
                                 8 * wide.size()}});
    }
    return files_.Write(name, Must(arrays::WriteNpz(extra)));
  }

  Command Ctl(std::vector<std::string> words) const {
    words.insert(words.begin(),
                 {ProgramPath("reflexctl"), "--server", server_->address()});
    return {words};
  }
};

TEST_F(TrainingTest, AJobChangesNothingUntilItIsPublished) {
  StartWithVersions(1);
  const Data data = Demonstrations();
  const double before = ServedLoss(data);
  Robot robot("r");
  ASSERT_TRUE(robot.StepsOn(model(), 1));
  const std::string served = Snapshot();
  const api::Job job = training().Await(Must(
      training().Start(data, "epochs: 60 batch_size: 5 learning_rate: 0.01")));
  ASSERT_EQ(job.state(), api::JOB_STATE_SUCCEEDED) << job.error();
  EXPECT_EQ(job.progress().step(), 180);
  EXPECT_GT(job.progress().rows_per_second(), 0);
  EXPECT_FALSE(job.progress().has_validation_loss());
  EXPECT_LT(job.history().rbegin()->loss(), job.history(0).loss() / 10);
  EXPECT_EQ(Snapshot(), served);

  EXPECT_EQ(Must(training().Publish(job)).publication().version(), 2);
  EXPECT_EQ(Must(training().Publish(job)).publication().version(), 2);
  EXPECT_TRUE(robot.StepsOn(model(), 1));
  Restart(SIGKILL);
  EXPECT_LT(ServedLoss(data), before / 10);
  const api::Provenance provenance = Must(model().Info()).provenance();
  EXPECT_EQ(provenance.job(), job.id());
  EXPECT_EQ(provenance.parent_version(), 1);
  EXPECT_EQ(provenance.settings().epochs(), 60);
  EXPECT_EQ(
      provenance.data_sha256(),
      Must(training().Call<api::ListDatasetsRequest, api::ListDatasetsResponse>(
               ""))
          .datasets(0)
          .sha256());
}

TEST_F(TrainingTest, PublishesEveryFewStepsAndOnlyImprovements) {
  StartWithVersions(1);
  const Data data = Demonstrations();
  const std::string fields =
      "model: 'm' validation_dataset: '" + training().Upload(data) + "'";
  const std::string policy =
      " publish { every_steps: 10 only_if_improved: true }";
  const api::Job good = training().Await(
      Must(training().Start(data, "max_steps: 25" + policy, fields)));
  ASSERT_EQ(good.published_size(), 3);
  EXPECT_EQ(good.published(1).step(), 20);
  EXPECT_EQ(Must(model().Info()).active_version(), 4);
  EXPECT_NEAR(good.progress().validation_loss(), ServedLoss(data), 1e-6);

  Data wrong = data;
  for (float& target : wrong["output"].values) target += 5;
  const api::Job bad = training().Await(Must(training().Start(
      wrong, "max_steps: 25 learning_rate: 0.1" + policy, fields)));
  EXPECT_EQ(bad.state(), api::JOB_STATE_SUCCEEDED);
  EXPECT_THAT(bad.notices(),
              testing::Contains(HasSubstr("Step 25 was not published")));
  EXPECT_THAT(Versions(), ElementsAre(1, 2, 3, 4));
}

TEST_F(TrainingTest, EndsWithTheSameWeightsAfterKillsAStopAndACancel) {
  StartWithVersions(1);
  const Data data = Demonstrations(7, 30);
  const int steps = kSanitized ? 1500 : 20'000;
  const std::string settings = absl::StrFormat(
      "max_steps: %d checkpoint_every: %d batch_size: 8 window: 3 cosine: true "
      "optimizer: OPTIMIZER_ADAMW "
      "accumulate_statistics: RULE_POOLED validation_share: 0.2 "
      "validate_every: 1000",
      steps, steps / 100 + 1);
  const std::string undisturbed =
      WeightsOf(training().Await(Must(training().Start(data, settings))));

  const api::Job job = Must(training().Start(data, settings));
  EXPECT_TRUE(IsRefused(
      training().Call<api::DeleteDatasetRequest, api::DeleteDatasetResponse>(
          "dataset: '" + job.dataset() + "'"),
      {job.id()}));
  EXPECT_EQ(
      Must(training().Call<api::CancelJobRequest>(TrainingClient::Naming(job)))
          .state(),
      api::JOB_STATE_CANCELLED);
  Restart(SIGKILL);
  EXPECT_EQ(training().Get(job).state(), api::JOB_STATE_CANCELLED);
  ASSERT_OK(
      training().Call<api::ResumeJobRequest>(TrainingClient::Naming(job)));
  for (const int signal : {SIGKILL, SIGINT, SIGKILL}) {
    const uint64_t saved = training().Get(job).checkpoint_step();
    ASSERT_LT(saved, steps);
    Await("progress",
          [&] { return training().Get(job).checkpoint_step() > saved; });
    Restart(signal);
  }
  EXPECT_EQ(WeightsOf(training().Await(job)), undisturbed);
}

TEST_F(TrainingTest, AJobThatDivergesSaysSoAndCannotBePublished) {
  Start();
  Data data = {{"input", RandomTensor({8, 2}, random_, 10)},
               {"output", RandomTensor({8, 1}, random_)}};
  const api::Job job = training().Await(Must(training().Start(
      data,
      "optimizer: OPTIMIZER_SGD learning_rate: 0.1 epochs: 1000 "
      "checkpoint_every: 1 publish {}",
      R"(model: 'm' description: '{"inputs": [{"shape": [2]}], "seed": 1, "layers": [{"type": "dense", "out": 1}]}')")));
  EXPECT_EQ(job.state(), api::JOB_STATE_DIVERGED);
  EXPECT_THAT(job.error(), HasSubstr("lower the learning rate"));
  EXPECT_GT(job.checkpoint_step(), 0);
  EXPECT_LT(job.checkpoint_step(), job.progress().step());
  Restart(SIGKILL);
  EXPECT_TRUE(IsRefused(training().Publish(job), {"diverged"}));
  EXPECT_TRUE(IsRefused(
      training().Call<api::ResumeJobRequest>(TrainingClient::Naming(job)),
      {"diverged"}));
  EXPECT_TRUE(IsNotFound(model().Info()));
  EXPECT_EQ(server_->Metric(R"(reflexd_training_jobs{state="diverged"})"), 1);
  ASSERT_OK((training().Call<api::DeleteJobRequest, api::DeleteJobResponse>(
      TrainingClient::Naming(job))));
  EXPECT_TRUE(IsNotFound(training().Publish(job)));
}

TEST_F(TrainingTest, ALiveJobTrainsOnWhatItIsFedAsOnADataset) {
  StartWithVersions(1);
  const Data batch = Demonstrations();
  const std::string expected = WeightsOf(training().Await(
      Must(training().Start(batch, "epochs: 6 shuffle: false"))));
  const api::Job job = Must(training().Start({}, "window: 8 batch_size: 20"));
  const auto feed = [&](const Data& data, int times) {
    const auto call = training().Open<api::FeedJobRequest>();
    api::FeedJobResponse reply;
    for (int i = 0; i < times; ++i)
      call->Write(TrainingClient::Make<api::FeedJobRequest>(
          i == 0 ? TrainingClient::Naming(job) : "", data));
    call->CloseWrites();
    for (api::FeedJobResponse next; call->Read(next);) reply = next;
    const absl::Status status = call->Finish();
    return status.ok() ? absl::StatusOr<api::FeedJobResponse>(reply) : status;
  };
  EXPECT_NEAR(Must(feed(batch, 1)).loss(), ServedLoss(batch), 1e-6);
  Data holed = batch;
  holed["output"].values[3] = NAN;
  EXPECT_TRUE(IsInvalid(feed(holed, 1), {"'output'", "[0, 1, 1]"}));
  EXPECT_TRUE(
      IsInvalid(feed(Demonstrations(9), 1), {"9 steps", "up to 20 of 8"}));
  EXPECT_EQ(Must(feed(batch, 2)).step(), 3);

  // A watcher neither holds up the server's exit, nor outlives its client.
  for (int i = 0; i < 2; ++i) {
    const auto watch = training().Open<api::WatchJobRequest>();
    watch->Write(TrainingClient::Make<api::WatchJobRequest>(
        TrainingClient::Naming(job)));
    watch->CloseWrites();
    api::Job seen;
    ASSERT_TRUE(watch->Read(seen));
    if (i == 1) Restart(SIGINT);
  }
  EXPECT_EQ(Must(feed(batch, 3)).step(), 6);
  EXPECT_EQ(
      Must(training().Call<api::FinishJobRequest>(TrainingClient::Naming(job)))
          .state(),
      api::JOB_STATE_SUCCEEDED);
  EXPECT_EQ(WeightsOf(job), expected);
  EXPECT_TRUE(IsRefused(feed(batch, 1), {"succeeded"}));
}

TEST_F(TrainingTest, AJobDoesNotOverruleAnOperator) {
  StartWithVersions(2);
  const auto finish_after = [&](const std::function<void()>& interfere) {
    const api::Job job =
        Must(training().Start({}, "window: 5 accumulate: 4 publish {}"));
    Must(training().Call<api::FeedJobRequest, api::FeedJobResponse>(
        TrainingClient::Naming(job), Demonstrations()));
    interfere();
    const auto finished =
        training().Call<api::FinishJobRequest>(TrainingClient::Naming(job));
    return finished.ok() ? *finished : training().Get(job);
  };
  const auto is_held = [](const api::Job& job, const std::string& why) {
    return job.published_size() == 1 && !job.published(0).active() &&
           absl::StrContains(*job.notices().rbegin(), why);
  };
  // The batch that waited for three more has been trained on.
  EXPECT_EQ(finish_after([] {}).published(0).step(), 1);
  const api::Job held =
      finish_after([&] { Must(model().Activate("version: 1")); });
  EXPECT_TRUE(is_held(held, "rolled back"));
  EXPECT_TRUE(is_held(finish_after([&] {
                        Must(model().Activate("version: 2"));
                        Must(model().Revoke("version: 1"));
                      }),
                      "revoked"));
  EXPECT_EQ(Must(training().Publish(held)).publication().version(), 4);
  EXPECT_EQ(Must(model().Info()).active_version(), 4);

  const api::Job orphan = finish_after([&] { Must(model().Delete()); });
  EXPECT_EQ(orphan.state(), api::JOB_STATE_FAILED);
  ASSERT_OK(model().Upload(PolicyFile(1)));
  const api::Job resumed = Must(
      training().Call<api::ResumeJobRequest>(TrainingClient::Naming(orphan)));
  EXPECT_EQ(resumed.state(), api::JOB_STATE_SUCCEEDED);
  EXPECT_TRUE(is_held(resumed, "replaced"));
  // Its version went with the model, so this makes another.
  EXPECT_EQ(Must(training().Publish(held)).publication().version(), 8);
}

TEST_F(TrainingTest, BadRequestsStartNoJob) {
  StartWithVersions(1, {"--max-training-bytes", "1MiB"});
  const Data data = Demonstrations();
  const auto upload = [&](const std::string& fields) {
    return training()
        .Call<api::UploadDatasetRequest, api::Dataset>(fields)
        .status();
  };
  EXPECT_TRUE(IsInvalid(upload(""), {"no arrays"}));
  EXPECT_TRUE(IsInvalid(upload("arrays { name: 'x' shape: [0, 3] }"),
                        {"'x'", "no rows"}));
  EXPECT_TRUE(IsInvalid(upload("arrays { name: 'x' shape: [-1] }"), {"'x'"}));
  EXPECT_TRUE(IsInvalid(upload("arrays { name: 'x' shape: [2] values: [1] }"),
                        {"too few"}));
  EXPECT_TRUE(IsInvalid(upload("arrays { name: 'x' shape: [1] values: [1] } "
                               "arrays { name: 'x' values: [1] }"),
                        {"more values"}));
  EXPECT_TRUE(IsError(upload("arrays { name: 'x' shape: [1000000, 1000] }"),
                      absl::StatusCode::kResourceExhausted,
                      {"--max-training-bytes"}));

  EXPECT_TRUE(IsInvalid(training().Start({{"input", data.at("input")}}, ""),
                        {"no array 'output'"}));
  EXPECT_TRUE(
      IsInvalid(training().Start(data, "publish { only_if_improved: true }"),
                {"validation"}));
  EXPECT_TRUE(IsInvalid(training().Start(data, "validation_share: 0.99"),
                        {"none of 12"}));
  EXPECT_TRUE(IsInvalid(
      training().Start(data, "precision: 'bf16' device: 'cpu'"), {"fp32"}));
  EXPECT_TRUE(IsInvalid(training().Start({}, ""), {"window"}));
  EXPECT_TRUE(
      IsInvalid(training().Start(data, "", "model: 'm' description: '{'"),
                {"description"}));
  EXPECT_TRUE(IsInvalid(training().Start(data, "", "model: '../x'"), {"name"}));
  EXPECT_TRUE(IsNotFound(training().Start(data, "", "model: 'm' version: 7")));
  EXPECT_TRUE(IsNotFound(
      training().Start(data, "", "model: 'm' validation_dataset: 'none'"),
      {"'none'"}));
  EXPECT_TRUE(
      IsError(training().Start({}, "window: 1000 batch_size: 1000").status(),
              absl::StatusCode::kResourceExhausted, {"--max-training-bytes"}));
  EXPECT_TRUE(IsInvalid(
      training().Start({}, "window: 4000000000 batch_size: 4000000000"),
      {"2^30"}));
  EXPECT_EQ(
      Must(training().Call<api::ListJobsRequest, api::ListJobsResponse>(""))
          .jobs_size(),
      0);

  const std::string once = "model: 'm' request_id: 'a'";
  EXPECT_EQ(Must(training().Start({}, "window: 1", once)).id(),
            Must(training().Start({}, "window: 1", once)).id());
  EXPECT_TRUE(
      absl::IsAlreadyExists(training().Start({}, "window: 2", once).status()));
}

TEST_F(TrainingTest, GrpcurlGetsTheLossAndTheGradientNormsOfABatch) {
  SKIP_WITHOUT_GRPCURL();
  Start(
      {"--model",
       "m=" + files_.Write("m.json", R"({"inputs": [{"shape": [2]}], "layers": [
      {"type": "dense", "name": "d", "out": 1, "parameters": {"weights": [1, 1], "bias": 0}}]})")});
  // The error is 2, so the gradient is 4 times the input (3, 4) and 1.
  const Finished outcome = RunCommand(
      {{GrpcurlPath(), "-plaintext", "-d",
        R"({"model": "m", "arrays": [{"name": "input", "values": [3, 4]}, {"name": "output", "values": [5]}]})",
        server_->address(), "reflex.v1.Training/ComputeGradients"}});
  EXPECT_THAT(outcome.out, testing::AllOf(HasSubstr(R"("loss": 4,)"),
                                          HasSubstr(R"("d.weights": 20)"),
                                          HasSubstr(R"("d.bias": 4)")))
      << outcome.err;
}

TEST_F(TrainingTest, ARecordingIsBoundedAndIsADatasetThatItsModelFits) {
  StartWithVersions(1);
  const std::string path = files_.path() + "/recording.npz";
  EXPECT_THAT(RunCommand(Ctl({"recording", "m", "-o", path})).err,
              HasSubstr("record-rows"));
  ASSERT_OK(model().Update("settings { record_rows: 9 }"));
  Robot dropped("dropped");
  Robot a("a");
  Robot b("größe");
  Robot c("c");
  for (Robot* robot : {&dropped, &a, &b, &a, &c, &a, &b})
    ASSERT_OK(robot->Step(model()));
  ASSERT_TRUE(a.Retries(model()));
  ASSERT_OK(a.Step(model(), kReset));
  ASSERT_OK(a.Step(model()));
  ASSERT_OK(c.Step(model()));
  const Finished saved = RunCommand(Ctl({"recording", "m", "-o", path}));
  ASSERT_EQ(saved.exit_code, 0) << saved.err;

  const arrays::File file = Must(arrays::Load(path));
  const auto values = [&](const char* name) {
    const arrays::Array& array = *Must(file.Find(name));
    std::vector<double> all(array.size());
    array.Read(0, absl::MakeSpan(all));
    return all;
  };
  EXPECT_THAT(Must(file.Find("input"))->shape, ElementsAre(5, 2, kFeatures));
  EXPECT_THAT(values("session"), ElementsAre(0, 1, 0, 1, 0, 2, 0, 2, 0, -1));
  EXPECT_THAT(values("step"), ElementsAre(0, 0, 1, 1, 2, 0, 3, 1, 4, -1));
  EXPECT_THAT(values("resets"), ElementsAre(1, 1, 0, 0, 0, 1, 1, 0, 0, 0));
  EXPECT_EQ(values("mask").back(), 0);
  EXPECT_EQ(values("output")[8 * kActions], a.reply().outputs(0).values(0));

  const Finished trained = RunCommand(Ctl({"train", "m", "--data", path}));
  ASSERT_EQ(trained.exit_code, 0) << trained.err;
  EXPECT_THAT(trained.err, testing::MatchesRegex("(step [^\n]*\n)*"));
  EXPECT_LT(
      Must(training().Call<api::ListJobsRequest, api::ListJobsResponse>(""))
          .jobs(0)
          .progress()
          .loss(),
      1e-12);
}

TEST_F(TrainingTest, ReflexctlTrainsFromNpzAndPublishesOnlyWhenAsked) {
  StartWithVersions(1);
  const Data data = Demonstrations();
  const double before = ServedLoss(data);
  std::vector<std::string> words = {
      "train",
      "m",
      "--data",
      Npz("d.npz", data, {{"notes", Must(arrays::TextArray({"a"}))}}),
      "--loss",
      "mse",
      "--optimizer",
      "adamw",
      "--learning-rate",
      "0.01",
      "--batch-size",
      "4",
      "--epochs",
      "40"};
  const Finished dry = RunCommand(Ctl(words));
  ASSERT_EQ(dry.exit_code, 0) << dry.err;
  EXPECT_THAT(dry.out, testing::AllOf(HasSubstr("|*"),
                                      HasSubstr("succeeded at step 120 of 120"),
                                      HasSubstr("job publish")));
  EXPECT_THAT(dry.err, HasSubstr("'notes'"));
  EXPECT_EQ(ServedLoss(data), before);
  words.emplace_back("--publish");
  EXPECT_THAT(RunCommand(Ctl(words)).out, HasSubstr("version 2 (active)"));
  EXPECT_LT(ServedLoss(data), before / 10);
  EXPECT_THAT(RunCommand(Ctl({"job", "list"})).out, HasSubstr("succeeded"));
  EXPECT_THAT(RunCommand(Ctl({"describe", "m"})).out,
              HasSubstr("from version 1"));

  const auto refusal = [&](const std::string& path) {
    const Finished outcome =
        RunCommand(Ctl({"train", "m", "--data", path, "--publish"}));
    EXPECT_EQ(outcome.exit_code, 1);
    return outcome.err;
  };
  Data holed = data;
  holed["input"].values[40] = NAN;
  EXPECT_THAT(refusal(Npz("nan.npz", holed)),
              HasSubstr("'input' holds nan at [1, 1, 1]"));
  EXPECT_THAT(refusal(Npz("missing.npz", {{"input", data.at("input")}})),
              HasSubstr("no array 'output'"));
  EXPECT_THAT(
      refusal(Npz("object.npz", data, {{"output", {"|O", {1}, "pickle"}}})),
      HasSubstr("array 'output'"));
  EXPECT_THAT(
      refusal(Npz("empty.npz", data, {{"input", {"<f4", {0, 12, 3}, ""}}})),
      HasSubstr("no rows"));
  EXPECT_THAT(refusal(files_.Write("flat.csv", "1,2,3,4,5\n")),
              HasSubstr("has state"));
  EXPECT_THAT(Versions(), ElementsAre(1, 2));
  EXPECT_EQ(
      Must(training().Call<api::ListDatasetsRequest, api::ListDatasetsResponse>(
               ""))
          .datasets_size(),
      0);
}

TEST_F(TrainingTest, ReflexctlTrainsANewModelFromACsvAndCancelsAtCtrlC) {
  Start();
  std::vector<std::string> words = {
      "train",
      "m",
      "--from",
      files_.Write(
          "m.json",
          R"({"inputs": [{"shape": [2]}], "seed": 1, "layers": [{"type": "dense", "out": 1}]})"),
      "--data",
      files_.Write(
          "d.csv",
          "\xef\xbb\xbfx;y;force\r\n1;0;3\r\n0;1;-1\r\n1;1;1\r\n0,5;2;-2\r\n"),
      "--optimizer",
      "sgd",
      "--momentum",
      "0.9",
      "--learning-rate",
      "0.05",
      "--publish",
      "--epochs",
      "400"};
  const Finished outcome = RunCommand(Ctl(words));
  ASSERT_EQ(outcome.exit_code, 0) << outcome.err;
  EXPECT_NEAR(Must(model().Evaluate({3, 1})).outputs(0).values(0),
              2 * 3 - 2 * 1 + 1, 1e-3);

  words.back() = "4000000000";
  Process endless(Ctl(words));
  Await("progress",
        [&] { return endless.err().find("step") != std::string::npos; });
  endless.Signal(SIGINT);
  EXPECT_EQ(endless.Wait(), 1);
  EXPECT_THAT(endless.err(), HasSubstr("job resume"));
  EXPECT_THAT(Versions(), ElementsAre(1));
}

TEST_F(TrainingTest, EachCorpusModelGetsNearerToNewTargets) {
  SKIP_WITHOUT_CORPUS();
  Start();
  std::map<std::string, RecordedCase> cases;
  for (const std::string& name : OnnxCorpusCases())
    cases[name] = ReadOnnxCase(name);
  for (const std::string& name : ServedRltoolsCases()) {
    const CorpusCase c = ReadRltoolsCase(name);
    cases[name] = {c.model_path, {{"input", c.input}}, {{"output", c.output}}};
  }
  for (const auto& [name, c] : cases) {
    SCOPED_TRACE(name);
    ASSERT_EQ(RunCommand(Ctl({"upload", name, c.model_path})).exit_code, 0);
    Data data = c.inputs;
    std::string settings =
        "max_steps: 2 batch_size: 1000 learning_rate: 1e-6 publish { "
        "only_if_improved: true }";
    for (const auto& [port, recorded] : c.outputs) {
      for (float& target : (data[port] = recorded).values) target /= 2;
      settings += " outputs: '" + port + "'";
    }
    // Its running statistics would move far, since they are random.
    if (name == "conv_pool") settings += " frozen_layers: 'layers/2.norm'";
    const auto started =
        training().Start(data, settings,
                         absl::StrFormat("model: '%s' validation_dataset: '%s'",
                                         name, training().Upload(data)));
    if (name == "mlagents_sorter_attention") {
      EXPECT_TRUE(IsInvalid(started, {"argmax"}));
      continue;
    }
    const api::Job job = training().Await(Must(started));
    EXPECT_EQ(job.published_size(), 1) << job.DebugString();
  }
}

TEST_F(TrainingTest, AFreshGruLearnsRaptor) {
  SKIP_WITHOUT_CORPUS();
  SKIP_UNDER_A_SANITIZER();
  Start({"--model", "raptor=" + ReadRltoolsCase("raptor").model_path});
  const auto flown = [&](int64_t count) {
    Tensor input = Tensor::Filled({32, count, 22}, 0);
    for (float& value : input.values) value = random_.Normal();
    const auto reply = Must(model().connection().Evaluate(
        EvaluateRequestFor("raptor", input.shape, input.values)));
    const auto& actions = reply.outputs(0).values();
    return Data{{"input", input},
                {"output", {{32, count, 4}, {actions.begin(), actions.end()}}}};
  };
  const api::Job job = training().Await(Must(training().Start(
      flown(2048),
      "max_steps: 800 batch_size: 32 learning_rate: 0.01 cosine: true "
      "clip_norm: 1 publish {}",
      R"(model: 'm' description: '{"inputs": [{"shape": [22]}], "seed": 1, "layers": [{"type": "dense", "out": 32, "activation": "relu"},)"
      R"({"type": "gru", "hidden": 32}, {"type": "dense", "out": 4}]}')")));
  ASSERT_EQ(job.error(), "");

  const Data held_out = flown(256);
  const std::vector<float>& targets = held_out.at("output").values;
  std::vector<float> means(targets.size());
  for (size_t i = 0; i < targets.size(); ++i)
    means[i % 4] += targets[i] * 4 / static_cast<float>(targets.size());
  for (size_t i = 4; i < means.size(); ++i) means[i] = means[i % 4];
  const double share = ServedLoss(held_out) / MeanSquaredError(targets, means);
  absl::PrintF("held-out MSE: %.3g%% of the variance\n", 100 * share);
  EXPECT_LT(share, 0.05);
}

}  // namespace
}  // namespace reflexd
