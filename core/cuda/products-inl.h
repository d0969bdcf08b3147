// Matrix products, for kernels-inl.h. The order of a sum depends on its
// instruction alone, not on the batch or the launch.

namespace reflexd::cuda {
namespace {

// A single row has little but its own loads to hide their latency behind.
constexpr int kWeightsInFlight = 16;
// The lines of a tile that share each weight that a thread fetches.
constexpr int kLinesPerWeight = 4;

// One thread's share of one unit's sums, for kLines lines of input.
template <int kLines>
struct UnitSums {
  // Nothing here is conditional. A check of the bounds would make the compiler
  // wait for each load before it issues the next.
  template <int kTerms>
  REFLEXD_DEVICE void AddNext() {
    float fetched[kTerms];
    REFLEXD_UNROLL
    for (int k = 0; k < kTerms; ++k) {
      fetched[k] = LoadConstant(weights + k * weight_stride);
    }
    REFLEXD_UNROLL
    for (int line = 0; line < kLines; ++line) {
      REFLEXD_UNROLL
      for (int k = 0; k < kTerms; ++k) {
        sums[line] = fmaf(fetched[k], Load(x[line] + k * x_stride), sums[line]);
      }
      x[line] += kTerms * x_stride;
    }
    weights += kTerms * weight_stride;
  }

  REFLEXD_DEVICE void AddProducts(int terms) {
    REFLEXD_NO_UNROLL
    for (; terms >= kWeightsInFlight; terms -= kWeightsInFlight) {
      AddNext<kWeightsInFlight>();
    }
    static_assert(kWeightsInFlight == 16);
    if ((terms & 8) != 0) AddNext<8>();
    if ((terms & 4) != 0) AddNext<4>();
    if ((terms & 2) != 0) AddNext<2>();
    if ((terms & 1) != 0) AddNext<1>();
  }

  const float* weights;
  int weight_stride;
  int x_stride;
  const float* x[kLines];
  float sums[kLines];
};

// Sharing each sum among threads keeps a block busy on a single row.
template <int kLines>
REFLEXD_DEVICE void DenseLines(const Instruction& op, const Tile& tile) {
  const float* x = tile.Rows(op.in[0]);
  const float* weights = tile.At(op.in[1]);
  const float* bias = tile.At(op.in[2]);
  float* y = tile.Rows(op.out[0]);
  const int lines = tile.rows * op.lines;
  const int width = op.width;
  const int split = op.split;
  const int count = (lines + kLines - 1) / kLines * width;
  ForEachGroup(count, split, tile, [&](int i, int part, bool real) {
    const int unit = i % width;
    const int first = i / width * kLines;
    const bool leads = real && part == 0;
    const float start =
        leads && bias != nullptr ? LoadConstant(bias + unit) : 0;
    UnitSums<kLines> own{weights + unit * split + part, width * split, split};
    REFLEXD_UNROLL
    for (int j = 0; j < kLines; ++j) {
      // A line beyond the last repeats that one, and is not stored.
      own.x[j] =
          x + (first + j < lines ? first + j : lines - 1) * op.depth + part;
      own.sums[j] = start;
    }
    own.AddProducts(real ? (op.depth - part + split - 1) / split : 0);
    REFLEXD_UNROLL
    for (int j = 0; j < kLines; ++j) {
      const float sum = GroupSum(own.sums[j], split);
      if (leads && first + j < lines) {
        Store(y + (first + j) * width + unit, Apply(op.f, sum));
      }
    }
  });
}

REFLEXD_DEVICE void Dense(const Instruction& op, const Tile& tile) {
  if (tile.rows * op.lines == 1) return DenseLines<1>(op, tile);
  DenseLines<kLinesPerWeight>(op, tile);
}

// `factor(operand, i)` reads number i of one of the two factors.
template <typename Factor>
REFLEXD_DEVICE void MatMulOf(const Instruction& op, const Tile& tile,
                             Factor factor) {
  const float* a = tile.At(op.in[0]);
  const float* b = tile.At(op.in[1]);
  float* y = tile.At(op.out[0]);
  const Ending ending(op, tile);
  const bool transpose_a = op.product.transpose_a;
  const bool transpose_b = op.product.transpose_b;
  ForEach(op, tile, [&](int i) {
    const int row = i / op.items;
    const int matrix = i % op.items / (op.lines * op.width);
    const int line = i / op.width % op.lines;
    const int column = i % op.width;
    const float* own_a = a + row * op.in[0].stride;
    const float* own_b = b + row * op.in[1].stride;
    int left =
        matrix * op.lines * op.depth + (transpose_a ? line : line * op.depth);
    int right = matrix * op.depth * op.width +
                (transpose_b ? column * op.depth : column);
    float sum = 0;
    for (int k = 0; k < op.depth; ++k) {
      sum = fmaf(factor(own_a, left), factor(own_b, right), sum);
      left += transpose_a ? op.lines : 1;
      right += transpose_b ? 1 : op.width;
    }
    Deliver(op, y + i, ending.Of(sum, i));
  });
}

REFLEXD_DEVICE void MatMul(const Instruction& op, const Tile& tile) {
  MatMulOf(op, tile, [](const float* x, int i) { return Load(x + i); });
}

// For a product of any type that cuBLASLt declines.
REFLEXD_DEVICE void AnyMatMul(const Instruction& op, const Tile& tile) {
  if (op.product.type == DataType::kFloat) return MatMul(op, tile);
  const bool half = op.product.type == DataType::kHalf;
  MatMulOf(op, tile, [half](const float* x, int i) {
    const uint16_t bits = Load(reinterpret_cast<const uint16_t*>(x) + i);
    return half ? FloatOfHalf(bits) : FloatOfBits(uint32_t{bits} << 16);
  });
}

}  // namespace
}  // namespace reflexd::cuda
