#include <cmath>

#include "core/base/status.h"
#include "tests/cuda/emulator/dnn.h"

namespace reflexd::emulator {
namespace {

using cuda::BatchNormCall;

// Not in the documentation, but cuDNN fails on more in training.
constexpr int64_t kMostNormImages = 880'801;

const char* NormFault(const BatchNormCall& call) {
  const Image x(call.tensor);
  if (x.Fault() != nullptr) return x.Fault();
  if (x.n > kMostNormImages) return "there are too many images";
  if (x.extent() == x.c) return "one value has no variance";
  return call.epsilon >= 0 ? nullptr : "epsilon is below CUDNN_BN_MIN_EPSILON";
}

// One channel of the call's tensors.
struct Channel {
  Channel(const BatchNormCall& call, int64_t index)
      : index(index),
        stride(call.tensor.dims[1]),
        count(Image(call.tensor).extent() / stride) {}

  float& Own(const float* vector) const { return FloatsOnHost(vector)[index]; }
  int64_t At(int64_t i) const { return i * stride + index; }
  template <typename Term>
  double Mean(Term term) const {
    double sum = 0;
    for (int64_t i = 0; i < count; ++i) sum += term(At(i));
    return sum / static_cast<double>(count);
  }

  int64_t index;
  int64_t stride;
  int64_t count;
};

void NormalizeChannel(const BatchNormCall& call, const Channel& c) {
  const float* x = FloatsOnHost(call.x);
  float* y = FloatsOnHost(call.y);
  const double mean = c.Mean([&](int64_t at) { return x[at]; });
  const double variance =
      c.Mean([&](int64_t at) { return std::pow(x[at] - mean, 2); });
  const double inverse = 1 / std::sqrt(call.epsilon + variance);
  for (int64_t i = 0; i < c.count; ++i) {
    y[c.At(i)] = static_cast<float>(
        c.Own(call.bias) + c.Own(call.scale) * (x[c.At(i)] - mean) * inverse);
  }
  c.Own(call.mean) = static_cast<float>(mean);
  c.Own(call.inverse_deviation) = static_cast<float>(inverse);
  const auto average = [&](float& running, double seen) {
    running = static_cast<float>(running * (1 - call.average_factor) +
                                 seen * call.average_factor);
  };
  const auto count = static_cast<double>(c.count);
  average(c.Own(call.running_mean), mean);
  average(c.Own(call.running_variance), variance * count / (count - 1));
}

void DifferentiateChannel(const BatchNormCall& call, const Channel& c) {
  const float* x = FloatsOnHost(call.x);
  const float* dy = FloatsOnHost(call.dy);
  float* dx = FloatsOnHost(call.dx);
  const double mean = c.Own(call.mean);
  const double inverse = c.Own(call.inverse_deviation);
  const auto standard = [&](int64_t at) { return (x[at] - mean) * inverse; };
  const double shift = c.Mean([&](int64_t at) { return dy[at]; });
  const double stretch =
      c.Mean([&](int64_t at) { return dy[at] * standard(at); });
  for (int64_t i = 0; i < c.count; ++i) {
    const int64_t at = c.At(i);
    dx[at] = static_cast<float>(c.Own(call.scale) * inverse *
                                (dy[at] - shift - standard(at) * stretch));
  }
  const auto count = static_cast<double>(c.count);
  c.Own(call.dbias) += static_cast<float>(shift * count);
  c.Own(call.dscale) += static_cast<float>(stretch * count);
}

auto OverChannels(const BatchNormCall& call,
                  void (*run)(const BatchNormCall&, const Channel&)) {
  return [=] {
    for (int i = 0; i < call.tensor.dims[1]; ++i) run(call, {call, i});
    return absl::OkStatus();
  };
}

}  // namespace

absl::Status EmulatedDnn::BatchNormForward(const BatchNormCall& call) {
  constexpr const char* kName = "cudnnBatchNormalizationForwardTraining";
  RETURN_IF_ERROR(Admit(kName, call.tensor.dims[0], NormFault(call)));
  const Image x(call.tensor);
  return Submit(
      kName,
      {call.tensor,
       &Counters::norms_run,
       {Reads(call.x, x.extent()), Reads(call.scale, x.c),
        Reads(call.bias, x.c), Writes(call.y, x.extent()),
        Writes(call.mean, x.c), Writes(call.inverse_deviation, x.c),
        Writes(call.running_mean, x.c), Writes(call.running_variance, x.c)}},
      OverChannels(call, NormalizeChannel));
}

absl::Status EmulatedDnn::BatchNormBackward(const BatchNormCall& call) {
  constexpr const char* kName = "cudnnBatchNormalizationBackward";
  RETURN_IF_ERROR(Admit(kName, call.tensor.dims[0], NormFault(call)));
  const Image x(call.tensor);
  return Submit(
      kName,
      {call.tensor,
       &Counters::norms_run,
       {Reads(call.x, x.extent()), Reads(call.dy, x.extent()),
        Reads(call.scale, x.c), Reads(call.mean, x.c),
        Reads(call.inverse_deviation, x.c), Writes(call.dx, x.extent()),
        Writes(call.dscale, x.c), Writes(call.dbias, x.c)}},
      OverChannels(call, DifferentiateChannel));
}

}  // namespace reflexd::emulator
