// The kernels. Include it once, after a simt.h: nvcc compiles it for the GPU,
// and the tests compile the same text for the host.
//
// No operation mixes rows, so a block takes its own tile of rows through a list
// of instructions and never waits for another block.

#include <cfloat>

#include "core/cuda/activations-inl.h"
#include "core/cuda/kernel_args.h"

namespace reflexd::cuda {
namespace {

// A block's share of the batch.
struct Tile {
  const KernelArgs& args;
  TileHeader* header;
  int first_row;  // Within the batch.
  int rows;
  float* values;
  int values_capacity;
  int values_first_row;

  // This tile's rows of a value that has `size` floats in each.
  REFLEXD_DEVICE float* Value(int offset, int size) const {
    return values + int64_t{offset} * values_capacity +
           int64_t{values_first_row} * size;
  }
  REFLEXD_DEVICE float* Port(int64_t offset, int size) const {
    return args.ports + offset * args.capacity + int64_t{first_row} * size;
  }
  REFLEXD_DEVICE void FlagBeyond(float limit, float value, int row) const {
    if (!(fabsf(value) <= limit)) AtomicOr(&header->flagged[row], 1);
  }
};

REFLEXD_DEVICE int SizeOf(const Instruction& op) { return op.lines * op.width; }

// Shares the indices of the result's elements among the block's threads.
template <typename Body>
REFLEXD_DEVICE void ForEach(const Instruction& op, const Tile& tile,
                            Body body) {
  const int count = tile.rows * SizeOf(op);
  for (int i = ThreadIndex(); i < count; i += ThreadCount()) body(i);
}

// out[0] = function(in[0], its position in the line).
template <typename Function>
REFLEXD_DEVICE void Map(const Instruction& op, const Tile& tile,
                        Function function) {
  const float* x = tile.Value(op.in[0], SizeOf(op));
  float* y = tile.Value(op.out[0], SizeOf(op));
  ForEach(op, tile,
          [&](int i) { Store(y + i, function(Load(x + i), i % op.width)); });
}

REFLEXD_DEVICE void Input(const Instruction& op, const Tile& tile) {
  const float* port = tile.Port(op.external, SizeOf(op));
  float* y = tile.Value(op.out[0], SizeOf(op));
  ForEach(op, tile, [&](int i) { Store(y + i, Load(port + i)); });
}

REFLEXD_DEVICE void Gather(const Instruction& op, const Tile& tile) {
  const int size = SizeOf(op);
  float* y = tile.Value(op.out[0], size);
  ForEach(op, tile, [&](int i) {
    const float* state = Load(&tile.header->from[i / size]);
    Store(y + i, Load(state + op.external + i % size));
  });
}

REFLEXD_DEVICE void Output(const Instruction& op, const Tile& tile) {
  const int size = SizeOf(op);
  const float* x = tile.Value(op.in[0], size);
  float* port = tile.Port(op.external, size);
  ForEach(op, tile, [&](int i) {
    const float value = Load(x + i);
    Store(port + i, value);
    tile.FlagBeyond(FLT_MAX, value, i / size);
  });
}

REFLEXD_DEVICE void Scatter(const Instruction& op, const Tile& tile) {
  const int size = SizeOf(op);
  const float* x = tile.Value(op.in[0], size);
  ForEach(op, tile, [&](int i) {
    const float value = Load(x + i);
    Store(Load(&tile.header->to[i / size]) + op.external + i % size, value);
    tile.FlagBeyond(FLT_MAX, value, i / size);
  });
}

REFLEXD_DEVICE void Check(const Instruction& op, const Tile& tile) {
  const int size = SizeOf(op);
  const float* x = tile.Value(op.in[0], size);
  ForEach(op, tile,
          [&](int i) { tile.FlagBeyond(op.limit, Load(x + i), i / size); });
}

// The sum over each aligned group of `group` lanes, in all of them.
REFLEXD_DEVICE float GroupSum(float value, int group) {
  for (int mask = group / 2; mask > 0; mask /= 2) {
    value += ShuffleXor(value, mask);
  }
  return value;
}

// The weights are fetched several at a time, since a single row has little else
// to hide their latency behind.
REFLEXD_DEVICE float AddProducts(float sum, const float* weights,
                                 int weight_stride, const float* x,
                                 int x_stride, int terms) {
  constexpr int kInFlight = 16;
  for (int first = 0; first < terms; first += kInFlight) {
    float fetched[kInFlight];
    REFLEXD_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const int k = first + i;
      fetched[i] = k < terms ? LoadConstant(weights + k * weight_stride) : 0;
    }
    REFLEXD_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const int k = first + i;
      if (k < terms) sum = fmaf(fetched[i], Load(x + k * x_stride), sum);
    }
  }
  return sum;
}

