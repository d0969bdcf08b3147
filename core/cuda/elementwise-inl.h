// The instructions that sum nothing, for kernels-inl.h.

#include <cfloat>

#include "core/ops/noise.h"

namespace reflexd::cuda {
namespace {

REFLEXD_DEVICE void Input(const Instruction& op, const Tile& tile) {
  const float* port = tile.Port(op.external, op.items);
  float* y = tile.Rows(op.out[0]);
  ForEach(op, tile, [&](int i) { Store(y + i, Load(port + i)); });
}

// A warp fetches whole words, as the bus is slow at single bytes.
REFLEXD_DEVICE void InputBytes(const Instruction& op, const Tile& tile) {
  const auto* port =
      reinterpret_cast<const uint32_t*>(tile.Port(op.external, op.items));
  float* y = tile.Rows(op.out[0]);
  const int size = op.out[0].stride;
  ForEach(op, tile, [&](int i) {
    uint32_t word = Load(port + i);
    float* row = y + i / op.items * size;
    const int first = i % op.items * 4;
    for (int at = first; at < first + 4 && at < size; ++at, word >>= 8)
      Store(row + at, static_cast<float>(word & 0xff));
  });
}

REFLEXD_DEVICE void Gather(const Instruction& op, const Tile& tile) {
  float* y = tile.Rows(op.out[0]);
  ForEach(op, tile, [&](int i) {
    const float* state = Load(&tile.infos[i / op.items].from);
    Store(y + i, Load(state + op.external + i % op.items));
  });
}

REFLEXD_DEVICE void Output(const Instruction& op, const Tile& tile) {
  const float* x = tile.Rows(op.in[0]);
  float* port = tile.Port(op.external, op.items);
  ForEach(op, tile, [&](int i) {
    const float value = Load(x + i);
    Store(port + i, value);
    tile.FlagBeyond(FLT_MAX, value, i / op.items);
  });
}

REFLEXD_DEVICE void Scatter(const Instruction& op, const Tile& tile) {
  const float* x = tile.Rows(op.in[0]);
  ForEach(op, tile, [&](int i) {
    const float value = Load(x + i);
    const int row = i / op.items;
    const int64_t at = op.external + i % op.items;
    Store(Load(&tile.infos[row].to) + at, value);
    if (float* copy = Load(&tile.infos[row].copy)) Store(copy + at, value);
    tile.FlagBeyond(FLT_MAX, value, row);
  });
}

REFLEXD_DEVICE float* StateRow(const KernelArgs& args, Slot slot) {
  return Load(args.chunks + (slot >> kSlotRowBits)) +
         int64_t{slot & kSlotRowMask} * args.state_size;
}

REFLEXD_DEVICE void ReadStates(const Instruction& op, const Tile& tile) {
  const KernelArgs& args = tile.args;
  ForEach(op, tile, [&](int i) {
    const float* state = StateRow(args, Load(args.from + i / op.items));
    Store(args.state_copies + i, Load(state + i % op.items));
  });
}

REFLEXD_DEVICE void WriteStates(const Instruction& op, const Tile& tile) {
  const KernelArgs& args = tile.args;
  ForEach(op, tile, [&](int i) {
    float* state = StateRow(args, Load(args.to + i / op.items));
    Store(state + i % op.items, Load(args.state_copies + i));
  });
}

REFLEXD_DEVICE void Check(const Instruction& op, const Tile& tile) {
  const float* x = tile.Rows(op.in[0]);
  ForEach(op, tile, [&](int i) {
    tile.FlagBeyond(op.scalar, Load(x + i), i / op.items);
  });
}

REFLEXD_DEVICE void Fill(const Instruction& op, const Tile& tile) {
  float* y = tile.At(op.out[0]);
  ForEach(op, tile, [&](int i) { Store(y + i, op.scalar); });
}

// An element's place in each of a walk's operands.
struct Places {
  REFLEXD_DEVICE Places(const Walk& walk, int index)
      : a(walk.starts[0]), b(walk.starts[1]), c(walk.starts[2]) {
    for (int i = walk.rank - 1; i >= 0; --i) {
      const Walk::Axis& axis = walk.axes[i];
      const int above = i == 0 ? 0 : index / axis.extent;
      const int position = index - above * axis.extent;
      a += position * axis.strides[0];
      b += position * axis.strides[1];
      c += position * axis.strides[2];
      index = above;
    }
  }

  int a;
  int b;
  int c;
};

REFLEXD_DEVICE void Move(const Instruction& op, const Tile& tile) {
  const float* x = tile.At(op.in[0]);
  float* y = tile.Rows(op.out[0]);
  ForEach(op, tile, [&](int i) {
    const int row = i / op.items;
    const Places at(op.walk, i % op.items);
    Store(y + (row * op.out[0].stride + at.b),
          Load(x + (row * op.in[0].stride + at.a)));
  });
}

REFLEXD_DEVICE void Map(const Instruction& op, const Tile& tile) {
  const float* a = tile.At(op.in[0]);
  const float* b = tile.At(op.in[1]);
  const float* c = tile.At(op.in[2]);
  float* y = tile.Rows(op.out[0]);
  ForEach(op, tile, [&](int i) {
    const int row = i / op.items;
    const Places at(op.walk, i % op.items);
    const auto fetch = [&](const float* x, int which, int place) {
      return x == nullptr ? 0 : Load(x + (row * op.in[which].stride + place));
    };
    Store(y + i, Evaluate(op.f.function, op.f.alpha, fetch(a, 0, at.a),
                          fetch(b, 1, at.b), fetch(c, 2, at.c)));
  });
}

// What follows the sum at `i` of the result, whose lines are `width` long.
struct Ending {
  REFLEXD_DEVICE Ending(const Instruction& op, const Tile& tile)
      : op(op), bias(tile.At(op.in[2])), residual(tile.At(op.in[3])) {}

