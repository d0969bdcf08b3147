// The kernels. Include it once, after a simt.h: nvcc compiles it for the GPU,
// and the tests compile the same text for the host.
//
// In serving no operation mixes rows, so a block can take its own tile of rows
// through a list of instructions, and never waits for another block.

// Each is written in terms of those before it.
// clang-format off
#include "core/cuda/functions-inl.h"
#include "core/cuda/tile-inl.h"
#include "core/cuda/elementwise-inl.h"
#include "core/cuda/gates-inl.h"
#include "core/cuda/products-inl.h"
#include "core/cuda/sums-inl.h"
#include "core/cuda/windows-inl.h"
// clang-format on
#include "core/plan/weight_update.h"

namespace reflexd::cuda {
namespace {

// A kernel has the code only of what can come its way.
template <Kernel kKernel>
REFLEXD_DEVICE void Execute(const Instruction& op, const Tile& tile) {
  // clang-format off
  switch (op.code) {
    case Code::kInput: return Input(op, tile);
    case Code::kInputBytes: return InputBytes(op, tile);
    case Code::kGather: return Gather(op, tile);
    case Code::kOutput: return Output(op, tile);
    case Code::kScatter: return Scatter(op, tile);
    case Code::kCheck: return Check(op, tile);
    case Code::kFill: return Fill(op, tile);
    case Code::kMove: return Move(op, tile);
    case Code::kMap: return Map(op, tile);
    case Code::kLookup: return Lookup(op, tile);
    case Code::kCollect: return Collect(op, tile);
    case Code::kGates: return Gates(op, tile);
    case Code::kSum: return Sum(op, tile);
    case Code::kExtreme: return Extreme(op, tile);
    case Code::kSoftmax: return Softmax(op, tile);
    case Code::kLayerNorm: return LayerNorm(op, tile);
    case Code::kPool:
    case Code::kMendPool: return Pool(op, tile);
    default: break;
  }
  if constexpr (kKernel == Kernel::kFused) {
    if (op.code == Code::kDense) return Dense(op, tile);
    if (op.code == Code::kMatMul) return MatMul(op, tile);
  } else {
    switch (op.code) {
      case Code::kFinish: return Finish(op, tile);
      case Code::kToBfloat16:
      case Code::kToHalf: return Narrow(op, tile);
      case Code::kFromBfloat16: return Widen(op, tile);
      default: break;
    }
  }
  if constexpr (kKernel != Kernel::kSegment) {
    if (op.code == Code::kConvolution) return Convolution(op, tile);
  }
  if constexpr (kKernel == Kernel::kSpread) {
    switch (op.code) {
      case Code::kMatMul: return AnyMatMul(op, tile);
      case Code::kReadStates: return ReadStates(op, tile);
      case Code::kWriteStates: return WriteStates(op, tile);
      case Code::kNoise: return Noise(op, tile);
      case Code::kLookupGradient: return LookupGradient(op, tile);
      case Code::kGatesGradient: return GatesGradient(op, tile);
      case Code::kPoolGradient: return PoolGradient(op, tile);
      case Code::kConvolutionInputGradient:
        return ConvolutionInputGradient(op, tile);
      case Code::kConvolutionWeightGradient:
        return ConvolutionWeightGradient(op, tile);
      default: break;
    }
  }
  // clang-format on
}

// The block's last threads fetch the slots while its first ones fetch the
// inputs, so the two trips over the bus overlap.
REFLEXD_DEVICE void FillInfos(const Tile& tile) {
  const KernelArgs& args = tile.args;
  const int row = tile.threads - 1 - tile.thread;
  if (row >= tile.rows) return;
  RowInfo* info = tile.infos + row;
  if (args.from != nullptr) {
    const Slot from = Load(args.from + tile.first_row + row);
    const Slot to = Load(args.to + tile.first_row + row);
    const bool wanted = Load(args.wants_state + tile.first_row + row) != 0;
    float* copy =
        args.state_copies + int64_t{tile.first_row + row} * args.state_size;
    Store<float*>(&info->copy, wanted ? copy : nullptr);
    Store<const float*>(&info->from, StateRow(args, from));
    Store(&info->to, StateRow(args, to));
  }
  Store(&info->flagged, 0);
}

// One thread of each block asks, as the count may lie across the bus.
REFLEXD_DEVICE int ShareLiveRows(const KernelArgs& args) {
  int* shared = static_cast<int*>(SharedMemory());
  if (ThreadIndex() == 0) {
    const int rows = Load(args.live_rows);
    Store(shared, rows);
    if (BlockIndex() == 0 && args.live_rows_copy != nullptr) {
      Store(args.live_rows_copy, rows);
    }
  }
  Barrier();
  return Load(shared);
}

// Brings all instructions near at once, instead of each when it is due.
REFLEXD_DEVICE void PrefetchInstructions(const KernelArgs& args) {
  constexpr int kCacheLine = 128;
  const int at = ThreadIndex() * kCacheLine;
  if (at < args.instruction_count * static_cast<int>(sizeof(Instruction))) {
    Prefetch(reinterpret_cast<const char*>(args.instructions) + at);
  }
}

template <Kernel kKernel>
REFLEXD_KERNEL(kMaxBlockThreads)
void RunTile(REFLEXD_KERNEL_ARGS KernelArgs args) {
  constexpr bool kFused = kKernel == Kernel::kFused;
  PrefetchInstructions(args);
  const int first_row = BlockIndex() * args.tile_rows;
  const int left = (kFused ? args.rows : ShareLiveRows(args)) - first_row;
  if (left <= 0) return;

  auto* shared = static_cast<RowInfo*>(SharedMemory());
  const Tile tile{
      args,
      ThreadIndex(),
      ThreadCount(),
      first_row,
      left < args.tile_rows ? left : args.tile_rows,
      kFused ? shared : args.row_infos + first_row,
      kFused ? reinterpret_cast<float*>(shared + kMaxTileRows) : args.arena,
      kFused ? args.tile_rows : args.capacity,
      kFused ? 0 : first_row,
      true};
  if (kFused || args.live_rows_copy != nullptr) FillInfos(tile);
  for (int i = 0, turn = 0; i < args.instruction_count; ++i) {
    const Instruction& op = ViewConstant(args.instructions + i);
    if (op.barrier) Barrier();
    if (op.code != Code::kRepeat) {
      Execute<kKernel>(op, tile);
    } else if (++turn < op.count) {
      i -= op.lines + 1;
    } else {
      turn = 0;
    }
  }

  if (args.finite == nullptr) return;
  Barrier();
  if (const int row = tile.thread; row < tile.rows) {
    Store<uint8_t>(args.finite + first_row + row,
                   Load(&tile.infos[row].flagged) == 0 ? 1 : 0);
  }
}

REFLEXD_KERNEL(kMaxBlockThreads)
void RunSpread(REFLEXD_KERNEL_ARGS KernelArgs args,
               REFLEXD_KERNEL_ARGS Instruction op) {
  const Tile batch{args,
                   BlockIndex() * ThreadCount() + ThreadIndex(),
                   BlockCount() * ThreadCount(),
                   0,
                   args.live_rows == nullptr ? args.rows : Load(args.live_rows),
                   args.row_infos,
                   args.arena,
                   args.capacity,
                   0,
                   false};
  Execute<Kernel::kSpread>(op, batch);
}

// Reads and writes each number once.
REFLEXD_KERNEL(kMaxBlockThreads)
void RunUpdate(REFLEXD_KERNEL_ARGS WeightUpdate update) {
  const int64_t threads = int64_t{BlockCount()} * ThreadCount();
  for (int64_t i = BlockIndex() * ThreadCount() + ThreadIndex();
       i < update.size; i += threads) {
    update.Apply(
        i, [](const float* from) { return Load(from); },
        [](float* to, float value) { Store(to, value); });
  }
}

}  // namespace
}  // namespace reflexd::cuda
