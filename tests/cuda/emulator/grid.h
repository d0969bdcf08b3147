#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace reflexd::emulator {

struct GridShape {
  int blocks = 1;
  int threads = 1;
  int shared_bytes = 0;
  // Blocks, warps and lanes run first to last, or last to first. Each runs as
  // far as it may before the next one starts. Between them the two orders put
  // any write before any read that no barrier separates it from.
  bool backwards = false;
};

struct GridResult {
  absl::Status status;  // The first fault.
  int64_t mapped_bytes_read = 0;
  int64_t mapped_bytes_written = 0;
  int64_t weights_loaded = 0;  // Floats, by LoadConstant.
};

// Runs `kernel` once for each thread, on the calling host thread. These are
// faults: an access outside an allocation, or a misaligned one; a read of
// shared memory that nothing wrote; an access to a word that another thread
// wrote with no barrier in between, or that another block wrote; and a barrier
// or a shuffle that only some threads reach.
GridResult RunGrid(const GridShape& shape, absl::FunctionRef<void()> kernel);

}  // namespace reflexd::emulator
