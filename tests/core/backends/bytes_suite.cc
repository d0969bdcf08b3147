// The part of BackendTest for inputs that arrive as bytes.

#include "core/formats/json.h"
#include "core/plan/sequence.h"
#include "tests/core/backends/backend_suite.h"
#include "tests/support/graphs.h"

namespace reflexd {
namespace {

// Gives back its inputs, two of which are uint8, side by side.
Graph SideBySide(int64_t size) {
  return Must(ReadJson(absl::StrFormat(
                  R"({"inputs": [{"name": "a", "shape": [%d], "dtype": "uint8"},
                                 {"name": "b", "shape": [3]},
                                 {"name": "c", "shape": [2], "dtype": "uint8"}],
                      "layers": [{"type": "concat", "inputs": ["a", "b", "c"]}]})",
                  size)))
      .graph;
}

TEST_P(BackendTest, AnyPortTakesBytesOrFloatsAsTheSameNumbers) {
  Random random(1);
  for (const auto& [size, rows] :
       {std::pair<int64_t, int64_t>{1, 1}, {4, 3}, {37, 70}, {8197, 2}}) {
    // A GPU gives so large a row a launch of its own.
    if (size > 8192 && GetParam().name == "fused") continue;
    const auto executable =
        Must(backend_->Compile(Must(MakePlan(SideBySide(size))), {}));
    const Plan& plan = executable->plan();
    std::vector<std::vector<uint8_t>> bytes(3);
    std::vector<std::vector<float>> floats(3);
    std::vector<float> expected;
    for (int64_t i = 0; i < 3 * rows; ++i) {
      for (int64_t at = 0; at < plan.inputs[i % 3].size; ++at) {
        bytes[i % 3].push_back(static_cast<uint8_t>(random.Below(256)));
        expected.push_back(floats[i % 3].emplace_back(bytes[i % 3].back()));
      }
    }
    const auto lane = Must(executable->NewLane());
    for (const int as_bytes : {0b111, 0b101, 0b010, 0b000}) {
      std::vector<InputValues> inputs(floats.begin(), floats.end());
      for (int port = 0; port < 3; ++port) {
        if ((as_bytes >> port & 1) == 0) continue;
        inputs[port] =
            InputValues::OfBytes(bytes[port].data(), bytes[port].size());
      }
      std::vector<float> actual(expected.size(), -1);
      ASSERT_OK(RunSequences(*executable, *lane,
                             {.rows = rows,
                              .inputs = inputs,
                              .outputs = {actual.data()},
                              .normalizers = &plan.normalizers}));
      EXPECT_TRUE(SameBits(actual, expected))
          << rows << " rows of " << size << ", bytes at " << as_bytes;
    }
  }
}

}  // namespace
}  // namespace reflexd