  REFLEXD_DEVICE float Of(float sum, int i) const {
    if (bias != nullptr) sum += Load(bias + i % op.width);
    if (residual != nullptr) sum += Load(residual + i);
    return Apply(op.f, sum);
  }

  const Instruction& op;
  const float* bias;
  const float* residual;
};

REFLEXD_DEVICE void Finish(const Instruction& op, const Tile& tile) {
  const float* x = tile.At(op.in[0]);
  float* y = tile.At(op.out[0]);
  const Ending ending(op, tile);
  ForEach(op, tile, [&](int i) { Store(y + i, ending.Of(Load(x + i), i)); });
}

// The entry that `id` names, or -1.
REFLEXD_DEVICE int EntryOf(const Instruction& op, float id) {
  const auto limit = static_cast<float>(op.depth);
  if (!(id < limit && id >= (op.wrap ? -limit : 0))) return -1;
  const auto entry = static_cast<int>(id);
  if (static_cast<float>(entry) != id) return -1;
  return entry < 0 ? entry + op.depth : entry;
}

REFLEXD_DEVICE void Lookup(const Instruction& op, const Tile& tile) {
  const float* table = tile.At(op.in[0]);
  const float* ids = tile.At(op.in[1]);
  float* y = tile.At(op.out[0]);
  ForEach(op, tile, [&](int i) {
    const int row = i / op.items;
    const int line = i % op.items / op.width;
    const int entry = EntryOf(op, Load(ids + row * op.count + line % op.count));
    const int at = row * op.in[0].stride +
                   (line / op.count * op.depth + entry) * op.width +
                   i % op.width;
    Store(y + i, entry < 0 ? NAN : Load(table + at));
  });
}

REFLEXD_DEVICE void Collect(const Instruction& op, const Tile& tile) {
  const float* x = tile.At(op.in[0]);
  const float* turns = tile.At(op.in[1]);
  float* all = tile.At(op.out[0]);
  ForEach(op, tile, [&](int i) {
    const int row = i / op.items;
    const auto turn = static_cast<int>(Load(turns + row));
    Store(all + (row * op.out[0].stride + turn * op.items + i % op.items),
          Load(x + i));
  });
}

// Atomic additions would come in any order. Instead a thread owns one column of
// every `chunk`th entry, and goes through all ids for those.
REFLEXD_DEVICE void LookupGradient(const Instruction& op, const Tile& tile) {
  const float* ids = tile.At(op.in[0]);
  const float* dy = tile.At(op.in[1]);
  float* table = tile.At(op.out[0]);
  ForEach(op, tile, [&](int i) {
    const int column = i % op.width;
    const int owner = i / op.width % op.chunk;
    const int line = i % op.items / op.width / op.chunk;
    const int first = i / op.items;
    const int end = op.out[0].stride == 0 ? tile.rows : first + 1;
    for (int row = first; row < end; ++row) {
      for (int k = 0; k < op.count; ++k) {
        const int entry = EntryOf(op, Load(ids + row * op.count + k));
        if (entry < 0 || entry == op.padding_id) continue;
        if (entry % op.chunk != owner) continue;
        const int from = ((row * op.lines + line) * op.count + k) * op.width;
        const int to =
            row * op.out[0].stride + (line * op.depth + entry) * op.width;
        Deliver(op, table + to + column, Load(dy + from + column));
      }
    }
  });
}

REFLEXD_DEVICE void Narrow(const Instruction& op, const Tile& tile) {
  const float* x = tile.At(op.in[0]);
  auto* y = reinterpret_cast<uint16_t*>(tile.At(op.out[0]));
  ForEach(op, tile, [&](int i) {
    const int k = i % op.width;
    const float value =
        k < op.depth ? Load(x + i / op.width * op.depth + k) : 0;
    Store(y + i,
          op.code == Code::kToHalf ? HalfBits(value) : Bfloat16Bits(value));
  });
}

REFLEXD_DEVICE void Widen(const Instruction& op, const Tile& tile) {
  const auto* x = reinterpret_cast<const uint16_t*>(tile.At(op.in[0]));
  float* y = tile.At(op.out[0]);
  ForEach(op, tile, [&](int i) {
    Store(y + i, FloatOfBits(uint32_t{Load(x + i)} << 16));
  });
}

REFLEXD_DEVICE void Noise(const Instruction& op, const Tile& tile) {
  float* y = tile.At(op.out[0]);
  const uint64_t* given = tile.args.noise_key;
  const uint64_t key = given == nullptr ? op.key : Load(given);
  ForEach(op, tile, [&](int i) {
    const bool dropped = ops::NoiseAt(key, op.stream, i) < op.scalar;
    Store(y + i, dropped ? 0 : 1 / (1 - op.scalar));
  });
}

}  // namespace
}  // namespace reflexd::cuda