// `split` neighbouring threads share each sum, which keeps a block busy on a
// single row. The order of a sum depends on the layer alone, not on the batch.
REFLEXD_DEVICE void Dense(const Instruction& op, const Tile& tile) {
  const float* x = tile.Value(op.in[0], op.lines * op.depth);
  float* y = tile.Value(op.out[0], SizeOf(op));
  const int count = tile.rows * SizeOf(op) * op.split;
  const int stride = op.width * op.split;
  const int lane = ThreadIndex() % kWarpSize;
  // A warp stays together for the shuffles, even where it runs off the end.
  for (int i = ThreadIndex(); i - lane < count; i += ThreadCount()) {
    const int result = i / op.split;
    const int part = i % op.split;
    float sum = 0;
    if (i < count) {
      const float* weights = op.first + i % stride;
      const float* line = x + result / op.width * op.depth + part;
      const int terms = (op.depth - part + op.split - 1) / op.split;
      if (part == 0 && op.second != nullptr) {
        sum = LoadConstant(op.second + result % op.width);
      }
      sum = AddProducts(sum, weights, stride, line, op.split, terms);
    }
    sum = GroupSum(sum, op.split);
    if (i < count && part == 0) Store(y + result, Apply(op.f, sum));
  }
}

// A warp for each line.
REFLEXD_DEVICE void Softmax(const Instruction& op, const Tile& tile) {
  const int lane = ThreadIndex() % kWarpSize;
  for (int line = ThreadIndex() / kWarpSize; line < tile.rows * op.lines;
       line += ThreadCount() / kWarpSize) {
    const float* x = tile.Value(op.in[0], SizeOf(op)) + line * op.width;
    float* y = tile.Value(op.out[0], SizeOf(op)) + line * op.width;
    float largest = -FLT_MAX;
    for (int i = lane; i < op.width; i += kWarpSize) {
      largest = fmaxf(largest, Load(x + i));
    }
    for (int mask = kWarpSize / 2; mask > 0; mask /= 2) {
      largest = fmaxf(largest, ShuffleXor(largest, mask));
    }
    float sum = 0;
    for (int i = lane; i < op.width; i += kWarpSize) {
      sum += expf(Load(x + i) - largest);
    }
    sum = GroupSum(sum, kWarpSize);
    for (int i = lane; i < op.width; i += kWarpSize) {
      Store(y + i, expf(Load(x + i) - largest) / sum);
    }
  }
}

REFLEXD_DEVICE void Standardize(const Instruction& op, const Tile& tile) {
  const float* mean = tile.args.normalizers + op.external;
  const float* scale = mean + op.width;
  Map(op, tile, [&](float x, int feature) {
    return (x - Load(mean + feature)) * Load(scale + feature);
  });
}

REFLEXD_DEVICE void Bound(const Instruction& op, const Tile& tile) {
  Map(op, tile, [&](float x, int feature) {
    return Clamp(x, LoadConstant(op.first + feature),
                 LoadConstant(op.second + feature));
  });
}

REFLEXD_DEVICE void Squash(const Instruction& op, const Tile& tile) {
  const float* x = tile.Value(op.in[0], op.lines * op.depth);
  float* y = tile.Value(op.out[0], SizeOf(op));
  ForEach(op, tile, [&](int i) {
    Store(y + i, tanhf(Load(x + i / op.width * op.depth + i % op.width)));
  });
}

REFLEXD_DEVICE void GruGates(const Instruction& op, const Tile& tile) {
  const float* a = tile.Value(op.in[0], op.depth);
  const float* u = tile.Value(op.in[1], op.depth);
  const float* h = tile.Value(op.in[2], op.width);
  float* next = tile.Value(op.out[0], op.width);
  const bool fast = op.f.function == ActivationFunction::kFastTanh;
  const auto gate = [&](int at) {
    const float x = Load(a + at) + Load(u + at);
    return fast ? (1 + RationalTanh(x / 2)) / 2 : Logistic(x);
  };
  ForEach(op, tile, [&](int i) {
    const int at = i / op.width * op.depth + i % op.width;
    const float r = gate(at);
    const float z = gate(at + op.width);
    const float x =
        Load(a + at + 2 * op.width) + r * Load(u + at + 2 * op.width);
    const float n = fast ? RationalTanh(x) : tanhf(x);
    Store(next + i, (1 - z) * n + z * Load(h + i));
  });
}

REFLEXD_DEVICE void LstmGates(const Instruction& op, const Tile& tile) {
  const float* a = tile.Value(op.in[0], op.depth);
  const float* u = tile.Value(op.in[1], op.depth);
  const float* c = tile.Value(op.in[2], op.width);
  float* next_h = tile.Value(op.out[0], op.width);
  float* next_c = tile.Value(op.out[1], op.width);
  ForEach(op, tile, [&](int i) {
    const auto gate = [&](int block) {
      const int at = i / op.width * op.depth + block * op.width + i % op.width;
      return Load(a + at) + Load(u + at);
    };
    const float cell =
        Logistic(gate(1)) * Load(c + i) + Logistic(gate(0)) * tanhf(gate(2));
    Store(next_c + i, cell);
    Store(next_h + i, Logistic(gate(3)) * tanhf(cell));
  });
}

