// Long sequences in training, which go to cuDNN whole where they can.

#include "core/plan/reference.h"
#include "tests/core/backends/layer_cases.h"
#include "tests/core/backends/trial.h"
#include "tests/cuda/devices.h"

namespace reflexd {
namespace {

constexpr int64_t kLongSteps = 17;

struct SequenceCase {
  const char* name;
  const char* layers;
  int whole_cells;  // Those that cuDNN can take.
  const char* outputs = nullptr;

  Graph graph() const {
    return Described(absl::StrFormat(
        R"("inputs": [{"name": "x", "shape": [5]}], "layers": [%s]%s)", layers,
        outputs == nullptr ? ""
                           : absl::StrFormat(R"(, "outputs": [%s])", outputs)));
  }
};

const SequenceCase kSequenceCases[] = {
    {"a lone GRU", R"({"type": "gru", "hidden": 3})", 1},
    {"a lone LSTM", R"({"type": "lstm", "hidden": 3})", 1},
    {"a stack",
     R"({"type": "dense", "out": 7, "name": "first"},
        {"type": "gru", "hidden": 6, "name": "middle"},
        {"type": "lstm", "hidden": 9}, {"type": "dense", "out": 2})",
     2},
    {"shared input and result",
     R"({"type": "gru", "hidden": 5, "name": "a"},
        {"type": "lstm", "hidden": 5, "name": "b", "inputs": ["x"]},
        {"type": "add", "inputs": ["a", "b", "x", "a"], "name": "sum"})",
     2, R"({"name": "y", "value": "sum"}, {"name": "z", "value": "b"})"},
    {"c is an output", R"({"type": "lstm", "hidden": 3, "name": "a"})", 0,
     R"({"name": "y", "value": "a"}, {"name": "c", "value": "a:1"})"},
    {"fast tanh", R"({"type": "gru", "hidden": 3, "fast_tanh": true})", 0}};

// With resets at the first step only.
Trial LongTrial(const Graph& graph, int64_t steps = kLongSteps) {
  Random random(steps);
  Trial trial = RandomTrial(graph, steps, 3, random);
  trial.resets = {0, 1, 0};
  trial.resets.resize(steps * 3);
  return trial;
}

void ExpectTrialMatches(Backend& backend, const Graph& graph,
                        const Trial& trial) {
  ExpectAllNear(RunTrial(backend, graph, trial),
                RunTrial(*NewReferenceBackend(), graph, trial), 2e-5);
}

// Windows of several kinds, one after another, whose gradients add up.
NamedTensors TrainOnSeveral(Backend& backend,
                            const std::set<std::string>& frozen) {
  const Graph graph = kSequenceCases[2].graph();
  const auto pass = Must(
      Backprop::Create(backend, graph, {.capacity = 100, .frozen = frozen}));
  for (const int64_t steps : {17, 4, 30, 20, 18}) {
    Trial trial = LongTrial(graph, steps);
    if (steps == 20) trial.resets[10] = 1;
    Must(pass->Forward(trial.window()));
    Must(pass->Backward(trial.output_gradients));
  }
  return Must(pass->Gradients());
}

class RecurrenceTest : public BackendTest {};
INSTANTIATE_TEST_SUITE_P(Emulated, RecurrenceTest,
                         testing::Values(Emulated("engine", CudaPath::kAuto,
                                                  1)),
                         BackendTest::Name);
INSTANTIATE_TEST_SUITE_P(Gpu, RecurrenceTest,
                         testing::Values(Gpu("engine", CudaPath::kAuto)),
                         BackendTest::Name);

TEST_P(RecurrenceTest, EachWiringMatchesTheReference) {
  for (const SequenceCase& c : kSequenceCases) {
    SCOPED_TRACE(c.name);
    const Graph graph = c.graph();
    ExpectTrialMatches(*backend_, graph, LongTrial(graph));
  }
}

TEST_P(RecurrenceTest, WindowsOfEveryKindAddUpWhateverIsFrozen) {
  for (const std::set<std::string>& frozen :
       {std::set<std::string>{}, {"first"}, {"middle"}, {"first", "middle"}}) {
    ExpectAllNear(TrainOnSeveral(*backend_, frozen),
                  TrainOnSeveral(*NewReferenceBackend(), frozen), 2e-5);
  }
}

TEST(EmulatedRecurrence, TakesLongSequencesThatHaveNoResetMidway) {
  for (const SequenceCase& c : kSequenceCases) {
    SCOPED_TRACE(c.name);
    const Graph graph = c.graph();
    const auto calls = [&](const Trial& trial) {
      const EmulatedGpu gpu(CudaPath::kAuto, {.multiprocessors = 1});
      RunTrial(*gpu.backend, graph, trial);
      EXPECT_EQ(gpu.device->counters().live_objects, 0);
      return gpu.device->counters().recurrences_run;
    };
    Trial trial = LongTrial(graph);
    EXPECT_EQ(calls(trial), 2 * c.whole_cells);
    trial.resets.back() = 1;
    EXPECT_EQ(calls(trial), 0);
    EXPECT_EQ(calls(LongTrial(graph, 15)), 0);
  }
}

TEST(EmulatedRecurrence, FollowsThePrecisionOfTheJob) {
  // All of a lone cell's products are cuDNN's.
  const Graph graph = kSequenceCases[0].graph();
  const Trial trial = LongTrial(graph);
  const auto output = [&](Precision precision) {
    const EmulatedGpu gpu(CudaPath::kAuto, {.multiprocessors = 1});
    BackpropOptions options = trial.options();
    options.precision = precision;
    const auto pass = Must(Backprop::Create(*gpu.backend, graph, options));
    return Must(pass->Forward(trial.window()))[0].values;
  };
  const std::vector<float> exact = output(Precision::kFp32);
  for (const Precision precision : {Precision::kTf32, Precision::kBf16}) {
    EXPECT_TRUE(AllNear(output(precision), exact, 1e-2));
    EXPECT_FALSE(AllNear(output(precision), exact, 1e-5));
  }
}

TEST(EmulatedRecurrence, RunsStepByStepAndSaysSoWhereCudnnCannot) {
  const Graph graph = kSequenceCases[2].graph();
  const Trial trial = LongTrial(graph);
  for (const auto& refusal :
       {std::pair{"cudnnCreate", absl::FailedPreconditionError("it is absent")},
        {"cudnnRNNForward", absl::UnimplementedError("NOT_SUPPORTED")}}) {
    const auto refuse = [&](absl::string_view call, int) {
      return call == refusal.first ? refusal.second : absl::OkStatus();
    };
    const EmulatedGpu gpu(CudaPath::kAuto, {.dnn_refusal = refuse});
    ExpectTrialMatches(*gpu.backend, graph, trial);
    const auto pass =
        Must(Backprop::Create(*gpu.backend, graph, trial.options()));
    ASSERT_OK(pass->Forward(trial.window()));
    EXPECT_THAT(pass->notices(), testing::HasSubstr(absl::StrFormat(
                                     "step by step, without cuDNN (%s)",
                                     refusal.second.message())));
  }
}

}  // namespace
}  // namespace reflexd
