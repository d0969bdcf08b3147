// The emulator's own rules: each must refuse what CUDA would.

#include <cmath>
#include <thread>

#include "tests/cuda/emulator/address_space.h"
#include "tests/cuda/emulator/grid.h"
#include "tests/cuda/emulator/operands.h"
#include "tests/cuda/emulator/simt.h"
#include "tests/cuda/support.h"

namespace reflexd::emulator {
namespace {

using cuda::Barrier;
using cuda::Load;
using cuda::Store;
using cuda::ThreadIndex;
using testing::ElementsAre;

testing::AssertionResult Fails(const absl::Status& status, const char* words) {
  return IsError(status, absl::StatusCode::kInternal, {words});
}

float* Shared() { return static_cast<float*>(cuda::SharedMemory()); }

// Two blocks of 64 threads and 64 floats, in both orders.
absl::Status RunBothWays(absl::FunctionRef<void()> kernel) {
  RETURN_IF_ERROR(RunGrid({2, 64, 256, false}, kernel).status);
  return RunGrid({2, 64, 256, true}, kernel).status;
}

TEST(EmulatorGrid, BarriersAndShufflesPassValues) {
  int threads = 0;
  EXPECT_OK(RunBothWays([&] {
    const int i = ThreadIndex();
    Store(Shared() + i, static_cast<float>(i));
    Barrier();
    EXPECT_EQ(cuda::ShuffleXor(Load(Shared() + 63 - i), 5), 63 - (i ^ 5));
    ++threads;
  }));
  EXPECT_EQ(threads, 2 * 2 * 64);
}

TEST(EmulatorGrid, CatchesAWriteThatOvertakesARead) {
  EXPECT_TRUE(Fails(RunBothWays([] {
                      Store(Shared() + ThreadIndex(), 1.0F);
                      Barrier();
                      if (ThreadIndex() == 0) Load(Shared() + 40);
                      Store(Shared() + ThreadIndex(), 2.0F);
                    }),
                    "barrier is missing"));
}

TEST(EmulatorGrid, CatchesBadAccesses) {
  auto* global = static_cast<float*>(NewRegion(Space::kDevice, 256));
  float host = 0;
  const auto fails = [](const char* words, absl::FunctionRef<void()> kernel) {
    return Fails(RunBothWays(kernel), words);
  };
  EXPECT_TRUE(fails("out of bounds",
                    [] { Store(Shared() + ThreadIndex() + 1, 0.0F); }));
  EXPECT_TRUE(
      fails("out of bounds", [&] { Load(global + ThreadIndex() - 1); }));
  EXPECT_TRUE(fails("before it is written", [] { Load(Shared()); }));
  EXPECT_TRUE(fails("host address", [&] { Load(&host); }));
  EXPECT_TRUE(fails("misaligned",
                    [&] { Load(reinterpret_cast<double*>(global + 1)); }));
  EXPECT_TRUE(
      fails("another block", [&] { Store(global + ThreadIndex(), 0.0F); }));
  DeleteRegion(global);
  EXPECT_TRUE(fails("out of bounds", [&] { Load(global); }));
}

TEST(EmulatorGrid, AnAddressJustBeforeAnyRegionIsOutOfBounds) {
  for (int i = 0; i <= 1 << 16; ++i) {  // Once round all regions.
    auto* region = static_cast<float*>(NewRegion(Space::kDevice, 4));
    ASSERT_TRUE(IsDeviceAddress(region - 1)) << i;
    ASSERT_EQ(Locate(region - 1, 4).region, nullptr) << i;
    DeleteRegion(region);
  }
}

TEST(EmulatorGrid, CatchesDivergence) {
  EXPECT_TRUE(Fails(RunBothWays([] {
                      if (ThreadIndex() < 32) Barrier();
                    }),
                    "reach a barrier"));
  EXPECT_TRUE(Fails(RunBothWays([] {
                      if (ThreadIndex() != 7) cuda::ShuffleXor(0, 1);
                    }),
                    "reach a shuffle"));
}

class EmulatorRuntime : public testing::Test {
 protected:
  void TearDown() override {
    for (void* address : memory_) gpu_.Free(address);
    gpu_.DestroyStream(stream_);
  }

  float* Put(const std::vector<float>& values) {
    const int64_t bytes = std::ssize(values) * 4;
    void* address = memory_.emplace_back(Must(gpu_.Allocate(bytes)));
    Must(gpu_.CopyToDevice(stream_, address, values.data(), bytes));
    Must(gpu_.Synchronize(stream_, 0));
    return static_cast<float*>(address);
  }

  std::vector<float> Get(const void* address, int64_t count) {
    std::vector<float> values(count);
    Must(gpu_.CopyToHost(stream_, values.data(), address, count * 4));
    Must(gpu_.Synchronize(stream_, 0));
    return values;
  }

  // [1 3 5; 2 4 6] [1 0; 0 -1; 1 1], each with one row of padding.
  cuda::MatmulCall Product() {
    constexpr auto kFloat = cuda::DataType::kFloat;
    return {.a = {Put({1, 2, NAN, 3, 4, NAN, 5, 6}), kFloat, 2, 3, 3},
            .b = {Put({1, 0, 1, NAN, 0, -1, 1}), kFloat, 3, 2, 4},
            .d = {Put({9, 9, 9, 9, 9}), kFloat, 2, 2, 3}};
  }

