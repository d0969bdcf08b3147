// Steps on one thread, each beside a peer: ONNX Runtime, the core's peak, a
// smaller model, or fp32 weights. Prints a line of JSON for each.
//
//   kernel_bench FOLDER      It has NAME.json and NAME.onnx for each policy.

#include <iostream>
#include <nlohmann/json.hpp>

#include "core/cpu/cpu_backend.h"
#include "core/formats/checkpoint.h"
#include "tests/bench/fma_peak.h"
#include "tests/bench/peers/onnx_policy.h"
#include "tests/bench/statistics.h"
#include "tests/bench/stepping.h"
#include "tests/support/graphs.h"

namespace reflexd {
namespace {

constexpr int kRounds = 31;

Backend& Cpu() {
  static const auto kBackend = Must(NewCpuBackend());
  return *kBackend;
}

// A graph with its own input.
struct Subject {
  Subject(const Graph& graph, int64_t rows, Precision precision = {})
      : weights(graph.ParameterCount()),
        input(InputFor(graph, rows)),
        stepper(Cpu(), graph, {&input, 1}, rows, precision) {}

  static Tensor InputFor(const Graph& graph, int64_t rows) {
    Random random(1);
    return RandomTensor({rows, graph.size(graph.inputs()[0].value)}, random, 2);
  }

  void Step() { stepper.Step(); }

  int64_t weights;
  Tensor input;
  BenchStepper stepper;
};

// Every tensor is made once, outside the timing.
class OnnxStepper {
 public:
  OnnxStepper(const std::string& path, const Tensor& input) : policy_(path) {
    const int64_t rows = input.shape[0];
    output.resize(rows * policy_.output_size());
    for (auto& state : states_) state.resize(rows * policy_.state_size());
    for (const int turn : {0, 1}) {
      bindings_[turn] =
          policy_.Bind(rows, input.values.data(), states_[turn].data(),
                       output.data(), states_[1 - turn].data());
    }
  }

  void Step() {
    policy_.Run(bindings_[turn_]);
    turn_ = 1 - turn_;
  }

  std::vector<float> output;

 private:
  OnnxPolicy policy_;
  std::vector<float> states_[2];
  OnnxPolicy::Binding bindings_[2];
  int turn_ = 0;
};

// Adds both times in microseconds, and ours over the peer's.
template <typename Peer>
void Report(nlohmann::json line, Subject& ours, Peer& peer) {
  Comparison times;
  for (int round = 0; round < kRounds; ++round) {
    times.ours.push_back(MicrosecondsPerStep(ours));
    times.peer.push_back(MicrosecondsPerStep(peer));
  }
  line.update({{"rows", ours.input.shape[0]},
               {"weights", ours.weights},
               {"ours", Median(times.ours)},
               {"peer", Median(times.peer)},
               {"ratio", times.Ratio()},
               {"best_ratio",
                std::ranges::min(times.ours) / std::ranges::min(times.peer)}});
  std::cout << line << std::endl;
}

Graph Policy(const std::string& folder, const std::string& name) {
  return Must(LoadCheckpoint(folder + "/" + name + ".json")).graph;
}

void BesideOnnxRuntime(const std::string& folder, const std::string& name,
                       int64_t rows) {
  Subject ours(Policy(folder, name), rows);
  OnnxStepper peer(folder + "/" + name + ".onnx", ours.input);
  for (int step = 0; step < 3; ++step) {
    ours.Step();
    peer.Step();
    if (const auto same = AllNear(ours.stepper.output(), peer.output, 1e-5);
        !same)
      throw std::runtime_error(std::string("results differ: ") +
                               same.message());
  }
  Report(
      {{"kind", "onnx"}, {"name", name}, {"version", Ort::GetVersionString()}},
      ours, peer);
}

void BesideThePeak(const std::string& name, const Graph& graph, int64_t rows) {
  Subject ours(graph, rows);
  FmaPeak peak;
  int64_t work = 0;
  for (const Node& node : graph.nodes()) {
    for (const Parameter& parameter : node.parameters) {
      if (parameter.tensor->shape.size() == 2)
        work += std::ssize(parameter.tensor->values);
    }
  }
  Report({{"kind", "peak"},
          {"name", name},
          {"work", work * rows},
          {"peer_work", FmaPeak::MultiplyAddsPerStep()}},
         ours, peak);
}

void BesideFp32(const std::string& name, const Graph& graph,
                Precision precision) {
  constexpr int kSteps = 100;
  Subject narrow(graph, 64, precision);
  Subject exact(graph, 64);
  double error = 0;
  double size = 0;
  for (int step = 0; step < kSteps; ++step) {
    narrow.Step();
    exact.Step();
    for (size_t i = 0; i < exact.stepper.output().size(); ++i) {
      const double wanted = exact.stepper.output()[i];
      error = std::max(error, std::abs(narrow.stepper.output()[i] - wanted));
      size = std::max(size, std::abs(wanted));
    }
  }
  for (const int64_t rows : {1, 64}) {
    Subject ours(graph, rows, precision);
    Subject peer(graph, rows);
    Report({{"kind", precision == Precision::kBf16 ? "bf16" : "fp16"},
            {"name", name},
            {"error", error / size}},
           ours, peer);
  }
}

void Run(const std::string& folder) {
  for (const char* name : {"quadrotor", "legged", "recurrent_legged"}) {
    for (const int64_t rows : {1, 64}) BesideOnnxRuntime(folder, name, rows);
  }
  for (const int64_t rows : {64, 256}) {
    for (const auto& [depth, width] :
         {std::pair(256, 128), {512, 256}, {1024, 1024}}) {
      BesideThePeak(absl::StrFormat("%d → %d", depth, width),
                    Chain({depth}, {DenseLayer(width)}), rows);
    }
  }
  BesideThePeak("legged", Policy(folder, "legged"), 64);
  for (const int64_t rows : {1, 64}) {
    Subject large(Policy(folder, "large_legged"), rows);
    Subject small(Policy(folder, "recurrent_legged"), rows);
    Report({{"kind", "size"}, {"peer_weights", small.weights}}, large, small);
  }
  for (const char* name : {"legged", "recurrent_legged", "large_legged"}) {
    for (const Precision precision : {Precision::kBf16, Precision::kFp16})
      BesideFp32(name, Policy(folder, name), precision);
  }
}

}  // namespace
}  // namespace reflexd

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  reflexd::Run(argv[1]);
}
