#pragma once

// Turns a program into launches. `args` holds a lane's addresses.

#include "core/cuda/resident_program.h"

namespace reflexd::cuda {

// How many rows' values fit in a block's shared memory; 0 if not even one.
int RowsInSharedMemory(const Program& fused);

KernelLaunch FusedLaunch(const ResidentProgram& program, KernelArgs args,
                         int rows, int multiprocessors);

struct Workspace {
  void* address = nullptr;
  int64_t bytes = 0;
};

// Enqueues segments and products for a bucket of `rows` rows. Those at and
// after *args.live_rows are padding: they pass through the products, but are
// neither fetched nor stored.
absl::Status EnqueueSegments(Runtime& runtime, StreamHandle stream,
                             const ResidentProgram& program,
                             const KernelArgs& args, int rows,
                             Workspace workspace);

}  // namespace reflexd::cuda