REFLEXD_DEVICE void Narrow(const Instruction& op, const Tile& tile) {
  const float* x = tile.Value(op.in[0], op.lines * op.depth);
  auto* y = reinterpret_cast<uint16_t*>(tile.Value(op.out[0], SizeOf(op) / 2));
  ForEach(op, tile, [&](int i) {
    const int k = i % op.width;
    const float value =
        k < op.depth ? Load(x + i / op.width * op.depth + k) : 0;
    Store(y + i,
          op.code == Code::kToHalf ? HalfBits(value) : Bfloat16Bits(value));
  });
}

template <Kernel kKernel>
REFLEXD_DEVICE void Execute(const Instruction& op, const Tile& tile) {
  switch (op.code) {
    case Code::kInput:
      return Input(op, tile);
    case Code::kGather:
      return Gather(op, tile);
    case Code::kOutput:
      return Output(op, tile);
    case Code::kScatter:
      return Scatter(op, tile);
    case Code::kActivate:
      return Map(op, tile, [&](float x, int) { return Apply(op.f, x); });
    case Code::kSoftmax:
      return Softmax(op, tile);
    case Code::kStandardize:
      return Standardize(op, tile);
    case Code::kBound:
      return Bound(op, tile);
    case Code::kSquash:
      return Squash(op, tile);
    case Code::kGruGates:
      return GruGates(op, tile);
    case Code::kLstmGates:
      return LstmGates(op, tile);
    case Code::kDense:
      if constexpr (kKernel == Kernel::kFused) Dense(op, tile);
      return;
    case Code::kCheck:
      if constexpr (kKernel == Kernel::kSegment) Check(op, tile);
      return;
    case Code::kToBfloat16:
    case Code::kToHalf:
      if constexpr (kKernel == Kernel::kSegment) Narrow(op, tile);
      return;
    case Code::kProduct:
      return;
  }
}

REFLEXD_DEVICE float* StateRow(const KernelArgs& args, Slot slot) {
  return Load(args.chunks + (slot >> kSlotRowBits)) +
         int64_t{slot & kSlotRowMask} * args.state_size;
}

// The block's last threads fetch the slots while its first ones fetch the
// inputs, so the two trips over the bus overlap.
REFLEXD_DEVICE void FillHeader(const Tile& tile) {
  const KernelArgs& args = tile.args;
  const int row = ThreadCount() - 1 - ThreadIndex();
  if (row >= tile.rows) return;
  const int at = tile.first_row + row;
  const Slot from = args.from != nullptr ? Load(args.from + at) : 0;
  const Slot to = args.to != nullptr ? Load(args.to + at) : 0;
  if (args.from != nullptr) {
    Store<const float*>(&tile.header->from[row], StateRow(args, from));
  }
  if (args.to != nullptr) Store(&tile.header->to[row], StateRow(args, to));
  Store(&tile.header->flagged[row], 0);
}

template <Kernel kKernel>
REFLEXD_KERNEL(kMaxBlockThreads)
void RunTile(REFLEXD_KERNEL_ARGS KernelArgs args) {
  auto* header = static_cast<TileHeader*>(SharedMemory());
  int batch_rows = args.rows;
  if (args.live_rows != nullptr) {
    if (ThreadIndex() == 0) Store(&header->batch_rows, Load(args.live_rows));
    Barrier();
    batch_rows = Load(&header->batch_rows);
  }
  const int first_row = BlockIndex() * args.tile_rows;
  const int left = batch_rows - first_row;
  if (left <= 0) return;

  constexpr bool kFused = kKernel == Kernel::kFused;
  const Tile tile{args,
                  header,
                  first_row,
                  left < args.tile_rows ? left : args.tile_rows,
                  kFused ? reinterpret_cast<float*>(header + 1) : args.arena,
                  kFused ? args.tile_rows : args.capacity,
                  kFused ? 0 : first_row};
  FillHeader(tile);
  for (int i = 0; i < args.instruction_count; ++i) {
    const Instruction op = Load(args.instructions + i);
    if (op.barrier != 0) Barrier();
    Execute<kKernel>(op, tile);
  }

  if (args.finite == nullptr) return;
  Barrier();
  if (const int row = ThreadIndex(); row < tile.rows) {
    Store<uint8_t>(args.finite + first_row + row,
                   Load(&header->flagged[row]) == 0 ? 1 : 0);
  }
}

}  // namespace
}  // namespace reflexd::cuda
