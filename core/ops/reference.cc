#include "core/ops/reference.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "core/ops/noise.h"
#include "core/ops/reference_windows.h"

namespace reflexd::ops {
namespace reference {
namespace {

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

float Rounded(double x) { return static_cast<float>(x); }

double Sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

double Softplus(double x) {
  return (x > 0 ? x : 0) + std::log1p(std::exp(-std::abs(x)));
}

double FastTanh(double x) {
  const double t = std::clamp(x, -3.0, 3.0);
  return t * (27 + t * t) / (27 + 9 * t * t);
}

double GeluByTanh(double x, double scale) {
  return x / 2 * (1 + std::tanh(scale * (x + kGeluCubic * x * x * x)));
}

// Where element number `index` of a block lies.
int64_t Locate(int64_t index, const Shape& extents, const Shape& strides) {
  int64_t at = 0;
  for (int64_t axis = std::ssize(extents) - 1; axis >= 0; --axis) {
    at += index % extents[axis] * strides[axis];
    index /= extents[axis];
  }
  return at;
}

double Dot(const float* a, int64_t a_stride, const float* b, int64_t b_stride,
           int64_t count) {
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) {
    sum += double{a[i * a_stride]} * b[i * b_stride];
  }
  return sum;
}

double Sum(const float* x, int64_t stride, int64_t count) {
  constexpr float kOne = 1;
  return Dot(x, stride, &kOne, 0, count);
}

struct Moments {
  Moments(const float* x, int64_t stride, int64_t count)
      : mean(Sum(x, stride, count) / static_cast<double>(count)) {
    for (int64_t i = 0; i < count; ++i) {
      variance += std::pow(x[i * stride] - mean, 2);
    }
    variance /= static_cast<double>(count);
  }

