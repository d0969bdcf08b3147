#pragma once

// Each of these adds a service's methods to a router. What it is given must
// outlive the router.

#include "core/base/thread_pool.h"

namespace reflexd {

class Catalog;
class Dispatcher;
class Router;

// Apart, so that a slow conversion delays no rollback, and neither delays a
// look at what the server holds.
struct ModelsThreads {
  static constexpr auto kPriority = ThreadPool::Priority::kBackground;
  ThreadPool reading{"reflexd-read", 2, kPriority};
  ThreadPool changing{"reflexd-change", 1, kPriority};
  ThreadPool importing{"reflexd-import", 2, kPriority};
};

void AddInferenceService(Router& router, Dispatcher& dispatcher);
void AddModelsService(Router& router, Catalog& catalog, ModelsThreads& threads);
// Under both of its names, v1 and v1alpha.
void AddReflectionService(Router& router);

}  // namespace reflexd
