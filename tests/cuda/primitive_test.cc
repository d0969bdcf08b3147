// Each primitive against its scalar definition: in the engine, and served alone
// on both paths.

#include <algorithm>
#include <cmath>
#include <set>

#include "tests/cuda/devices.h"
#include "tests/cuda/primitive_cases.h"

namespace reflexd {
namespace {

// Near, or the same kind of non-finite value. Long sums get more room.
testing::AssertionResult Agree(std::vector<float> actual,
                               std::vector<float> expected) {
  float size = 1;
  for (size_t i = 0; i < expected.size(); ++i) {
    if (actual[i] == expected[i] ||
        (std::isnan(actual[i]) && std::isnan(expected[i]))) {
      actual[i] = expected[i] = 0;
    }
    if (std::isfinite(expected[i]))
      size = std::max(size, std::abs(expected[i]));
  }
  return AllNear(actual, expected, 5e-6 * std::min(size, 10.0F), 1e-5);
}

// With `shift`, no operand is aligned. Returns all operands as they end up.
std::vector<std::vector<float>> RunInEngine(Engine& engine, CaseData& data,
                                            int shift) {
  std::vector<float*> addresses;
  for (const std::vector<float>& operand : data.values) {
    addresses.push_back(Must(engine.Allocate(std::ssize(operand) + shift)) +
                        shift);
    Must(engine.Write(operand, addresses.back()));
  }
  Must(engine.Run(data.source.primitive, data.CallAt(addresses)));
  std::vector<std::vector<float>> after = data.values;
  for (size_t i = 0; i < after.size(); ++i) {
    Must(engine.Read(addresses[i], absl::MakeSpan(after[i])));
  }
  return after;
}

void ExpectEngineMatches(Engine& engine,
                         const std::vector<PrimitiveCase>& cases) {
  for (const PrimitiveCase& c : cases) {
    for (const auto& [rows, shift] : {std::pair{1, 0}, {3, 1}}) {
      SCOPED_TRACE(absl::StrFormat("%s, %d rows", c.name, rows));
      CaseData data(c, rows);
      const auto expected = data.Expected();
      const auto first = RunInEngine(engine, data, shift);
      const auto second = RunInEngine(engine, data, shift);
      for (size_t i = 0; i < expected.size(); ++i) {
        EXPECT_TRUE(Agree(first[i], expected[i])) << "operand " << i;
        EXPECT_TRUE(SameBits(first[i], second[i])) << "operand " << i;
      }
    }
  }
}

// The case as a model whose shared inputs are its weights.
std::shared_ptr<const Plan> PlanOf(const CaseData& data) {
  auto plan = std::make_shared<Plan>();
  ops::Program& program = plan->program;
  ops::Op& op = program.ops.emplace_back(ops::Op{data.source.primitive});
  for (int i = 0; i < std::ssize(data.values); ++i) {
    using enum ops::Buffer::Kind;
    const int64_t size = data.arguments[i].size;
    const bool input = i < std::ssize(data.source.inputs);
    (input ? op.inputs : op.outputs).push_back(i);
    if (data.arguments[i].shared) {
      program.buffers.push_back(
          {kConstant, size, 0,
           std::make_shared<Tensor>(Tensor{{size}, data.values[i]})});
      continue;
    }
    program.buffers.push_back({input ? kInput : kValue, size});
    (input ? program.inputs : program.outputs).push_back(i);
    (input ? plan->inputs : plan->outputs).push_back({size});
  }
  return plan;
}

void ExpectServedMatches(Executable& executable, CaseData& data) {
  const auto expected = data.Expected();
  std::vector<InputValues> inputs;
  std::vector<float*> outputs;
  const ops::Program& program = executable.plan().program;
  for (const int i : program.inputs) inputs.emplace_back(data.values[i]);
  for (const int i : program.outputs) outputs.push_back(data.values[i].data());
  std::vector<uint8_t> finite(data.rows, 7);
  ASSERT_OK(
      Must(executable.NewLane())
          ->Run({data.rows, inputs.data(), outputs.data(), nullptr, nullptr,
                 &executable.plan().normalizers, finite.data()}));
  std::vector<uint8_t> wanted(data.rows, 1);
  for (const int i : program.outputs) {
    EXPECT_TRUE(Agree(data.values[i], expected[i])) << "operand " << i;
    for (size_t at = 0; at < expected[i].size(); ++at) {
      if (!std::isfinite(expected[i][at])) {
        wanted[at / program.buffers[i].size] = 0;
      }
    }
  }
  EXPECT_EQ(finite, wanted);
}

class EngineTest : public BackendTest {
 protected:
  void ExpectMatches(const std::vector<PrimitiveCase>& cases) {
    const auto engine = Must(backend_->NewEngine());
    ExpectEngineMatches(*engine, cases);
  }
};
INSTANTIATE_TEST_SUITE_P(Emulated, EngineTest,
                         testing::Values(Emulated("engine", CudaPath::kAuto,
                                                  1)),
                         BackendTest::Name);
INSTANTIATE_TEST_SUITE_P(Gpu, EngineTest,
                         testing::Values(Gpu("engine", CudaPath::kAuto)),
                         BackendTest::Name);

TEST_P(EngineTest, ElementwisePrimitivesMatch) {
  ExpectMatches(ElementwiseCases());
}
TEST_P(EngineTest, SumsMatch) { ExpectMatches(SumCases()); }
TEST_P(EngineTest, WindowsMatch) { ExpectMatches(WindowCases()); }

TEST(EmulatedEngine, SumsMatchWhereCublasLtHasNoAlgorithm) {
  const EmulatedGpu gpu(
      CudaPath::kAuto,
      {.multiprocessors = 1, .lacks_algorithm = [](auto&) { return true; }});
  ExpectEngineMatches(*Must(gpu.backend->NewEngine()), SumCases());
  EXPECT_EQ(gpu.device->counters().products_run, 0);
}

TEST_P(EngineTest, MemoryStartsAsZerosAndIsCopiedInOrder) {
  const auto engine = Must(backend_->NewEngine());
  float* memory = Must(engine->Allocate(6));
  ASSERT_OK(engine->Write({1, 2}, memory));
  ASSERT_OK(engine->Copy(memory, 2, memory + 3));
  ASSERT_OK(engine->Zero(memory + 1, 1));
  std::vector<float> values(6, NAN);
  ASSERT_OK(engine->Read(memory, absl::MakeSpan(values)));
  EXPECT_THAT(values, testing::ElementsAre(1, 0, 0, 1, 2, 0));
}

TEST_P(EngineTest, AValueBeyondTheKernelsIndicesIsRefused) {
  const auto engine = Must(backend_->NewEngine());
  const ops::Argument x{Must(engine->Allocate(1)), 1 << 20};
  EXPECT_TRUE(
      IsInvalid(engine->Run(ops::Noise{}, {1 << 11, {}, {x}}), {"fewer rows"}));
}

class ServedPrimitiveTest : public BackendTest {
 protected:
  void ExpectMatches(const std::vector<PrimitiveCase>& cases) {
    using enum PrimitiveCase::Served;
    for (const PrimitiveCase& c : cases) {
      if (c.served == kNever) continue;
      SCOPED_TRACE(c.name);
      CaseData data(c, 3);
      const auto executable = backend_->Compile(PlanOf(data), {});
      if (c.served == kInAGraph && GetParam().name == "fused") {
        EXPECT_TRUE(IsInvalid(executable, {"fused kernel"}));
        continue;
      }
      ASSERT_OK(executable);
      ExpectServedMatches(**executable, data);
    }
  }
};
// Three rows in a bucket of four, or in tiles of one.
INSTANTIATE_TEST_SUITE_P(
    Emulated, ServedPrimitiveTest,
    testing::Values(Emulated("fused", CudaPath::kFused, 1, 4),
                    Emulated("graph", CudaPath::kGraph, 1, 4)),
    BackendTest::Name);
INSTANTIATE_TEST_SUITE_P(Gpu, ServedPrimitiveTest,
                         testing::Values(Gpu("fused", CudaPath::kFused, 4),
                                         Gpu("graph", CudaPath::kGraph, 4)),
                         BackendTest::Name);

TEST_P(ServedPrimitiveTest, ElementwisePrimitivesMatch) {
  ExpectMatches(ElementwiseCases());
}
TEST_P(ServedPrimitiveTest, SumsMatch) { ExpectMatches(SumCases()); }
TEST_P(ServedPrimitiveTest, WindowsMatch) { ExpectMatches(WindowCases()); }

TEST(PrimitiveCases, CoverEveryPrimitive) {
  std::set<size_t> covered;
  for (const auto& cases : {ElementwiseCases(), SumCases(), WindowCases()}) {
    for (const PrimitiveCase& c : cases) covered.insert(c.primitive.index());
  }
  EXPECT_EQ(covered.size(), std::variant_size_v<ops::Primitive>);
}

TEST(EmulatedEngine, UsesCudnnForWindowsAndHasNothingToRemark) {
  const EmulatedGpu gpu(CudaPath::kAuto, {.multiprocessors = 1});
  const auto engine = Must(gpu.backend->NewEngine());
  int64_t convolutions = 0;
  for (const PrimitiveCase& c : WindowCases()) {
    CaseData data(c, 2);
    RunInEngine(*engine, data, 0);
    convolutions += c.name.starts_with("convolution") ? 1 : 0;
  }
  EXPECT_EQ(gpu.device->counters().convolutions_run, convolutions);
  EXPECT_GE(gpu.device->counters().pools_run, 16);
  EXPECT_EQ(engine->notices(), "");
}

TEST(EmulatedEngine, RunsTheWindowsThatCudnnDeclinesAndSaysSo) {
  const auto decline = [](absl::string_view call, int) {
    return call == "cudnnCreate" ? absl::OkStatus()
                                 : absl::UnimplementedError("NOT_SUPPORTED");
  };
  const EmulatedGpu gpu(CudaPath::kAuto,
                        {.multiprocessors = 1, .dnn_refusal = decline});
  const auto engine = Must(gpu.backend->NewEngine());
  ExpectEngineMatches(*engine, WindowCases());
  EXPECT_THAT(engine->notices(),
              testing::HasSubstr("runs in our own, slower kernel"));
  EXPECT_EQ(gpu.device->counters().convolutions_run, 0);
}

}  // namespace
}  // namespace reflexd