  double mean;
  double variance = 0;
};

void Run(const Map& op, const Invocation& call) {
  for (int64_t row = 0; row < call.rows; ++row) {
    for (int64_t at = 0; at < call.outputs[0].size; ++at) {
      double x[3] = {};
      for (size_t i = 0; i < call.inputs.size(); ++i) {
        x[i] = call.inputs[i].row(row)[Locate(at, op.extents, op.strides[i])];
      }
      call.outputs[0].row(row)[at] = Rounded(Evaluate(op.f, x[0], x[1], x[2]));
    }
  }
}

void Run(const Rearrange& op, const Invocation& call) {
  for (int64_t row = 0; row < call.rows; ++row) {
    float* y = call.outputs[0].row(row);
    if (op.fill) std::fill_n(y, call.outputs[0].size, *op.fill);
    for (size_t i = 0; i < op.pieces.size(); ++i) {
      const auto& [extents, from, to] = op.pieces[i];
      const float* x = call.inputs[i].row(row);
      for (int64_t at = ElementCount(extents) - 1; at >= 0; --at) {
        y[to.offset + Locate(at, extents, to.strides)] =
            x[from.offset + Locate(at, extents, from.strides)];
      }
    }
  }
}

double ReduceLine(const Reduce& op, const float* x) {
  using enum Reduce::Method;
  if (op.method == kSum) return Sum(x, op.inner, op.length);
  if (op.method == kMean) return Moments(x, op.inner, op.length).mean;
  const float sign = op.method == kMax || op.method == kArgMax ? 1 : -1;
  int64_t best = 0;
  for (int64_t i = 0; i < op.length; ++i) {
    if (std::isnan(x[i * op.inner])) return kNaN;
    if (sign * x[i * op.inner] > sign * x[best * op.inner]) best = i;
  }
  return op.method >= kArgMax ? static_cast<double>(best) : x[best * op.inner];
}

void Run(const Reduce& op, const Invocation& call) {
  for (int64_t at = 0; at < call.rows * call.outputs[0].size; ++at) {
    call.outputs[0].data[at] = Rounded(ReduceLine(
        op, call.inputs[0].data + at / op.inner * op.length * op.inner +
                at % op.inner));
  }
}

void Run(const SumRows& op, const Invocation& call) {
  for (int64_t i = 0; i < op.width; ++i) {
    call.outputs[0].data[i] +=
        Rounded(Sum(call.inputs[0].data + i, op.width, call.rows * op.lines));
  }
}

double Affine(const float* x, const float* weights, const float* bias,
              int64_t depth, int64_t unit) {
  return Dot(x, 1, weights + unit * depth, 1, depth) +
         (bias == nullptr ? 0 : bias[unit]);
}

void Run(const Dense& op, const Invocation& call) {
  const float* bias = call.inputs.size() > 2 ? call.inputs[2].data : nullptr;
  for (int64_t at = 0; at < call.rows * call.outputs[0].size; ++at) {
    call.outputs[0].data[at] = Rounded(Evaluate(
        op.f, Affine(call.inputs[0].data + at / op.width * op.depth,
                     call.inputs[1].data, bias, op.depth, at % op.width)));
  }
}

void Run(const DenseWeightGradient& op, const Invocation& call) {
  const auto [lines, depth, width, f] = op.of;
  for (int64_t at = 0; at < width * depth; ++at) {
    call.outputs[0].data[at] += Rounded(
        Dot(call.inputs[0].data + at % depth, depth,
            call.inputs[1].data + at / depth, width, call.rows * lines));
  }
}

void Run(const MatMul& op, const Invocation& call) {
  for (int64_t row = 0; row < call.rows; ++row) {
    for (int64_t at = 0; at < call.outputs[0].size; ++at) {
      const int64_t matrix = at / (op.m * op.n);
      const int64_t i = at / op.n % op.m;
      const int64_t j = at % op.n;
      const float* a = call.inputs[0].row(row) + matrix * op.m * op.k;
      const float* b = call.inputs[1].row(row) + matrix * op.k * op.n;
      call.outputs[0].row(row)[at] = Rounded(
          Dot(a + (op.transpose_a ? i : i * op.k), op.transpose_a ? op.m : 1,
              b + (op.transpose_b ? j * op.k : j), op.transpose_b ? 1 : op.n,
              op.k));
    }
  }
}

void Run(const Softmax& op, const Invocation& call) {
  for (int64_t line = 0; line < call.rows * op.lines; ++line) {
    const float* x = call.inputs[0].data + line * op.width;
    float* y = call.outputs[0].data + line * op.width;
    const double largest = ReduceLine({Reduce::Method::kMax, 1, op.width}, x);
    const bool zero = op.empty_is_zero && std::isinf(largest) && largest < 0;
    double sum = 0;
    for (int64_t i = 0; i < op.width; ++i) sum += std::exp(x[i] - largest);
    for (int64_t i = 0; i < op.width; ++i) {
      y[i] = zero ? 0 : Rounded(std::exp(x[i] - largest) / sum);
    }
  }
}

void Run(const LayerNorm& op, const Invocation& call) {
  for (int64_t line = 0; line < call.rows * op.lines; ++line) {
    const float* x = call.inputs[0].data + line * op.width;
    const Moments moments(x, 1, op.width);
    for (int64_t i = 0; i < op.width; ++i) {
      call.outputs[0].data[line * op.width + i] = Rounded(
          (x[i] - moments.mean) / std::sqrt(moments.variance + op.epsilon) *
              call.inputs[1].data[i] +
          call.inputs[2].data[i]);
    }
  }
}

void Run(const LayerNormGradient& op, const Invocation& call) {
  const int64_t width = op.of.width;
  for (int64_t at = 0; at < call.rows * op.of.lines * width; at += width) {
    const float* x = call.inputs[0].data + at;
    const float* dy = call.inputs[2].data + at;
    const Moments moments(x, 1, width);
    const double scale = 1 / std::sqrt(moments.variance + op.of.epsilon);
    const auto normalized = [&](int64_t i) {
      return (x[i] - moments.mean) * scale;
    };
    const auto g = [&](int64_t i) {
      return double{dy[i]} * call.inputs[1].data[i];
    };
    double sum = 0;
    double products = 0;
    for (int64_t i = 0; i < width; ++i) {
      sum += g(i);
      products += g(i) * normalized(i);
    }
    for (int64_t i = 0; i < width; ++i) {
      const double mean =
          (sum + normalized(i) * products) / static_cast<double>(width);
      call.outputs[0].data[at + i] = Rounded((g(i) - mean) * scale);
      if (call.outputs.size() > 1)
        call.outputs[1].data[at + i] = Rounded(dy[i] * normalized(i));
    }
  }
}

void Run(const BatchNorm& op, const Invocation& call) {
  const int64_t lines = call.rows * op.lines;
  const auto count = static_cast<double>(lines);
  for (int64_t i = 0; i < op.width; ++i) {
    const float* x = call.inputs[0].data + i;
    const Moments moments(x, op.width, lines);
    const double scale = 1 / std::sqrt(moments.variance + op.epsilon);
    for (int64_t at = 0; at < lines * op.width; at += op.width) {
      call.outputs[0].data[at + i] =
          Rounded((x[at] - moments.mean) * scale * call.inputs[1].data[i] +
                  call.inputs[2].data[i]);
    }
    call.outputs[1].data[i] = Rounded(moments.mean);
    call.outputs[2].data[i] = Rounded(scale);
    const auto blend = [&](float& running, double seen) {
      running = Rounded(running + op.momentum * (seen - running));
    };
    blend(call.outputs[3].data[i], moments.mean);
    blend(call.outputs[4].data[i], moments.variance * count / (count - 1));
  }
}

void Run(const BatchNormGradient& op, const Invocation& call) {
  const int64_t width = op.of.width;
  const int64_t lines = call.rows * op.of.lines;
  for (int64_t i = 0; i < width; ++i) {
    const double scale = call.inputs[3].data[i];
    const auto normalized = [&](int64_t at) {
      return (double{call.inputs[0].data[at]} - call.inputs[2].data[i]) * scale;
    };
    const float* dy = call.inputs[4].data;
    const double dbeta = Sum(dy + i, width, lines);
    double dgamma = 0;
    for (int64_t at = i; at < lines * width; at += width) {
      dgamma += dy[at] * normalized(at);
    }
    for (int64_t at = i; at < lines * width; at += width) {
      const double mean =
          (dbeta + normalized(at) * dgamma) / static_cast<double>(lines);
      call.outputs[0].data[at] =
          Rounded((dy[at] - mean) * scale * call.inputs[1].data[i]);
    }
    call.outputs[1].data[i] += Rounded(dgamma);
    call.outputs[2].data[i] += Rounded(dbeta);
  }
}

// The element of the table that `at` of y is taken from, or -1.
int64_t SourceOf(const Lookup& op, const float* ids, int64_t at) {
  const int64_t entry = op.EntryOf(ids[at / op.inner % op.count]);
  if (entry < 0) return -1;
  return (at / op.inner / op.count * op.length + entry) * op.inner +
         at % op.inner;
}

void Run(const Lookup& op, const Invocation& call) {
  for (int64_t row = 0; row < call.rows; ++row) {
    for (int64_t at = 0; at < call.outputs[0].size; ++at) {
      const int64_t source = SourceOf(op, call.inputs[1].row(row), at);
      call.outputs[0].row(row)[at] =
          source < 0 ? Rounded(kNaN) : call.inputs[0].row(row)[source];
    }
  }
}

void Run(const Collect& op, const Invocation& call) {
  for (int64_t row = 0; row < call.rows; ++row) {
    const auto turn = static_cast<int64_t>(*call.inputs[1].row(row));
    std::copy_n(call.inputs[0].row(row), op.size,
                call.outputs[0].row(row) + turn * op.size);
  }
}

void Run(const LookupGradient& op, const Invocation& call) {
  const Argument& table = call.outputs[0];
  if (!table.shared) std::fill_n(table.data, call.rows * table.size, 0.0F);
  for (int64_t row = 0; row < call.rows; ++row) {
    for (int64_t at = 0; at < call.inputs[1].size; ++at) {
      const int64_t source = SourceOf(op.of, call.inputs[0].row(row), at);
      if (source >= 0 &&
          source / op.of.inner % op.of.length != op.of.padding_id) {
        table.row(row)[source] += call.inputs[1].row(row)[at];
      }
    }
  }
}

// A gate's value, and its slope there.
struct Gate {
  double value;
  double slope;
};

Gate TanhGate(Gates::Kind kind, double x) {
  if (kind != Gates::Kind::kFastGru) {
    return {std::tanh(x), 1 - std::pow(std::tanh(x), 2)};
  }
  const double square = std::min(x * x, 9.0);
  return {FastTanh(x), std::pow((square - 9) / (3 * square + 9), 2)};
}

Gate SigmoidGate(Gates::Kind kind, double x) {
  const Gate half = TanhGate(kind, x / 2);
  return {(1 + half.value) / 2, half.slope / 4};
}

// One hidden unit's gates: r, z, n or i, f, g, o.
struct Unit {
  Unit(const Gates& op, const float* a, const float* u, double previous) {
    const int64_t n = op.hidden;
    for (int i = 0; i < op.count(); ++i) {
      gates[i] = SigmoidGate(op.kind, double{a[i * n]} + u[i * n]);
    }
    if (op.kind == Gates::Kind::kLstm) {
      gates[2] = TanhGate(op.kind, double{a[2 * n]} + u[2 * n]);
      c = gates[1].value * previous + gates[0].value * gates[2].value;
      h = gates[3].value * std::tanh(c);
    } else {
      gates[2] = TanhGate(op.kind, a[2 * n] + gates[0].value * u[2 * n]);
      h = (1 - gates[1].value) * gates[2].value + gates[1].value * previous;
    }
  }

