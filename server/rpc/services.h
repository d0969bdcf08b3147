#pragma once

// Each of these adds a service's methods to a router. What it is given must
// outlive the router.

namespace reflexd {

class Dispatcher;
class Router;

void AddInferenceService(Router& router, Dispatcher& dispatcher);
void AddModelsService(Router& router, Dispatcher& dispatcher);
// Under both of its names, v1 and v1alpha.
void AddReflectionService(Router& router);

}  // namespace reflexd
