// Times both sides of each threshold that was chosen by counting.

#include <climits>

#include "core/base/machine.h"
#include "core/cpu/cpu_backend.h"
#include "core/formats/json.h"
#include "tests/bench/gpu/gpu_bench.h"

namespace reflexd {
namespace {

constexpr double kSweptSeconds = 0.05;

absl::StatusOr<Graph> TwoHiddenLayers(int64_t width) {
  ASSIGN_OR_RETURN(Checkpoint checkpoint,
                   ReadJson(absl::StrFormat(R"({
      "inputs": [{"name": "input", "shape": [32]}], "seed": 1, "layers": [
        {"type": "dense", "out": %d, "activation": "elu"},
        {"type": "dense", "out": %d, "activation": "elu"},
        {"type": "dense", "out": 8}]})",
                                            width, width)));
  return std::move(checkpoint.graph);
}

absl::Status SweepPaths(const Bench& bench) {
  ASSIGN_OR_RETURN(const auto fused, bench.OpenGpu({CudaPath::kFused}));
  ASSIGN_OR_RETURN(const auto graphed, bench.OpenGpu({CudaPath::kGraph}));
  absl::PrintF(
      "A step's path, in µs. The fused kernel is taken up to 16,384 "
      "multiply-adds a row, and up to 524,288 while each row has a "
      "multiprocessor.\n\n"
      "| multiply-adds a row | rows | fused | graph |\n"
      "| --- | --- | --- | --- |\n");
  for (const int64_t width : bench.Sizes({64, 112, 256, 512, 704, 1024})) {
    ASSIGN_OR_RETURN(const Graph graph, TwoHiddenLayers(width));
    ASSIGN_OR_RETURN(const auto plan, MakePlan(graph));
    for (const int64_t rows : bench.Sizes({1, 32, 128, 512, 4096})) {
      ASSIGN_OR_RETURN(const Times one,
                       TimeSteps(*fused, graph, rows, kSweptSeconds));
      ASSIGN_OR_RETURN(const Times other,
                       TimeSteps(*graphed, graph, rows, kSweptSeconds));
      absl::PrintF("| %d | %d | %.1f | %.1f |\n", plan->work_per_row, rows,
                   one.median, other.median);
    }
  }
  return absl::OkStatus();
}

absl::Status SweepTiles(const Bench& bench) {
  ASSIGN_OR_RETURN(const Graph graph, bench.Policy("quadrotor"));
  absl::PrintF(
      "\nThe quadrotor's step by the blocks for each multiprocessor, in µs. "
      "The "
      "default is %d.\n\n| blocks | rows | median |\n| --- | --- | --- |\n",
      CudaOptions().blocks_per_multiprocessor);
  for (const int64_t blocks : bench.Sizes({1, 2, 4, 8, 16})) {
    ASSIGN_OR_RETURN(
        const auto gpu,
        bench.OpenGpu({.blocks_per_multiprocessor = static_cast<int>(blocks)}));
    for (const int64_t rows : bench.Sizes({256, 1024, 4096})) {
      ASSIGN_OR_RETURN(const Times times,
                       TimeSteps(*gpu, graph, rows, kSweptSeconds));
      absl::PrintF("| %d | %d | %.1f |\n", blocks, rows, times.median);
    }
  }
  return absl::OkStatus();
}

absl::Status SweepWindows(const Bench& bench) {
  ASSIGN_OR_RETURN(
      const Graph graph,
      bench.Policy(bench.rehearsal ? "quadrotor" : "recurrent_legged"));
  ASSIGN_OR_RETURN(const auto whole, bench.OpenGpu({.least_rnn_steps = 1}));
  ASSIGN_OR_RETURN(const auto stepwise,
                   bench.OpenGpu({.least_rnn_steps = INT_MAX}));
  constexpr int64_t kBatch = 64;
  absl::PrintF(
      "\nTraining a GRU on %d sequences, in µs. cuDNN takes windows of %d "
      "steps "
      "or more.\n\n| window | cuDNN | step by step |\n| --- | --- | --- |\n",
      kBatch, CudaOptions().least_rnn_steps);
  for (const int64_t window : bench.Sizes({2, 4, 8, 16, 32, 64, 128})) {
    ASSIGN_OR_RETURN(const Times one, TimeTraining(*whole, graph, window,
                                                   kBatch, kSweptSeconds));
    ASSIGN_OR_RETURN(const Times other, TimeTraining(*stepwise, graph, window,
                                                     kBatch, kSweptSeconds));
    absl::PrintF("| %d | %.0f | %.0f |\n", window, one.median, other.median);
  }
  return absl::OkStatus();
}

absl::Status SweepTrainingDevices(const Bench& bench) {
  ASSIGN_OR_RETURN(const Graph graph, bench.Policy("legged"));
  ASSIGN_OR_RETURN(const auto plan, MakePlan(graph));
  ASSIGN_OR_RETURN(const auto gpu, bench.OpenGpu());
  const int threads = AvailableCores();
  ASSIGN_OR_RETURN(const auto cpu, NewCpuBackend({.threads = threads}));
  absl::PrintF(
      "\nA training step on each device, in µs. `auto` takes the GPU from 268 "
      "million multiply-adds a batch.\n\n"
      "| millions | GPU | %d CPU threads |\n| --- | --- | --- |\n",
      threads);
  for (const int64_t batch : bench.Sizes({8, 32, 128, 512, 2048, 8192})) {
    ASSIGN_OR_RETURN(const Times one,
                     TimeTraining(*gpu, graph, 1, batch, kSweptSeconds));
    ASSIGN_OR_RETURN(const Times other,
                     TimeTraining(*cpu, graph, 1, batch, kSweptSeconds));
    absl::PrintF("| %d | %.0f | %.0f |\n",
                 plan->work_per_row * batch / 1'000'000, one.median,
                 other.median);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Sweep(const Bench& bench) {
  RETURN_IF_ERROR(SweepPaths(bench));
  RETURN_IF_ERROR(SweepTiles(bench));
  RETURN_IF_ERROR(SweepWindows(bench));
  return SweepTrainingDevices(bench);
}

}  // namespace reflexd