  Gate gates[4] = {};
  double h = 0;
  double c = 0;
};

void Run(const Gates& op, const Invocation& call) {
  for (int64_t row = 0; row < call.rows; ++row) {
    for (int64_t i = 0; i < op.hidden; ++i) {
      const Unit unit(op, call.inputs[0].row(row) + i,
                      call.inputs[1].row(row) + i, call.inputs[2].row(row)[i]);
      call.outputs[0].row(row)[i] = Rounded(unit.h);
      if (call.outputs.size() > 1) {
        call.outputs[1].row(row)[i] = Rounded(unit.c);
      }
    }
  }
}

void Run(const GatesGradient& op, const Invocation& call) {
  const int64_t n = op.of.hidden;
  for (int64_t row = 0; row < call.rows; ++row) {
    for (int64_t i = 0; i < n; ++i) {
      const float* u = call.inputs[1].row(row) + i;
      const double previous = call.inputs[2].row(row)[i];
      const double dh = call.inputs[3].row(row)[i];
      const Unit unit(op.of, call.inputs[0].row(row) + i, u, previous);
      const Gate* g = unit.gates;
      float* da = call.outputs[0].row(row) + i;
      float& dprevious = call.outputs[1].row(row)[i];
      if (op.of.kind == Gates::Kind::kLstm) {
        const Gate squashed = TanhGate(op.of.kind, unit.c);
        const double dc =
            call.inputs[4].row(row)[i] + dh * g[3].value * squashed.slope;
        da[0] = Rounded(dc * g[2].value * g[0].slope);
        da[n] = Rounded(dc * previous * g[1].slope);
        da[2 * n] = Rounded(dc * g[0].value * g[2].slope);
        da[3 * n] = Rounded(dh * squashed.value * g[3].slope);
        dprevious = Rounded(dc * g[1].value);
        continue;
      }
      float* du = call.outputs[2].row(row) + i;
      const double dn = dh * (1 - g[1].value) * g[2].slope;
      da[0] = du[0] = Rounded(dn * u[2 * n] * g[0].slope);
      da[n] = du[n] = Rounded(dh * (previous - g[2].value) * g[1].slope);
      da[2 * n] = Rounded(dn);
      du[2 * n] = Rounded(dn * g[0].value);
      dprevious = Rounded(dh * g[1].value);
    }
  }
}

void Run(const Cell& op, const Invocation& call) {
  const int64_t hidden = op.gates.hidden;
  const int64_t width = op.gates.count() * hidden;
  const auto parameters = call.inputs.last(4);
  std::vector<float> sums(2 * call.rows * width);
  const Argument operands[] = {{sums.data(), width},
                               {sums.data() + call.rows * width, width},
                               call.inputs[call.inputs.size() - 5]};
  for (const int i : {0, 1}) {
    const Argument inputs[] = {call.inputs[i], parameters[i],
                               parameters[2 + i]};
    Run(Dense{1, call.inputs[i].size, width},
        {call.rows, inputs, {operands + i, 1}});
  }
  Run(op.gates, {call.rows, operands, call.outputs});
}

void Run(const Noise& op, const Invocation& call) {
  for (int64_t at = 0; at < call.rows * call.outputs[0].size; ++at) {
    call.outputs[0].data[at] =
        NoiseAt(call.key, op.stream, at) < op.rate ? 0 : 1 / (1 - op.rate);
  }
}

using windows::Run;

void RunAny(const Primitive& primitive, const Invocation& call) {
  std::visit([&](const auto& op) { Run(op, call); }, primitive);
}

}  // namespace
}  // namespace reference