  Emulator gpu_;
  const cuda::StreamHandle stream_ = Must(gpu_.CreateStream({}));
  std::vector<void*> memory_;
};

TEST_F(EmulatorRuntime, WorkWaitsForItsStreamAndKnowsWhichSideAPointerIsOn) {
  float* device = Put({1});
  float host = 0;
  ASSERT_OK(gpu_.CopyToHost(stream_, &host, device, 4));
  EXPECT_EQ(host, 0);
  ASSERT_OK(gpu_.Synchronize(stream_, 0));
  EXPECT_EQ(host, 1);
  EXPECT_TRUE(Fails(gpu_.CopyToHost(stream_, device, &host, 4), "invalid"));
  EXPECT_TRUE(Fails(gpu_.CopyToHost(stream_, &host, device, 5), "invalid"));
}

TEST_F(EmulatorRuntime, ProductsAreColumnMajorWithABiasForEachRow) {
  cuda::MatmulCall call = Product();
  ASSERT_OK(gpu_.Matmul(stream_, call));
  EXPECT_THAT(Get(call.d.data, 5), ElementsAre(6, 8, 9, 2, 2));
  call.epilogue = cuda::Epilogue::kReluBias;
  call.bias = Put({-3, 10});
  ASSERT_OK(gpu_.Matmul(stream_, call));
  EXPECT_THAT(Get(call.d.data, 5), ElementsAre(3, 18, 9, 0, 12));
}

TEST_F(EmulatorRuntime, ProductsRefuseWhatCublasLtDoes) {
  const auto refuses = [&](const char* words, auto change) {
    cuda::MatmulCall call = Product();
    change(call);
    return Fails(gpu_.Matmul(stream_, call), words);
  };
  EXPECT_TRUE(refuses("leading", [](auto& c) { c.b.leading = 2; }));
  EXPECT_TRUE(refuses("shapes", [](auto& c) { c.transpose_a = true; }));
  EXPECT_TRUE(
      refuses("types", [](auto& c) { c.a.type = cuda::DataType::kHalf; }));
  EXPECT_TRUE(
      refuses("bias", [](auto& c) { c.epilogue = cuda::Epilogue::kBias; }));
  EXPECT_TRUE(refuses("overlaps", [](auto& c) { c.d.data = c.b.data; }));
  EXPECT_TRUE(refuses("shapes", [](auto& c) { c.transpose_b = true; }));
  EXPECT_TRUE(refuses("another result", [](auto& c) { c.batch = 2; }));
  EXPECT_TRUE(refuses("aligned", [](auto& c) {
    c.batch = 2;
    c.a.batch_stride = 8;
  }));
  EXPECT_TRUE(refuses("aligned", [&](auto& c) { c.a.data = Put({0, 0}) + 1; }));
}

TEST_F(EmulatorRuntime, ACaptureRecordsAndAForbiddenCallSpoilsIt) {
  float* device = Put({1});
  ASSERT_OK(gpu_.BeginCapture(stream_));
  ASSERT_OK(gpu_.Zero(stream_, device, 4));
  std::jthread([&] {
    gpu_.Free(Must(gpu_.Allocate(4)));  // The capture is thread-local.
    EXPECT_TRUE(Fails(gpu_.EndCapture(stream_).status(), "did not begin"));
  }).join();
  const cuda::GraphHandle graph = Must(gpu_.EndCapture(stream_));
  EXPECT_THAT(Get(device, 1), ElementsAre(1));
  ASSERT_OK(gpu_.LaunchGraph(stream_, graph));
  EXPECT_THAT(Get(device, 1), ElementsAre(0));
  gpu_.DestroyGraph(graph);

  const cuda::MatmulCall never_run = Product();
  for (const auto& call : std::vector<std::function<absl::Status()>>{
           [&] { return gpu_.Allocate(4).status(); },
           [&] { return gpu_.Synchronize(stream_, 0); },
           [&] { return gpu_.Matmul(stream_, never_run); }}) {
    ASSERT_OK(gpu_.BeginCapture(stream_));
    EXPECT_TRUE(Fails(call(), "while capturing"));
    EXPECT_TRUE(Fails(gpu_.EndCapture(stream_).status(), "spoiled"));
  }
}

TEST(NarrowFormats, RoundToTheNearestEvenValue) {
  EXPECT_EQ(RoundToHalf(1), 0x3c00);
  EXPECT_EQ(RoundToHalf(-65504), 0xfbff);
  EXPECT_EQ(RoundToHalf(65520), 0x7c00);
  EXPECT_EQ(RoundToHalf(0x1p-24F), 1);
  EXPECT_EQ(RoundToBfloat16(-2), 0xc000);
  EXPECT_TRUE(std::isnan(FromHalf(RoundToHalf(NAN))));
  EXPECT_TRUE(std::isnan(FromBfloat16(RoundToBfloat16(NAN))));
  const auto check = [](auto round, auto widen, uint16_t largest) {
    for (uint16_t bits = 0; bits < largest; ++bits) {
      const float low = widen(bits);
      const float middle = low + (widen(bits + 1) - low) / 2;
      ASSERT_EQ(round(low), bits);
      ASSERT_EQ(round(std::nextafter(middle, 0.0F)), bits);
      ASSERT_EQ(round(middle), bits + bits % 2);
      ASSERT_EQ(round(std::nextafter(middle, INFINITY)), bits + 1);
    }
  };
  check(RoundToHalf, FromHalf, 0x7bff);
  check(RoundToBfloat16, FromBfloat16, 0x7f7f);
}

}  // namespace
}  // namespace reflexd::emulator
