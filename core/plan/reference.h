#pragma once

#include <memory>

#include "core/plan/backend.h"

namespace reflexd {

// Runs each layer's own scalar Forward, one row at a time, straight from the
// graph: it shares no fusion or arena with the backends that are held to it.
// Slow, and for checking only.
std::unique_ptr<Backend> NewReferenceBackend();

}  // namespace reflexd
