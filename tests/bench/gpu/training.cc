// One step of training each policy on the GPU.

#include <numeric>
#include <ostream>

#include "core/base/random.h"
#include "core/train/trainer.h"
#include "tests/bench/gpu/gpu_bench.h"

namespace reflexd {

absl::StatusOr<Times> TimeTraining(Backend& backend, const Graph& graph,
                                   int64_t window, int64_t batch,
                                   double seconds) {
  Random random(1);
  Arrays arrays;
  for (const Port& port : {graph.inputs()[0], graph.outputs()[0]}) {
    Shape shape = graph.shape(port.value);
    shape.insert(shape.begin(), batch);
    if (!graph.states().empty()) shape.insert(shape.begin(), window);
    Tensor& tensor = arrays[port.name] = Tensor::Filled(shape, 0);
    for (float& value : tensor.values) value = random.Uniform(1);
  }
  ASSIGN_OR_RETURN(const auto plan, MakePlan(graph));
  std::vector<std::string> notices;
  ASSIGN_OR_RETURN(const Dataset data,
                   Dataset::From(std::move(arrays), *plan, {}, notices));
  std::vector<int64_t> all(batch);
  std::iota(all.begin(), all.end(), 0);
  const Dataset gathered = data.Take(all, 0, window);
  ASSIGN_OR_RETURN(
      const auto trainer,
      Trainer::Create(backend, graph, {.batch_size = batch, .window = window}));
  const auto step = [&] {
    RETURN_IF_ERROR(trainer->Accumulate(gathered, /*continues=*/false));
    return trainer->Step().status();
  };
  // The first steps load the libraries and record the graphs.
  for (int i = 0; i < 4; ++i) RETURN_IF_ERROR(step());
  return TimeFor(seconds, step);
}

absl::Status BenchTraining(const Bench& bench, std::ostream& results) {
  ASSIGN_OR_RETURN(const auto gpu, bench.OpenGpu());
  absl::PrintF(
      "One step of Adam, from a batch on the host to its loss, in µs.\n\n"
      "| policy | window | batch | median | p99 |\n"
      "| --- | --- | --- | --- | --- |\n");
  for (const char* policy : kPolicies) {
    ASSIGN_OR_RETURN(const Graph graph, bench.Policy(policy));
    const bool recurrent = !graph.states().empty();
    const int64_t window = recurrent ? 32 : 1;
    for (const int64_t rows : {1024, 16384}) {
      const int64_t batch = bench.rehearsal ? 1 : rows / window;
      ASSIGN_OR_RETURN(
          const Times times,
          TimeTraining(*gpu, graph, window, batch, kMeasuredSeconds));
      absl::PrintF("| %s | %d | %d | %.0f | %.0f |\n", policy, window, batch,
                   times.median, times.p99);
      results << absl::StreamFormat(
                     R"({"policy": "%s", "window": %d, "batch": %d, )"
                     R"("microseconds": %f})",
                     policy, window, batch, times.median)
              << std::endl;
      if (bench.rehearsal) break;
    }
  }
  return absl::OkStatus();
}

}  // namespace reflexd
