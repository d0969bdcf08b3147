#include "core/cuda/launches.h"

#include <algorithm>

#include "core/base/status.h"

namespace reflexd::cuda {
namespace {

constexpr int kHeaderBytes = sizeof(TileHeader);
// Rows are spread thinly until each multiprocessor has this many blocks.
constexpr int kBlocksPerMultiprocessor = 4;

int DivideUp(int a, int b) { return (a + b - 1) / b; }

KernelLaunch Tiled(const Program& program, KernelArgs args, int rows,
                   int most_tile_rows, int multiprocessors) {
  args.rows = rows;
  args.tile_rows =
      std::min(DivideUp(rows, kBlocksPerMultiprocessor * multiprocessors),
               most_tile_rows);
  return {program.kernel, DivideUp(rows, args.tile_rows), program.threads,
          kHeaderBytes, args};
}

// Rows of y = x W^T are the columns of y^T = W x^T, and a row-major matrix is
// its own transpose to cuBLASLt. So nothing is moved: a is W^T and b is x^T.
MatmulCall ProductCall(const Instruction& op, Precision precision,
                       const KernelArgs& args, int rows, Workspace workspace) {
  const DataType type = precision == Precision::kBf16   ? DataType::kBfloat16
                        : precision == Precision::kFp16 ? DataType::kHalf
                                                        : DataType::kFloat;
  const int64_t lines = int64_t{rows} * op.lines;
  const auto value = [&](int64_t offset) {
    return args.arena + offset * args.capacity;
  };
  const bool relu = op.f.function == ActivationFunction::kRelu;
  return {.a = {op.first, type, op.depth, op.width, op.depth},
          .b = {value(op.in[0]), type, op.depth, lines, op.depth},
          .d = {value(op.out[0]), DataType::kFloat, op.width, lines, op.width},
          .transpose_a = true,
          .tf32 = precision == Precision::kTf32,
          .epilogue = op.second != nullptr
                          ? (relu ? Epilogue::kReluBias : Epilogue::kBias)
                          : (relu ? Epilogue::kRelu : Epilogue::kNone),
          .bias = op.second,
          .workspace = workspace.address,
          .workspace_bytes = workspace.bytes};
}

}  // namespace

int RowsInSharedMemory(const Program& fused) {
  constexpr int64_t kFloats = (kMaxSharedBytes - kHeaderBytes) / sizeof(float);
  return static_cast<int>(
      std::min<int64_t>(kFloats / fused.values_size, kMaxTileRows));
}

KernelLaunch FusedLaunch(const ResidentProgram& program, KernelArgs args,
                         int rows, int multiprocessors) {
  const Program& host = program.host;
  args.instructions = program.instructions;
  args.instruction_count = static_cast<int>(host.instructions.size());
  args.live_rows = nullptr;
  KernelLaunch launch =
      Tiled(host, args, rows, RowsInSharedMemory(host), multiprocessors);
  launch.shared_bytes += static_cast<int>(launch.args.tile_rows *
                                          host.values_size * sizeof(float));
  return launch;
}

absl::Status EnqueueSegments(Runtime& runtime, StreamHandle stream,
                             const ResidentProgram& program,
                             const KernelArgs& args, int rows,
                             Workspace workspace) {
  const std::vector<Instruction>& ops = program.host.instructions;
  const auto enqueue_segment = [&](size_t begin, size_t end) {
    if (begin == end) return absl::OkStatus();
    const bool first = begin == 0;
    const bool last = end == ops.size();
    KernelArgs segment = args;
    segment.instructions = program.instructions + begin;
    segment.instruction_count = static_cast<int>(end - begin);
    if (!first) segment.from = nullptr;
    if (!last) segment.to = nullptr;
    if (!last) segment.finite = nullptr;
    if (!first && !last) segment.live_rows = nullptr;
    return runtime.Launch(stream,
                          Tiled(program.host, segment, rows, kMaxTileRows,
                                runtime.info().multiprocessors));
  };
  size_t begin = 0;
  for (size_t i = 0; i < ops.size(); ++i) {
    if (ops[i].code != Code::kProduct) continue;
    RETURN_IF_ERROR(enqueue_segment(begin, i));
    RETURN_IF_ERROR(runtime.Matmul(
        stream,
        ProductCall(ops[i], program.host.precision, args, rows, workspace)));
    begin = i + 1;
  }
  return enqueue_segment(begin, ops.size());
}

}  // namespace reflexd::cuda
