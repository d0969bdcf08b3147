// One step of each policy on one thread, beside ONNX Runtime.
//
//   kernel_bench POLICY_DIR ONNX_DIR [INSTRUCTION_SET]

#include <onnxruntime_cxx_api.h>

#include <cmath>
#include <cstdio>

#include "core/cpu/cpu_backend.h"
#include "core/formats/checkpoint.h"
#include "tests/bench/statistics.h"
#include "tests/bench/stepping.h"
#include "tests/support/graphs.h"
#include "tests/support/testing.h"

namespace reflexd {
namespace {

constexpr int kRounds = 41;

struct Case {
  const char* policy;
  int64_t rows;
  double target;
};

constexpr Case kCases[] = {
    {"quadrotor", 1, 30},         {"quadrotor", 64, 3},
    {"legged", 1, 1.4},           {"legged", 64, 1.4},
    {"recurrent_legged", 1, 1.4}, {"recurrent_legged", 64, 1.4}};

// With all optimizations on, and every tensor made once, outside the timing.
class Peer {
 public:
  Peer(const Ort::Env& env, const std::string& path, const Graph& graph,
       Tensor& input)
      : output(input.shape[0] * graph.size(graph.outputs()[0].value)),
        session_(env, path.c_str(), OneThread()) {
    const int64_t rows = input.shape[0];
    const int64_t hidden = graph.StateSize();
    for (auto& state : states_) state.resize(rows * hidden);
    for (int turn = 0; turn < 2; ++turn) {
      inputs_[turn].push_back(View(input.values, input.shape));
      outputs_[turn].push_back(View(output, {rows, std::ssize(output) / rows}));
      if (hidden == 0) continue;
      inputs_[turn].push_back(View(states_[turn], {1, rows, hidden}));
      outputs_[turn].push_back(View(states_[1 - turn], {1, rows, hidden}));
    }
  }

  void Step() {
    static constexpr const char* kInputs[] = {"input", "h_in"};
    static constexpr const char* kOutputs[] = {"output", "h_out"};
    session_.Run(options_, kInputs, inputs_[turn_].data(),
                 inputs_[turn_].size(), kOutputs, outputs_[turn_].data(),
                 outputs_[turn_].size());
    turn_ = 1 - turn_;
  }

  std::vector<float> output;

 private:
  static Ort::SessionOptions OneThread() {
    Ort::SessionOptions options;
    options.SetIntraOpNumThreads(1).SetInterOpNumThreads(1);
    options.SetGraphOptimizationLevel(ORT_ENABLE_ALL);
    return options;
  }

  static Ort::Value View(std::vector<float>& values, const Shape& shape) {
    return Ort::Value::CreateTensor(
        Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault),
        values.data(), values.size(), shape.data(), shape.size());
  }

  Ort::Session session_;
  Ort::RunOptions options_;
  std::vector<float> states_[2];
  std::vector<Ort::Value> inputs_[2];
  std::vector<Ort::Value> outputs_[2];
  int turn_ = 0;
};

void Measure(const Case& c, Backend& backend, const Ort::Env& env,
             const std::string& policies, const std::string& exports) {
  const Graph graph =
      Must(LoadCheckpoint(policies + "/" + c.policy + ".json")).graph;
  Random random(1);
  Tensor input =
      RandomTensor({c.rows, graph.size(graph.inputs()[0].value)}, random, 2);
  BenchStepper ours(backend, graph, {&input, 1}, c.rows);
  Peer peer(env, exports + "/" + c.policy + ".onnx", graph, input);
  for (int step = 0; step < 3; ++step) {
    ours.Step();
    peer.Step();
    if (const auto same = AllNear(ours.output(), peer.output, 1e-5); !same) {
      throw std::runtime_error(std::string("results differ: ") +
                               same.message());
    }
  }
  Comparison times;
  for (int round = 0; round < kRounds; ++round) {
    times.ours.push_back(MicrosecondsPerStep(ours));
    times.peer.push_back(MicrosecondsPerStep(peer));
  }
  const double speedup = 1 / times.Ratio();
  absl::PrintF("| %s | %d | %.3g | %.3g | %.2f× | %g× %s |\n", c.policy, c.rows,
               Median(times.ours), Median(times.peer), speedup, c.target,
               Verdict(speedup >= c.target));
  std::fflush(stdout);
}

}  // namespace
}  // namespace reflexd

int main(int argc, char** argv) {
  if (argc < 3) {
    std::fputs("usage: kernel_bench POLICY_DIR ONNX_DIR [INSTRUCTION_SET]\n",
               stderr);
    return 2;
  }
  const auto backend = reflexd::Must(
      reflexd::NewCpuBackend({.instruction_set = argc > 3 ? argv[3] : ""}));
  const Ort::Env env(ORT_LOGGING_LEVEL_ERROR);
  absl::PrintF(
      "| policy | rows | Reflexd %s, µs | ONNX Runtime %s, µs | speed-up | "
      "target |\n| --- | --- | --- | --- | --- | --- |\n",
      backend->description(), Ort::GetVersionString());
  for (const auto& c : reflexd::kCases) {
    reflexd::Measure(c, *backend, env, argv[1], argv[2]);
  }
}
