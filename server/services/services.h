#pragma once

// Each of these adds a service's methods to a router. What it is given must
// outlive the router.

#include <functional>

#include "server/services/work_queue.h"

namespace reflexd {

class Catalog;
class Devices;
class Dispatcher;
class ExperienceLog;
class Jobs;
class MetricSink;
class Recordings;
class Router;
class Shadows;
class Store;

using MetricsSource = std::function<void(MetricSink&)>;

// Apart, so that transfers and conversions delay no rollback, and none of those
// delays a look at what the server holds.
struct ModelsThreads {
  WorkQueue reading{"reflexd-read", 1};
  // A model takes at most one thread, so this many change at once.
  WorkQueue changing{"reflexd-change", 16};
  WorkQueue transferring{"reflexd-transfer", 2};
  WorkQueue importing{"reflexd-import", 2};
  WorkQueue analyzing{"reflexd-analyze", 1};
  WorkQueue replaying{"reflexd-replay", 1};
  WorkQueue comparing{"reflexd-compare", 2};
};

// Apart, so that starting one job delays no look at another.
struct TrainingThreads {
  WorkQueue quick{"reflexd-jobs", 1};
  WorkQueue slow{"reflexd-start", 2};
  WorkQueue transferring{"reflexd-data", 1};
};

void AddInferenceService(Router& router, Dispatcher& dispatcher);
void AddModelsService(Router& router, Catalog& catalog, Store& store,
                      Devices& devices, Dispatcher& dispatcher,
                      MemoryBudget& transfers, ModelsThreads& threads);
// The methods of Models that read the experience log.
void AddRolloutReports(Router& router, Catalog& catalog, Dispatcher& dispatcher,
                       ExperienceLog& log, Shadows& shadows,
                       ModelsThreads& threads);
// Models.GetMetrics.
void AddMetricsReport(Router& router, const MetricsSource& collect,
                      ModelsThreads& threads);
void AddTrainingService(Router& router, Jobs& jobs, Recordings& recordings,
                        MemoryBudget& transfers, TrainingThreads& threads);
// Under both of its names, v1 and v1alpha.
void AddReflectionService(Router& router);

}  // namespace reflexd
