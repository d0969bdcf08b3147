// Reductions, for kernels-inl.h. The order of a sum depends on its
// instruction alone, not on the batch or the launch.

#include <cfloat>

namespace reflexd::cuda {
namespace {

// The part of the depth that result `i` of a reduction covers.
struct Stretch {
  REFLEXD_DEVICE Stretch(const Instruction& op, int i, bool real)
      : start(i / op.width / op.count * op.depth * op.width + i % op.width),
        first(i / op.width % op.count * op.chunk),
        end(!real                         ? first
            : op.depth - first < op.chunk ? op.depth
                                          : first + op.chunk) {}

  int start;  // Where depth 0 lies.
  int first;
  int end;
};

REFLEXD_DEVICE void Sum(const Instruction& op, const Tile& tile) {
  const float* x = tile.At(op.in[0]);
  float* y = tile.At(op.out[0]);
  ForEachGroup(op, tile, [&](int i, int part, bool real) {
    const Stretch stretch(op, i, real);
    float sum = 0;
    for (int k = stretch.first + part; k < stretch.end; k += op.split) {
      sum += Load(x + stretch.start + k * op.width);
    }
    sum = GroupSum(sum, op.split);
    if (real && part == 0) Deliver(op, y + i, sum / op.scalar);
  });
}

// The largest value so far. NaN beats all, and the lower index wins a tie.
struct Leader {
  REFLEXD_DEVICE void Meet(float other, float other_index) {
    if (IsNan(other) || other > value ||
        (other == value && other_index < index)) {
      value = other;
      index = other_index;
    }
  }

  float value = -INFINITY;
  float index = INFINITY;
};

REFLEXD_DEVICE void Extreme(const Instruction& op, const Tile& tile) {
  const float* x = tile.At(op.in[0]);
  const float* indices = tile.At(op.in[1]);
  float* y = tile.At(op.out[0]);
  float* winners = tile.At(op.out[1]);
  ForEachGroup(op, tile, [&](int i, int part, bool real) {
    const Stretch stretch(op, i, real);
    Leader leader;
    for (int k = stretch.first + part; k < stretch.end; k += op.split) {
      const int at = stretch.start + k * op.width;
      leader.Meet(op.scalar * Load(x + at), indices == nullptr
                                                ? static_cast<float>(k)
                                                : Load(indices + at));
    }
    for (int mask = op.split / 2; mask > 0; mask /= 2) {
      const float value = ShuffleXor(leader.value, mask);
      leader.Meet(value, ShuffleXor(leader.index, mask));
    }
    if (!real || part != 0) return;
    if (y != nullptr) Store(y + i, op.scalar * leader.value);
    if (winners != nullptr) {
      Store(winners + i, IsNan(leader.value) ? NAN : leader.index);
    }
  });
}

REFLEXD_DEVICE void Softmax(const Instruction& op, const Tile& tile) {
  ForEachGroup(op, tile, [&](int line, int part, bool real) {
    const float* x = tile.Rows(op.in[0]) + line * op.width;
    float* y = tile.Rows(op.out[0]) + line * op.width;
    const int end = real ? op.width : 0;
    float largest = -INFINITY;
    for (int i = part; i < end; i += op.split) {
      largest = Larger(largest, Load(x + i));
    }
    for (int mask = op.split / 2; mask > 0; mask /= 2) {
      largest = Larger(largest, ShuffleXor(largest, mask));
    }
    float sum = 0;
    for (int i = part; i < end; i += op.split) {
      sum += expf(Load(x + i) - largest);
    }
    sum = GroupSum(sum, op.split);
    const bool zero = op.empty_is_zero && largest == -INFINITY;
    for (int i = part; i < end; i += op.split) {
      Store(y + i, zero ? 0 : expf(Load(x + i) - largest) / sum);
    }
  });
}

REFLEXD_DEVICE void LayerNorm(const Instruction& op, const Tile& tile) {
  const float* gamma = tile.At(op.in[1]);
  const float* beta = tile.At(op.in[2]);
  const auto width = static_cast<float>(op.width);
  ForEachGroup(op, tile, [&](int line, int part, bool real) {
    const float* x = tile.Rows(op.in[0]) + line * op.width;
    float* y = tile.Rows(op.out[0]) + line * op.width;
    const int end = real ? op.width : 0;
    // Measured from one of the values, a large mean costs no digits.
    const float origin = Load(x);
    float sum = 0;
    for (int i = part; i < end; i += op.split) sum += Load(x + i) - origin;
    const float mean = GroupSum(sum, op.split) / width;
    float squares = 0;
    for (int i = part; i < end; i += op.split) {
      const float deviation = Load(x + i) - origin - mean;
      squares = fmaf(deviation, deviation, squares);
    }
    const float variance = GroupSum(squares, op.split) / width;
    // An overflow would otherwise pass for a line of zeros.
    const float scale =
        variance <= FLT_MAX ? 1 / sqrtf(variance + op.scalar) : NAN;
    for (int i = part; i < end; i += op.split) {
      Store(y + i, fmaf((Load(x + i) - origin - mean) * scale, Load(gamma + i),
                        Load(beta + i)));
    }
  });
}

}  // namespace
}  // namespace reflexd::cuda
