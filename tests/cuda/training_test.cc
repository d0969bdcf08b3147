// Whole training steps: recorded as graphs, with the optimizer in one kernel.

#include "core/cpu/cpu_backend.h"
#include "core/plan/reference.h"
#include "core/train/trainer.h"
#include "tests/core/backends/layer_cases.h"
#include "tests/core/backends/trial.h"
#include "tests/cuda/devices.h"

namespace reflexd {
namespace {

// A trainer with random examples.
class Course {
 public:
  Course(Backend& backend, const Graph& graph, int64_t window,
         TrainerSettings settings = {}) {
    Random random(1);
    const auto examples = [&](const Port& port) {
      Shape shape = graph.shape(port.value);
      shape.insert(shape.begin(), kSequences);
      if (!graph.states().empty()) shape.insert(shape.begin(), window);
      return std::pair{port.name, RandomTensor(shape, random)};
    };
    std::vector<std::string> notices;
    data_ = Must(Dataset::From(
        {examples(graph.inputs()[0]), examples(graph.outputs()[0])},
        *Must(MakePlan(graph)), settings.loss, notices));
    settings.batch_size = kSequences;
    settings.window = window;
    trainer_ = Must(Trainer::Create(backend, graph, settings));
  }

  absl::Status Step(int64_t rows = kSequences) {
    std::vector<int64_t> sequences;
    for (int64_t i = 0; i < rows; ++i) {
      sequences.push_back((trainer_->steps() + i) % kSequences);
    }
    RETURN_IF_ERROR(
        trainer_->Accumulate(data_.Take(sequences, 0, data_.steps()), false));
    return trainer_->Step().status();
  }

  // Two sizes of batch take turns, so that each is run, recorded and replayed.
  NamedTensors Train() {
    for (const int64_t rows : {3, 3, 3, 4, 4, 4, 3, 3, 3}) Must(Step(rows));
    const TrainerState state = Must(trainer_->Snapshot());
    NamedTensors all = {
        {"optimizer", {{std::ssize(state.numbers)}, state.numbers}}};
    for (const Node& node : state.graph.nodes()) {
      for (size_t i = 0; i < node.parameters.size(); ++i) {
        all[absl::StrFormat("%s %d", node.name, i)] =
            *node.parameters[i].tensor;
      }
    }
    return all;
  }

 private:
  static constexpr int64_t kSequences = 4;

  Dataset data_;
  std::unique_ptr<Trainer> trainer_;
};

Graph WithLayers(const char* shape, const char* layers) {
  return Described(absl::StrFormat(
      R"("inputs": [{"name": "x", "shape": %s}], "layers": [%s])", shape,
      layers));
}

Graph RecurrentWithDropout() {
  return WithLayers("[5]", R"(
      {"type": "dense", "out": 7}, {"type": "dropout", "rate": 0.5},
      {"type": "gru", "hidden": 6}, {"type": "dense", "out": 2})");
}

class TrainingTest : public BackendTest {
 protected:
  void ExpectTracksTheReference(const Graph& graph, int64_t window,
                                const TrainerSettings& settings) {
    ExpectAllNear(
        Course(*backend_, graph, window, settings).Train(),
        Course(*NewReferenceBackend(), graph, window, settings).Train(), 1e-4);
  }