double Evaluate(Nonlinearity f, double a, double b, double c) {
  using enum Function;
  // clang-format off
  switch (f.function) {
    case kIdentity: return a;
    case kSigmoid: return reference::Sigmoid(a);
    case kTanh: return std::tanh(a);
    case kRelu: return a < 0 ? 0 : a;
    case kLeakyRelu: return a < 0 ? f.alpha * a : a;
    case kElu: return a > 0 ? a : f.alpha * std::expm1(a);
    case kGelu: return a / 2 * std::erfc(-a / std::numbers::sqrt2);
    case kGeluTanh: return reference::GeluByTanh(a, kGeluTanhScale);
    case kGeluRltools: return reference::GeluByTanh(a, kGeluRltoolsScale);
    case kFastTanh: return reference::FastTanh(a);
    case kSilu: return a * reference::Sigmoid(a);
    case kMish: return a * std::tanh(reference::Softplus(a));
    case kSoftplus: return reference::Softplus(a);
    case kExp: return std::exp(a);
    case kLog: return std::log(a);
    case kSqrt: return std::sqrt(a);
    case kAbs: return std::abs(a);
    case kErf: return std::erf(a);
    case kSin: return std::sin(a);
    case kCos: return std::cos(a);
    case kAsin: return std::asin(a);
    case kAcos: return std::acos(a);
    case kAtan: return std::atan(a);
    case kFloor: return std::floor(a);
    case kTrunc: return std::trunc(a);
    case kRound: return std::nearbyint(a);
    case kAdd: return a + b;
    case kSubtract: return a - b;
    case kMultiply: return a * b;
    case kDivide: return a / b;
    case kPower: return std::pow(a, b);
    case kMinimum: return a < b || std::isnan(a) ? a : b;
    case kMaximum: return a > b || std::isnan(a) ? a : b;
    case kFmod: return std::fmod(a, b);
    case kLess: return a < b ? 1 : 0;
    case kLessEqual: return a <= b ? 1 : 0;
    case kEqual: return a == b ? 1 : 0;
    case kReluGradient: return a <= 0 ? 0 : b;
    case kSigmoidGradient: return b * a * (1 - a);
    case kTanhGradient: return b * (1 - a * a);
    case kSelect: return a != 0 ? b : c;
    case kClamp: return a < b ? b : a > c ? c : a;
    case kStandardize: return (a - b) * c;
    case kMultiplyAdd: return a * b + c;
  }
  // clang-format on
  return reference::kNaN;
}

void RunReference(const Primitive& primitive, const Invocation& call) {
  reference::RunAny(primitive, call);
}

}  // namespace reflexd::ops
