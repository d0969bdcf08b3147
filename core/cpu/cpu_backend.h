#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/base/thread_pool.h"
#include "core/plan/backend.h"

namespace reflexd {

struct CpuOptions {
  int concurrency = 1;
  int threads = 1;  // That share one large operation.
  ThreadPool::Priority helper_priority = {};
  std::string instruction_set;  // Empty for the fastest.
};

// Those that this processor has kernels for, fastest first: "AVX512", "AVX2".
std::vector<std::string> CpuInstructionSets();

// A batch runs inside Lane::Start, on the caller's thread and any helpers.
absl::StatusOr<std::unique_ptr<Backend>> NewCpuBackend(
    const CpuOptions& options = {});

}  // namespace reflexd