  const TrainerSettings sgd_{.optimizer = {OptimizerSettings::Kind::kSgd},
                             .learning_rate = 0.1};
};
INSTANTIATE_TEST_SUITE_P(Emulated, TrainingTest,
                         testing::Values(Emulated("engine", CudaPath::kAuto,
                                                  1)),
                         BackendTest::Name);
INSTANTIATE_TEST_SUITE_P(Gpu, TrainingTest,
                         testing::Values(Gpu("engine", CudaPath::kAuto)),
                         BackendTest::Name);

// The CPU's update is its own code, and is held to PyTorch's.
TEST_P(TrainingTest, EachOptimizerTracksTheCpu) {
  using enum OptimizerSettings::Kind;
  const Graph graph = Chain({5}, {DenseLayer(60), DenseLayer(3)});
  for (const OptimizerSettings& optimizer : {OptimizerSettings{kSgd},
                                             {kSgd, 0.1, 0.9},
                                             {kAdam, 0.1},
                                             {kAdamW, 0.1}}) {
    const TrainerSettings settings{
        .optimizer = optimizer, .learning_rate = 0.01, .clip_norm = 0.5};
    ExpectAllNear(Course(*backend_, graph, 1, settings).Train(),
                  Course(*Must(NewCpuBackend()), graph, 1, settings).Train(),
                  1e-4);
  }
}

TEST_P(TrainingTest, AReplayDrawsNewDropoutInShortAndLongWindows) {
  for (const int64_t window : {3, 17}) {
    ExpectTracksTheReference(RecurrentWithDropout(), window, sgd_);
  }
}

TEST_P(TrainingTest, ConvolutionsAndBatchNormAreReplayed) {
  ExpectTracksTheReference(WithLayers("[5, 5, 2]", R"(
      {"type": "convolution", "filters": 3, "kernel": 2},
      {"type": "batch_norm"}, {"type": "pool", "kernel": 2}, {"type": "flat"},
      {"type": "dense", "out": 2})"),
                           1, sgd_);
}

TEST_P(TrainingTest, StatisticsAreStillGatheredBetweenTwoGraphs) {
  TrainerSettings settings = sgd_;
  settings.accumulate_statistics.emplace();
  settings.prior_count = 10;
  ExpectTracksTheReference(Chain({5}, {DenseLayer(6),
                                       ActivationLayer("tanh"),
                                       {"standardize"},
                                       DenseLayer(4),
                                       ActivationLayer("tanh"),
                                       DenseLayer(2)}),
                           1, settings);
}

TEST(EmulatedTraining, AStepIsAFewLaunchesHoweverLongItsWindow) {
  const auto launches = [](const Graph& graph, int64_t window) {
    const EmulatedGpu gpu(CudaPath::kAuto, {.multiprocessors = 1});
    Course course(*gpu.backend, graph, window);
    for (int i = 0; i < 4; ++i) Must(course.Step());
    const emulator::Counters before = gpu.device->counters();
    Must(course.Step());
    const emulator::Counters after = gpu.device->counters();
    EXPECT_EQ(after.captures, before.captures);
    EXPECT_EQ(after.allocations, before.allocations);
    return after.Launches() - before.Launches();
  };
  // Forward, backward, the gradient's norm and the update.
  EXPECT_EQ(launches(Chain({5}, {DenseLayer(9), DenseLayer(2)}), 1), 4);
  // The forward pass is cut where cuDNN may take the cell, to set its first
  // state.
  EXPECT_EQ(launches(QuadrotorShaped(), 4), 6);
  EXPECT_EQ(launches(QuadrotorShaped(), 12), 6);
  EXPECT_EQ(launches(QuadrotorShaped(), 16), launches(QuadrotorShaped(), 24));
}

TEST(EmulatedTraining, AReplayGivesTheBitsOfAPassThatCannotBeRecorded) {
  const EmulatedGpu recording(CudaPath::kAuto, {.multiprocessors = 1});
  const EmulatedGpu refusing(CudaPath::kAuto,
                             {.multiprocessors = 1, .refuses_captures = true});
  ExpectAllNear(Course(*recording.backend, RecurrentWithDropout(), 3).Train(),
                Course(*refusing.backend, RecurrentWithDropout(), 3).Train(),
                0);
  EXPECT_GT(recording.device->counters().graph_launches, 0);
  EXPECT_EQ(refusing.device->counters().graph_launches, 0);
  EXPECT_EQ(recording.device->counters().live_objects, 0);
}

TEST(EmulatedTraining, ProductsThatCannotBeRoundedStayInCublasLt) {
  const Graph graph = Chain({5}, {DenseLayer(9), DenseLayer(2)});
  const EmulatedGpu exact(CudaPath::kAuto, {.multiprocessors = 1});
  const NamedTensors expected = Course(*exact.backend, graph, 1).Train();
  const auto rounds = [](const cuda::MatmulCall& call) {
    return call.bf16 || call.tf32;
  };
  for (const Precision precision : {Precision::kTf32, Precision::kBf16}) {
    const EmulatedGpu gpu(CudaPath::kAuto,
                          {.multiprocessors = 1, .lacks_algorithm = rounds});
    ExpectAllNear(
        Course(*gpu.backend, graph, 1, {.precision = precision}).Train(),
        expected, 0);
    EXPECT_GT(gpu.device->counters().products_run, 0);
    EXPECT_EQ(gpu.device->counters().products_run,
              exact.device->counters().products_run);
  }
}

TEST(EmulatedTraining, AHangAtAnyWaitEndsTheJobWithoutAnEndlessCall) {
  for (int allowed = 0;; ++allowed) {
    std::optional<int> left;
    const auto hangs = [&] { return left && (*left)-- == 0; };
    const EmulatedGpu gpu(CudaPath::kAuto,
                          {.multiprocessors = 1, .hangs = hangs});
    absl::Status status;
    {
      Course course(*gpu.backend, Chain({5}, {DenseLayer(2)}), 1);
      left = allowed;
      status = course.Step();
      left.reset();
    }
    EXPECT_EQ(gpu.device->counters().endless_waits, 0);
    if (status.ok()) {
      EXPECT_GT(allowed, 3);
      break;
    }
    ASSERT_TRUE(IsError(status, absl::StatusCode::kUnavailable, {"hangs"}));
  }
}

}  // namespace
}  // namespace reflexd
