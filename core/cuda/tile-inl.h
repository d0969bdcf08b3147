// How threads find their share of an instruction, for kernels-inl.h.

#include "core/cuda/kernel_args.h"

namespace reflexd::cuda {
namespace {

// Some rows, and the threads that work on them: one block's tile, or the whole
// batch and the whole grid.
struct Tile {
  const KernelArgs& args;
  int thread;
  int threads;
  int first_row;  // Within the batch.
  int rows;
  RowInfo* infos;  // From the first row on.
  float* values;
  int values_capacity;
  int values_first_row;
  bool serving;  // Whether every batched operand is a value.

  // A batched operand in the tile's first row. Unlike At, it lets the compiler
  // see that the fused kernel's lie in shared memory, which is quicker to read.
  REFLEXD_DEVICE float* Rows(const Operand& x) const {
    return serving ? Value(x) : At(x);
  }
  REFLEXD_DEVICE float* Value(const Operand& x) const {
    return values + int64_t{x.offset} * values_capacity +
           int64_t{values_first_row} * x.stride;
  }
  // Any operand, or null if it is not given.
  REFLEXD_DEVICE float* At(const Operand& x) const {
    if (x.home == Home::kValue) return Value(x);
    if (x.home == Home::kNormalizers) return args.normalizers + x.offset;
    return x.address + int64_t{first_row} * x.stride;
  }
  REFLEXD_DEVICE float* Port(int64_t offset, int size) const {
    return args.ports + offset * args.capacity + int64_t{first_row} * size;
  }
  REFLEXD_DEVICE void FlagBeyond(float limit, float value, int row) const {
    if (!(fabsf(value) <= limit)) AtomicOr(&infos[row].flagged, 1);
  }
};

REFLEXD_DEVICE int ItemCount(const Instruction& op, const Tile& tile) {
  return op.accumulates && op.out[0].stride == 0 ? op.items
                                                 : tile.rows * op.items;
}

// Shares the items of all rows among the threads.
template <typename Body>
REFLEXD_DEVICE void ForEach(const Instruction& op, const Tile& tile,
                            Body body) {
  const int count = ItemCount(op, tile);
  for (int i = tile.thread; i < count; i += tile.threads) body(i);
}

// Calls body(item, part, real) in each of the `split` neighbouring threads that
// share one of `count` items. A warp stays together for the shuffles even where
// it runs off the end; there `real` is false, and the item is the first.
template <typename Body>
REFLEXD_DEVICE void ForEachGroup(int count, int split, const Tile& tile,
                                 Body body) {
  const int within_warp = tile.thread % kWarpSize / split;
  for (int i = tile.thread / split; i - within_warp < count;
       i += tile.threads / split) {
    body(i < count ? i : 0, tile.thread % split, i < count);
  }
}

template <typename Body>
REFLEXD_DEVICE void ForEachGroup(const Instruction& op, const Tile& tile,
                                 Body body) {
  ForEachGroup(ItemCount(op, tile), op.split, tile, body);
}

// The sum over each aligned group of `group` lanes, in all of them.
REFLEXD_DEVICE float GroupSum(float value, int group) {
  for (int mask = group / 2; mask > 0; mask /= 2) {
    value += ShuffleXor(value, mask);
  }
  return value;
}

REFLEXD_DEVICE void Deliver(const Instruction& op, float* to, float value) {
  Store(to, op.accumulates ? Load(to) + value : value);
}

}  // namespace
}  // namespace reflexd::cuda
