// The ways that the CPU takes only for large operands.

#include "absl/strings/str_format.h"
#include "core/cpu/cpu_backend.h"
#include "core/cpu/unpacked_convolution.h"
#include "core/cpu/winograd_convolution.h"
#include "tests/core/backends/layer_cases.h"
#include "tests/support/graphs.h"
#include "tests/support/testing.h"

namespace reflexd {
namespace {

Tensor LastRow(const Tensor& tensor) {
  Tensor row = tensor;
  row.shape[1] = 1;
  row.values.erase(row.values.begin(),
                   row.values.end() - ElementCount(row.shape));
  return row;
}

// With every instruction set, whatever the batch and the threads.
void ExpectTheReferencesResult(const Graph& graph, int64_t rows, double error,
                               Random& random) {
  const std::vector<Tensor> inputs = RandomInputs(graph, 1, rows, random);
  const Tensor expected = RunReference(graph, inputs)[0];
  for (const std::string& name : CpuInstructionSets()) {
    SCOPED_TRACE(name);
    const auto alone = Must(NewCpuBackend({.instruction_set = name}));
    const auto shared =
        Must(NewCpuBackend({.threads = 2, .instruction_set = name}));
    const Tensor all = RunOn(*shared, graph, inputs)[0];
    EXPECT_TRUE(AllNear(all.values, expected.values, error));
    EXPECT_TRUE(SameBits(RunOn(*alone, graph, {LastRow(inputs[0])})[0].values,
                         LastRow(all).values));
  }
}

template <typename Way>
bool EveryConvolutionSuits(const Graph& graph) {
  const auto plan = Must(MakePlan(graph));
  return std::ranges::all_of(plan->program.ops, [](const ops::Op& op) {
    const auto* convolution = op.As<ops::Convolution>();
    return convolution == nullptr || Way::Suits(*convolution);
  });
}

// A convolution with `options`, plain or followed by what fuses into it.
Graph Convolving(const Shape& input, const std::string& options, int kind) {
  const std::string first =
      absl::StrFormat(R"({"type": "convolution", %s, "name": "c")", options);
  const std::string layers[] = {
      first + R"(, "bias": false})", first + R"(, "activation": "silu"})",
      absl::StrFormat(
          R"(%s}, {"type": "convolution", %s, "inputs": ["x"], "name": "d"},
          {"type": "add", "inputs": ["c", "d"], "activation": "relu"})",
          first, options)};
  return Described(absl::StrFormat(
      R"("inputs": [{"name": "x", "shape": %s}], "layers": [%s])",
      ShapeText(input), layers[kind % 3]));
}

TEST(LargeCpuOps, WinogradsSquaresMatchTheReference) {
  const struct {
    Shape input;
    int64_t filters;
    const char* padding;
    int64_t rows;
  } cases[] = {{{12, 12, 32}, 32, "1", 1},
               {{15, 13, 48}, 80, "[0, 1, 2, 1]", 2},
               {{9, 25, 32}, 48, "0", 3},
               {{10, 11, 32}, 32, "[5, 2, 1, 4]", 2},
               // The threads share the panels of the first, and the blocks of
               // the second.
               {{13, 14, 128}, 144, "1", 2},
               {{42, 45, 32}, 32, "1", 4}};
  Random random(1);
  int kind = 0;
  for (const auto& [input, filters, padding, rows] : cases) {
    SCOPED_TRACE(ShapeText(input));
    const Graph graph = Convolving(
        input,
        absl::StrFormat(R"("filters": %d, "kernel": 3, "padding": %s)", filters,
                        padding),
        kind++);
    ASSERT_TRUE(EveryConvolutionSuits<cpu::WinogradConvolution>(graph));
    ExpectTheReferencesResult(graph, rows, 3e-5, random);
  }
}

TEST(LargeCpuOps, UnpackedWeightsMatchTheReference) {
  const struct {
    Shape input;
    const char* window;
    int64_t rows;
  } cases[] = {{{16, 144}, R"("kernel": 5, "padding": 2)", 5},
               {{12, 112}, R"("kernel": 5, "padding": [4, 0])", 3},
               {{23, 128}, R"("kernel": 4)", 1},
               {{64, 176}, R"("kernel": 3, "padding": 1)", 2},
               {{16, 272}, R"("kernel": 5, "padding": [1, 3])", 1},
               {{4, 112}, R"("kernel": 5, "padding": 2)", 3},
               {{14, 176}, R"("kernel": 3, "padding": 1, "stride": 2)", 3},
               {{13, 176}, R"("kernel": 3, "padding": 2, "dilation": 2)", 2},
               {{17, 528}, R"("kernel": 1)", 2}};
  Random random(2);
  int kind = 0;
  for (const auto& [input, window, rows] : cases) {
    SCOPED_TRACE(window);
    const Graph graph = Convolving(
        input, absl::StrFormat(R"("filters": %d, %s)", 128 + kind, window),
        kind);
    ++kind;
    ASSERT_TRUE(EveryConvolutionSuits<cpu::UnpackedConvolution>(graph));
    ExpectTheReferencesResult(graph, rows, 3e-5, random);
  }
}

TEST(LargeCpuOps, AVeryLongKernelIsNotCopiedOutForEachPlace) {
  EXPECT_FALSE(EveryConvolutionSuits<cpu::UnpackedConvolution>(Convolving(
      {64, 16}, R"("filters": 1, "kernel": 8193, "padding": 4096)", 0)));
}

TEST(LargeCpuOps, ManyNarrowLinesMatchTheReference) {
  Random random(3);
  for (const auto& [lines, width] : {std::pair(256, 3), {301, 2}, {700, 15}}) {
    const Graph graph = Described(absl::StrFormat(
        R"("inputs": [{"name": "x", "shape": [%d, %d]}], "layers": [
        {"type": "constant", "shape": [%d], "trained": true, "name": "k"},
        {"type": "arithmetic", "operation": "subtract", "inputs": ["k", "x"]}])",
        lines, width, width));
    ExpectTheReferencesResult(graph, 3, 0, random);
  }
}

}  // namespace
}  // namespace reflexd
