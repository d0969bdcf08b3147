#pragma once

// The Open Inference Protocol, which Triton's clients speak.

#include <chrono>

namespace reflexd {

class Dispatcher;
class HealthService;
class Router;

// What it is given must outlive the router. A `session_ttl` of zero is for
// ever.
void AddOpenInferenceService(Router& router, Dispatcher& dispatcher,
                             const HealthService& health,
                             std::chrono::nanoseconds session_ttl);

}  // namespace reflexd
