#pragma once

// Each of these adds a service's methods to a router. What it is given must
// outlive the router.

#include "core/base/thread_pool.h"
#include "server/lifecycle/transfer.h"

namespace reflexd {

class Catalog;
class Dispatcher;
class Jobs;
class Router;

// Threads, with a limit on the calls that wait for them.
struct WorkQueue {
  WorkQueue(const std::string& name, int count)
      : threads(name, count, ThreadPool::Priority::kBackground) {}

  MemoryBudget room{int64_t{256} << 20};
  ThreadPool threads;
};

// Apart, so that transfers and conversions delay no rollback, and none of those
// delays a look at what the server holds.
struct ModelsThreads {
  WorkQueue reading{"reflexd-read", 1};
  WorkQueue changing{"reflexd-change", 1};
  WorkQueue transferring{"reflexd-transfer", 2};
  WorkQueue importing{"reflexd-import", 2};
  WorkQueue analyzing{"reflexd-analyze", 1};
};

// Apart, so that starting one job delays no look at another.
struct TrainingThreads {
  WorkQueue quick{"reflexd-jobs", 1};
  WorkQueue slow{"reflexd-start", 2};
  WorkQueue transferring{"reflexd-data", 1};
};

void AddInferenceService(Router& router, Dispatcher& dispatcher);
void AddModelsService(Router& router, Catalog& catalog, ModelsThreads& threads);
void AddTrainingService(Router& router, Jobs& jobs, TrainingThreads& threads);
// Under both of its names, v1 and v1alpha.
void AddReflectionService(Router& router);

}  // namespace reflexd
