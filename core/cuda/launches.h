#pragma once

// Turns a program into launches. `args` holds a lane's addresses.

#include "core/cuda/queue.h"
#include "core/cuda/resident_program.h"

namespace reflexd::cuda {

// How many rows' values fit in a block's shared memory; 0 if not even one.
int RowsInSharedMemory(const Program& fused);

KernelLaunch FusedLaunch(const ResidentProgram& program, KernelArgs args,
                         int rows, const Device& device);

// Enqueues a step for a bucket of `rows` rows. Those at and after
// *args.live_rows are padding: only the libraries work on them.
absl::Status EnqueueStep(Queue& queue, const ResidentProgram& program,
                         KernelArgs args, int rows);

}  // namespace reflexd::cuda
