// The primitives of core/ops/reference.cc, in float and for a plain compiler.

#include "core/exports/cpp_kernels.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace reflexd::exports {
namespace {

// Each uses only those before it.
constexpr struct {
  const char* use;  // What code that needs it contains.
  const char* source;
} kCppKernels[] = {
    {"copy(", R"(
inline void copy(const float* x, Index count, float* y) {
  for (Index i = 0; i < count; ++i) y[i] = x[i];
}
)"},
    {"all_finite(", R"(
// By the bits, which -ffast-math leaves alone.
inline bool all_finite(const float* x, Index count) {
  static_assert(sizeof(float) == sizeof(uint32_t), "float must be 32 bits");
  for (Index i = 0; i < count; ++i) {
    uint32_t bits = 0;
    memcpy(&bits, x + i, sizeof(bits));
    if ((bits & 0x7f800000u) == 0x7f800000u) return false;
  }
  return true;
}
)"},
    {"equal(", R"(
inline bool equal(float a, float b) { return a <= b && a >= b; }
)"},
    {"is_nan(", R"(
inline bool is_nan(float x) { return !equal(x, x); }
)"},
    {"clamp(", R"(
inline float clamp(float x, float lower, float upper) {
  return x < lower ? lower : x > upper ? upper : x;
}
)"},
    {"sigmoid(", R"(
inline float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }
)"},
    {"softplus(", R"(
inline float softplus(float x) {
  return (x > 0.0f ? x : 0.0f) + log1pf(expf(-fabsf(x)));
}
)"},
    {"fast_tanh", R"(
inline float fast_tanh(float x) {
  const float t = clamp(x, -3.0f, 3.0f);
  return t * (27.0f + t * t) / (27.0f + 9.0f * t * t);
}
)"},
    {"gelu_tanh(", R"(
inline float gelu_tanh(float x, float scale) {
  return 0.5f * x * (1.0f + tanhf(scale * (x + 0.044715f * x * x * x)));
}
)"},
    {"dot(", R"(
inline float dot(const float* a, const float* b, Index count) {
  float sum = 0.0f;
  for (Index i = 0; i < count; ++i) sum += a[i] * b[i];
  return sum;
}
)"},
    {"dense(", R"(
inline void dense(const float* x, const float* weights, const float* bias,
                  Index lines, Index depth, Index width, float* y) {
  for (Index line = 0; line < lines; ++line, x += depth) {
    for (Index i = 0; i < width; ++i) {
      *y++ = dot(x, weights + i * depth, depth) + (bias ? bias[i] : 0.0f);
    }
  }
}
)"},
    {"Products{", R"(
// One of the two products of a recurrent cell.
struct Products {
  const float* x;
  const float* weights;
  const float* bias;
  Index depth;
  float operator[](Index i) const {
    return dot(x, weights + i * depth, depth) + bias[i];
  }
};
)"},
    {"gru(", R"(
inline void gru(const Products& a, const Products& u, float* h) {
  const Index n = u.depth;
  for (Index i = 0; i < n; ++i) {
    const float r = sigmoid(a[i] + u[i]);
    const float z = sigmoid(a[n + i] + u[n + i]);
    h[i] = (1.0f - z) * tanhf(a[2 * n + i] + r * u[2 * n + i]) + z * u.x[i];
  }
}
)"},
    {"gru_fast(", R"(
inline void gru_fast(const Products& a, const Products& u, float* h) {
  const Index n = u.depth;
  for (Index i = 0; i < n; ++i) {
    const float r = 0.5f + 0.5f * fast_tanh(0.5f * (a[i] + u[i]));
    const float z = 0.5f + 0.5f * fast_tanh(0.5f * (a[n + i] + u[n + i]));
    h[i] = (1.0f - z) * fast_tanh(a[2 * n + i] + r * u[2 * n + i]) + z * u.x[i];
  }
}
)"},
    {"lstm(", R"(
inline void lstm(const Products& a, const Products& u, const float* previous,
                 float* h, float* c) {
  const Index n = u.depth;
  for (Index i = 0; i < n; ++i) {
    c[i] = sigmoid(a[n + i] + u[n + i]) * previous[i] +
           sigmoid(a[i] + u[i]) * tanhf(a[2 * n + i] + u[2 * n + i]);
    h[i] = sigmoid(a[3 * n + i] + u[3 * n + i]) * tanhf(c[i]);
  }
}
)"},
    {"total(", R"(
inline float total(const float* x, Index count, Index stride) {
  float sum = 0.0f;
  for (Index i = 0; i < count; ++i) sum += x[i * stride];
  return sum;
}
)"},
    {"extreme", R"(
// Of the first largest, or with a sign of -1 smallest. A NaN is both.
inline Index extreme_index(const float* x, Index count, Index stride,
                           float sign) {
  Index best = 0;
  for (Index i = 0; i < count; ++i) {
    if (is_nan(x[i * stride])) return i;
    if (sign * x[i * stride] > sign * x[best * stride]) best = i;
  }
  return best;
}

inline float extreme(const float* x, Index count, Index stride, float sign) {
  return x[extreme_index(x, count, stride, sign) * stride];
}

inline float extreme_place(const float* x, Index count, Index stride,
                           float sign) {
  const Index i = extreme_index(x, count, stride, sign);
  return is_nan(x[i * stride]) ? NAN : static_cast<float>(i);
}
)"},
    {"softmax(", R"(
inline void softmax(const float* x, Index lines, Index width,
                    bool empty_is_zero, float* y) {
  for (Index line = 0; line < lines; ++line, x += width, y += width) {
    const float largest = extreme(x, width, 1, 1.0f);
    const bool zero = empty_is_zero && equal(largest, -INFINITY);
    for (Index i = 0; i < width; ++i) y[i] = expf(x[i] - largest);
    const float sum = total(y, width, 1);
    for (Index i = 0; i < width; ++i) y[i] = zero ? 0.0f : y[i] / sum;
  }
}
)"},
    {"layer_norm(", R"(
inline void layer_norm(const float* x, const float* gamma, const float* beta,
                       Index lines, Index width, float epsilon, float* y) {
  const float count = static_cast<float>(width);
  for (Index line = 0; line < lines; ++line, x += width, y += width) {
    // From the first value, so that a large mean costs no digits.
    for (Index i = 0; i < width; ++i) y[i] = x[i] - x[0];
    const float mean = total(y, width, 1) / count;
    for (Index i = 0; i < width; ++i) y[i] -= mean;
    const float scale = 1.0f / sqrtf(dot(y, y, width) / count + epsilon);
    for (Index i = 0; i < width; ++i) y[i] = y[i] * scale * gamma[i] + beta[i];
  }
}
)"},
    {"matmul(", R"(
// [count, m, k] times [count, k, n]. Either may be stored transposed.
inline void matmul(const float* a, const float* b, Index count, Index m,
                   Index k, Index n, bool flip_a, bool flip_b, float* y) {
  for (Index matrix = 0; matrix < count; ++matrix, a += m * k, b += k * n) {
    for (Index i = 0; i < m; ++i) {
      for (Index j = 0; j < n; ++j) {
        float sum = 0.0f;
        for (Index l = 0; l < k; ++l) {
          sum += a[flip_a ? l * m + i : i * k + l] *
                 b[flip_b ? j * k + l : l * n + j];
        }
        *y++ = sum;
      }
    }
  }
}
)"},
    {"lookup(", R"(
// An id that is not a whole number in range gives NaN.
inline void lookup(const float* table, const float* ids, Index outer,
                   Index length, Index inner, Index count, bool wrap, float* y) {
  const float limit = static_cast<float>(length);
  for (Index block = 0; block < outer; ++block, table += length * inner) {
    for (Index i = 0; i < count; ++i) {
      const float id = ids[i] < 0.0f && wrap ? ids[i] + limit : ids[i];
      const bool known = id >= 0.0f && id < limit && equal(floorf(ids[i]), ids[i]);
      const float* entry = table + (known ? static_cast<Index>(id) * inner : 0);
      for (Index j = 0; j < inner; ++j) *y++ = known ? entry[j] : NAN;
    }
  }
}
)"},
    {"Window{", R"(
// How a convolution or a pool moves along one axis.
struct Window {
  Index in, out, kernel, stride, dilation, before, after;
  bool adaptive;

  // The cell under a tap, which may lie in the padding.
  Index cell(Index place, Index tap) const {
    if (!adaptive) return place * stride + tap * dilation - before;
    return static_cast<Index>(static_cast<int64_t>(place) * in / out) + tap;
  }
  Index taps(Index place) const {
    if (!adaptive) return kernel;
    const int64_t end = (static_cast<int64_t>(place + 1) * in + out - 1) / out;
    return static_cast<Index>(end) - cell(place, 0);
  }
  bool holds(Index at) const { return at >= 0 && at < in; }
};
)"},
    {"convolve(", R"(
inline void convolve(const float* x, const float* weights, const float* bias,
                     const Window& h, const Window& w, Index channels,
                     Index filters, Index groups, float* y) {
  const Index depth = channels / groups;
  for (Index pixel = 0; pixel < h.out * w.out; ++pixel) {
    const float* kernel = weights;
    for (Index filter = 0; filter < filters; ++filter) {
      const float* group = x + filter / (filters / groups) * depth;
      float sum = bias ? bias[filter] : 0.0f;
      for (Index u = 0; u < h.kernel; ++u) {
        const Index i = h.cell(pixel / w.out, u);
        for (Index v = 0; v < w.kernel; ++v, kernel += depth) {
          const Index j = w.cell(pixel % w.out, v);
          if (!h.holds(i) || !w.holds(j)) continue;
          sum += dot(group + (i * w.in + j) * channels, kernel, depth);
        }
      }
      *y++ = sum;
    }
  }
}
)"},
    {"pool(", R"(
enum class Pooling { kMax, kAverage, kAverageWithPadding };

inline void pool(const float* x, const Window& h, const Window& w,
                 Index channels, Pooling method, float* y, float* indices) {
  for (Index at = 0; at < h.out * w.out * channels; ++at) {
    const float* plane = x + at % channels;
    const Index row = at / channels / w.out, column = at / channels % w.out;
    Index winner = -1, cells = 0, padded = 0;
    float sum = 0.0f;
    for (Index u = 0; u < h.taps(row); ++u) {
      for (Index v = 0; v < w.taps(column); ++v) {
        const Index i = h.cell(row, u), j = w.cell(column, v);
        if (i < h.in + h.after && j < w.in + w.after) ++padded;
        if (!h.holds(i) || !w.holds(j)) continue;
        const float value = plane[(i * w.in + j) * channels];
        if (winner < 0 || value > plane[winner * channels] || is_nan(value)) {
          winner = i * w.in + j;
        }
        sum += value;
        ++cells;
      }
    }
    y[at] = method == Pooling::kMax && winner >= 0
                ? plane[winner * channels]
                : sum / static_cast<float>(method == Pooling::kAverage ? cells : padded);
    if (indices) indices[at] = static_cast<float>(winner);
  }
}
)"},
};

}  // namespace

std::string KernelsFor(absl::string_view code) {
  std::string source;
  for (size_t i = std::size(kCppKernels); i-- > 0;) {
    const auto& kernel = kCppKernels[i];
    if (absl::StrContains(code, kernel.use) ||
        absl::StrContains(source, kernel.use)) {
      source.insert(0, kernel.source);
    }
  }
  return source;
}

}  // namespace reflexd::exports
