// Our calls to the real cuDNN, as far as they go without a GPU. It builds and
// checks the descriptors. Stand-ins take the calls that need a device, and ask
// it what they were given.

#include <array>
#include <string>

#include "absl/strings/str_format.h"
#include "core/cuda/cudnn_handle.h"
#include "core/cuda/queue.h"
#include "tests/support/testing.h"

namespace reflexd::cuda {
namespace {

using Dims = std::array<int, 4>;
using testing::ElementsAre;

#define ASK(name, ...)                                                     \
  EXPECT_EQ(SharedLibrary(real->library)                                   \
                .Find<decltype(&cudnn##name)>("cudnn" #name)(__VA_ARGS__), \
            CUDNN_STATUS_SUCCESS)

// The stand-ins are plain functions, so they share these.
const CudnnApi* real = nullptr;
int stand_in_calls = 0;
float marks[12];  // Addresses to tell the operands apart by.

cudnnStatus_t Counted() {
  ++stand_in_calls;
  return CUDNN_STATUS_SUCCESS;
}

// The numbers of the marks that these are.
template <typename... Pointers>
std::vector<int64_t> Marks(Pointers... pointers) {
  return {static_cast<const float*>(pointers) - marks...};
}

float Scalar(const void* address) {
  return *static_cast<const float*>(address);
}

TensorDescriptor Described(cudnnTensorDescriptor_t tensor) {
  TensorDescriptor result;
  auto& [d, s] = result;
  cudnnDataType_t type{};
  ASK(GetTensor4dDescriptor, tensor, &type, &d[0], &d[1], &d[2], &d[3], &s[0],
      &s[1], &s[2], &s[3]);
  EXPECT_EQ(type, CUDNN_DATA_FLOAT);
  return result;
}

class RealCudnn : public testing::Test {
 protected:
  void SetUp() override {
    const auto loaded = CudnnApi::Load();
    if (!loaded.ok()) GTEST_SKIP() << loaded.status().message();
    real = *loaded;
    stand_in_calls = 0;
    api_.emplace(*real).Destroy = [](auto) { return CUDNN_STATUS_SUCCESS; };
    dnn_.emplace(*api_, nullptr);
  }

  std::optional<CudnnApi> api_;
  std::optional<CudnnHandle> dnn_;
};

// No two of its settings can be swapped unnoticed.
ConvolutionProblem UnevenConvolution(ConvolutionProblem::Pass pass) {
  return {pass,         Nhwc(2, 11, 17, 4),
          {6, 2, 3, 2}, Nhwc(2, 7, 6, 6),
          {2, 1},       {2, 3},
          {1, 2},       2};
}

cudnnStatus_t CheckConvolution(cudnnConvolutionDescriptor_t convolution,
                               cudnnTensorDescriptor_t x,
                               cudnnFilterDescriptor_t filter,
                               cudnnTensorDescriptor_t y) {
  const ConvolutionProblem wanted = UnevenConvolution({});
  EXPECT_TRUE(Described(x) == wanted.x && Described(y) == wanted.y);
  Dims d{};
  ASK(GetConvolution2dForwardOutputDim, convolution, x, filter, &d[0], &d[1],
      &d[2], &d[3]);
  EXPECT_EQ(d, wanted.y.dims);
  cudnnMathType_t math{};
  ASK(GetConvolutionMathType, convolution, &math);
  EXPECT_EQ(math, CUDNN_FMA_MATH);
  cudnnDataType_t type{};
  cudnnTensorFormat_t format{};
  ASK(GetFilter4dDescriptor, filter, &type, &format, &d[0], &d[1], &d[2],
      &d[3]);
  EXPECT_EQ(format, CUDNN_TENSOR_NHWC);
  return Counted();
}

TEST_F(RealCudnn, AgreesWithEachPassOfAConvolution) {
  api_->ConvolutionForward = [](auto, auto, auto xd, auto x, auto wd, auto w,
                                auto convolution, auto, auto room, auto,
                                auto beta, auto yd, auto y) {
    EXPECT_THAT(Marks(x, w, y, room), ElementsAre(0, 1, 2, 3));
    EXPECT_EQ(Scalar(beta), 0);
    return CheckConvolution(convolution, xd, wd, yd);
  };
  api_->ConvolutionBackwardData = [](auto, auto, auto wd, auto w, auto yd,
                                     auto y, auto convolution, auto, auto room,
                                     auto, auto beta, auto xd, auto x) {
    EXPECT_THAT(Marks(x, w, y, room), ElementsAre(0, 1, 2, 3));
    EXPECT_EQ(Scalar(beta), 0);
    return CheckConvolution(convolution, xd, wd, yd);
  };
  api_->ConvolutionBackwardFilter =
      [](auto, auto, auto xd, auto x, auto yd, auto y, auto convolution, auto,
         auto room, auto, auto beta, auto wd, auto w) {
        EXPECT_THAT(Marks(x, w, y, room), ElementsAre(0, 1, 2, 3));
        EXPECT_EQ(Scalar(beta), 1);
        return CheckConvolution(convolution, xd, wd, yd);
      };
  using enum ConvolutionProblem::Pass;
  for (const auto pass : {kForward, kBackwardData, kBackwardFilter}) {
    EXPECT_OK(
        dnn_->Convolve(UnevenConvolution(pass), 1,
                       {marks, marks + 1, marks + 2, pass == kBackwardFilter},
                       {marks + 3, 4}));
  }
  EXPECT_EQ(stand_in_calls, 3);

  ConvolutionProblem wrong = UnevenConvolution(kForward);
  wrong.stride[0] = 0;
  EXPECT_TRUE(IsError(dnn_->Convolve(wrong, 1, {}, {}),
                      absl::StatusCode::kInternal, {"BAD_PARAM"}));
}

cudnnStatus_t CheckPool(cudnnPoolingDescriptor_t pooling,
                        cudnnTensorDescriptor_t x, cudnnTensorDescriptor_t y) {
  Dims d{};
  ASK(GetPooling2dForwardOutputDim, pooling, x, &d[0], &d[1], &d[2], &d[3]);
  EXPECT_EQ(d, Described(y).dims);
  return Counted();
}

TEST_F(RealCudnn, AgreesWithBothPassesOfAPool) {
  api_->PoolingForward = [](auto, auto pooling, auto, auto xd, auto x, auto,
                            auto yd, auto y) {
    EXPECT_THAT(Marks(x, y), ElementsAre(0, 1));
    return CheckPool(pooling, xd, yd);
  };
  api_->PoolingBackward = [](auto, auto pooling, auto, auto, auto, auto dyd,
                             auto dy, auto, auto, auto, auto dxd, auto dx) {
    EXPECT_THAT(Marks(dx, dy), ElementsAre(0, 1));
    return CheckPool(pooling, dxd, dyd);
  };
  for (const bool backward : {false, true}) {
    EXPECT_OK(dnn_->Pool({backward,
                          PoolProblem::Mode::kAverageExcludingPadding,
                          Nhwc(2, 11, 17, 3),
                          Nhwc(2, 6, 6, 3),
                          {5, 3},
                          {2, 1},
                          {2, 3}},
                         marks, marks + 1));
  }
  EXPECT_EQ(stand_in_calls, 2);
}

TEST_F(RealCudnn, DerivesABatchNormsChannels) {
  api_->BatchNormalizationForwardTraining =
      [](auto, auto, auto, auto, auto, auto x, auto, auto y, auto channels,
         auto scale, auto bias, double factor, auto running_mean,
         auto running_variance, double epsilon, auto mean, auto inverse) {
        EXPECT_THAT(Marks(x, scale, mean, inverse, bias, y, running_mean,
                          running_variance),
                    ElementsAre(0, 1, 2, 3, 4, 5, 6, 7));
        EXPECT_EQ(std::pair(epsilon, factor), std::pair(0.5, 0.25));
        EXPECT_THAT(Described(channels).dims, ElementsAre(1, 3, 1, 1));
        return Counted();
      };
  api_->BatchNormalizationBackward =
      [](auto, auto, auto, auto data_beta, auto, auto parameter_beta, auto,
         auto x, auto, auto dy, auto, auto dx, auto, auto scale, auto dscale,
         auto dbias, double, auto mean, auto inverse) {
        EXPECT_THAT(Marks(x, scale, mean, inverse, dy, dx, dscale, dbias),
                    ElementsAre(0, 1, 2, 3, 8, 9, 10, 11));
        EXPECT_EQ(Scalar(data_beta), 0);
        EXPECT_EQ(Scalar(parameter_beta), 1);
        return Counted();
      };
  float* m = marks;
  const BatchNormCall call{Nhwc(1, 1'000'000, 1, 3),
                           0.5,
                           m,
                           m + 1,
                           m + 2,
                           m + 3,
                           m + 4,
                           m + 5,
                           0.25,
                           m + 6,
                           m + 7,
                           m + 8,
                           m + 9,
                           m + 10,
                           m + 11};
  EXPECT_OK(dnn_->BatchNormForward(call));
  EXPECT_OK(dnn_->BatchNormBackward(call));
  EXPECT_EQ(stand_in_calls, 2);
}

// Steps, rows and width.
std::vector<int> SequenceSizes(cudnnRNNDataDescriptor_t sequence) {
  cudnnDataType_t type{};
  cudnnRNNDataLayout_t layout{};
  std::vector<int> sizes(3);
  int lengths[2] = {};
  float fill = 0;
  ASK(GetRNNDataDescriptor, sequence, &type, &layout, &sizes[0], &sizes[1],
      &sizes[2], 2, lengths, &fill);
  EXPECT_THAT(lengths, testing::Each(sizes[0]));
  return sizes;
}

TEST_F(RealCudnn, TakesARecurrencesDescriptors) {
  api_->SetDropoutDescriptor = [](auto...) { return CUDNN_STATUS_SUCCESS; };
  api_->RNNForward = [](auto, auto, auto mode, auto, auto xd, auto x, auto yd,
                        auto y, auto, auto hx, auto hy, auto, auto cx, auto cy,
                        auto, auto weights, auto, auto room, auto,
                        auto reserve) {
    EXPECT_EQ(mode, CUDNN_FWD_MODE_TRAINING);
    EXPECT_THAT(Marks(x, hx, cx, y, hy, cy, weights, room, reserve),
                ElementsAre(0, 1, 2, 3, 4, 5, 6, 7, 8));
    EXPECT_THAT(SequenceSizes(xd), ElementsAre(9, 2, 3));
    EXPECT_THAT(SequenceSizes(yd), ElementsAre(9, 2, 5));
    return Counted();
  };
  api_->RNNBackwardData_v8 = [](auto, auto, auto, auto yd, auto y, auto dy,
                                auto, auto dx, auto, auto hx, auto dhy,
                                auto dhx, auto, auto cx, auto dcy, auto dcx,
                                auto...) {
    EXPECT_THAT(Marks(hx, cx, y, dx, dhx, dcx, dy, dhy, dcy),
                ElementsAre(1, 2, 3, 6, 7, 8, 9, 10, 11));
    EXPECT_THAT(SequenceSizes(yd), ElementsAre(9, 2, 5));
    return Counted();
  };
  api_->RNNBackwardWeights_v8 = [](auto, auto, auto, auto, auto xd, auto x,
                                   auto, auto hx, auto, auto y, auto,
                                   auto dweights, auto...) {
    EXPECT_THAT(Marks(x, hx, y, dweights), ElementsAre(0, 1, 3, 4));
    EXPECT_THAT(SequenceSizes(xd), ElementsAre(9, 2, 3));
    return Counted();
  };
  float* m = marks;
  const RnnData data{{m, m + 1, m + 2},
                     {m + 3, m + 4, m + 5},
                     {m + 6, 4},
                     {m + 7, 4},
                     {m + 8, 4}};
  for (const bool lstm : {false, true}) {
    const RnnProblem problem{lstm, 9, 2, 3, 5};
    EXPECT_OK(dnn_->RnnForward(problem, data));
    EXPECT_OK(dnn_->RnnBackward(problem, data, {m + 9, m + 10, m + 11},
                                {m + 6, m + 7, m + 8}, m + 4));
  }
  EXPECT_EQ(stand_in_calls, 6);
}

TEST_F(RealCudnn, ARecurrenceUsesTensorCoresOnlyWhenAsked) {
  static cudnnMathType_t math;
  api_->SetDropoutDescriptor = [](auto...) { return CUDNN_STATUS_SUCCESS; };
  api_->RNNForward = [](auto, auto cell, auto...) {
    ASK(GetRNNDescriptor_v8, cell, nullptr, nullptr, nullptr, nullptr, nullptr,
        nullptr, nullptr, &math, nullptr, nullptr, nullptr, nullptr, nullptr,
        nullptr);
    return Counted();
  };
  for (const bool tf32 : {false, true}) {
    EXPECT_OK(dnn_->RnnForward({false, 9, 2, 3, 5, tf32}, {}));
    EXPECT_EQ(math, tf32 ? CUDNN_DEFAULT_MATH : CUDNN_FMA_MATH);
  }
}

TEST_F(RealCudnn, AttentionIsRefusedBeforeVersion9131) {
  api_->GetVersion = [] { return size_t{91300}; };
  EXPECT_TRUE(IsError(dnn_->PlanAttention({1, 2, 5, 7, 8}).status(),
                      absl::StatusCode::kUnimplemented, {"9.13.1"}));
}

cudnnBackendDescriptor_t described_gpu = nullptr;

// Gives the heuristics `described_gpu` in place of a handle.
cudnnStatus_t SetWithoutAHandle(cudnnBackendDescriptor_t descriptor,
                                cudnnBackendAttributeName_t name,
                                cudnnBackendAttributeType_t type, int64_t count,
                                const void* values) {
  if (type == CUDNN_TYPE_HANDLE) return CUDNN_STATUS_SUCCESS;
#if CUDNN_VERSION >= REFLEXD_CUDNN_WITH_ATTENTION
  if (name == CUDNN_ATTR_ENGINEHEUR_MODE) {
    ASK(BackendSetAttribute, descriptor, CUDNN_ATTR_ENGINEHEUR_DEVICEPROP,
        CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &described_gpu);
  }
#endif
  return real->BackendSetAttribute(descriptor, name, type, count, values);
}

TEST_F(RealCudnn, HasACandidateForAttentionOnEachArchitecture) {
#if CUDNN_VERSION >= REFLEXD_CUDNN_WITH_ATTENTION
  api_->BackendSetAttribute = SetWithoutAHandle;
  // Without a driver it can count the candidates, but not try them.
  api_->BackendGetAttribute = [](auto heuristics, auto name, auto type, auto,
                                 auto count, auto) {
    ASK(BackendGetAttribute, heuristics, name, type, 0, count, nullptr);
    EXPECT_GT(std::exchange(*count, 0), 0);
    return Counted();
  };
  for (const int architecture : {800, 870, 890, 900}) {
    const std::string json = absl::StrFormat(
        R"({"deviceVer": %d, "deviceName": "any", "driverVer": 13000,
        "cudaDeviceId": 0, "pciDeviceId": 0, "isTccDriver": 0, "warpSize": 32,
        "multiProcessorCount": 100, "maxCtasPerSM": 16, "supportCoopLaunch": 1,
        "maxSharedMemoryPerBlock": 49152, "reservedSharedMemoryPerBlock": 1024,
        "maxSharedMemoryPerBlockOptin": %d, "oversizedSharedMemoryPerBlock": 0,
        "maxRegistersPerSM": 65536, "regsPerBlock": 65536,
        "maxThreadsPerBlock": 1024, "maxThreadsPerSM": 1536,
        "maxGridSize": [2147483647, 65535, 65535],
        "maxBlockSize": [1024, 1024, 64], "totalGlobalMem": 17179869184,
        "smClockRateKHz": 1400000, "memClockRateKHz": 1200000,
        "l2CacheSize": 4194304})",
        architecture, architecture == 900 ? 232448 : 101376);
    CudnnDescriptors descriptors(*real);
    described_gpu = Must(descriptors.New(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR));
    if (real->GetVersion() < REFLEXD_CUDNN_WITH_ATTENTION ||
        real->BackendSetAttribute(described_gpu,
                                  CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION,
                                  CUDNN_TYPE_CHAR, std::ssize(json),
                                  json.data()) != CUDNN_STATUS_SUCCESS ||
        real->BackendFinalize(described_gpu) != CUDNN_STATUS_SUCCESS) {
      GTEST_SKIP() << "this cuDNN does not take our description of a GPU";
    }
    for (const AttentionProblem problem :
         {AttentionProblem{1, 2, 5, 7, 8}, {64, 4, 50, 50, 128}}) {
      SCOPED_TRACE(architecture);
      EXPECT_TRUE(IsError(dnn_->PlanAttention(problem).status(),
                          absl::StatusCode::kUnimplemented, {"no engine"}));
    }
  }
  EXPECT_EQ(stand_in_calls, 8);
#else
  GTEST_SKIP() << "cuDNN's headers are older than 9.13.1";
#endif
}

#undef ASK

}  // namespace
}  // namespace reflexd::cuda
