#include "core/cuda/launches.h"

#include <algorithm>
#include <utility>

#include "core/base/status.h"

namespace reflexd::cuda {
namespace {

constexpr int kInfoBytes = kMaxTileRows * sizeof(RowInfo);

int DivideUp(int a, int b) { return (a + b - 1) / b; }

KernelLaunch Tiled(const Program& program, KernelArgs args, int most_tile_rows,
                   const Device& device) {
  const int blocks = device.options().blocks_per_multiprocessor *
                     device.runtime().info().multiprocessors;
  args.tile_rows = std::min(DivideUp(args.rows, blocks), most_tile_rows);
  return {program.target.kernel, DivideUp(args.rows, args.tile_rows),
          program.target.threads, sizeof(int), args};
}

}  // namespace

int RowsInSharedMemory(const Program& fused) {
  constexpr int64_t kFloats = (kMaxSharedBytes - kInfoBytes) / sizeof(float);
  return static_cast<int>(
      std::min<int64_t>(kFloats / fused.values_size, kMaxTileRows));
}

KernelLaunch FusedLaunch(const ResidentProgram& program, KernelArgs args,
                         int rows, const Device& device) {
  const Program& host = program.host;
  args.instructions = program.instructions;
  args.instruction_count = static_cast<int>(host.instructions.size());
  args.rows = rows;
  KernelLaunch launch = Tiled(host, args, RowsInSharedMemory(host), device);
  launch.shared_bytes = static_cast<int>(
      kInfoBytes + launch.args.tile_rows * host.values_size * sizeof(float));
  return launch;
}

absl::Status EnqueueStep(Queue& queue, const ResidentProgram& program,
                         KernelArgs args, int rows) {
  const std::vector<Instruction>& ops = program.host.instructions;
  Runtime& runtime = queue.runtime();
  args.rows = rows;
  // The first segment sets the rows up and the last hands their flags back, so
  // these two run even without instructions.
  const auto enqueue_segment = [&](size_t begin, size_t end) {
    const bool last = end == ops.size();
    if (begin == end && begin > 0 && !last) return absl::OkStatus();
    KernelArgs segment = args;
    segment.instructions = program.instructions + begin;
    segment.instruction_count = static_cast<int>(end - begin);
    if (!last) segment.finite = nullptr;
    if (begin == 0)
      args.live_rows = std::exchange(args.live_rows_copy, nullptr);
    return runtime.Launch(
        queue.stream().get(),
        Tiled(program.host, segment, kMaxTileRows, queue.device()));
  };
  size_t begin = 0;
  int turn = 0;
  for (size_t i = 0; i < ops.size(); ++i) {
    // A loop within one segment is that kernel's to repeat.
    if (ops[i].code == Code::kRepeat && i - ops[i].lines < begin) {
      RETURN_IF_ERROR(enqueue_segment(begin, i));
      turn = (turn + 1) % ops[i].count;
      if (turn > 0) i -= ops[i].lines + 1;
      begin = i + 1;
      continue;
    }
    if (ops[i].site == Site::kTile) continue;
    RETURN_IF_ERROR(enqueue_segment(begin, i));
    RETURN_IF_ERROR(queue.Enqueue(ops[i], program.host.target.precision, args));
    begin = i + 1;
  }
  return enqueue_segment(begin, ops.size());
}

}  // namespace reflexd::cuda
