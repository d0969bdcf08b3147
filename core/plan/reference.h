#pragma once

#include <memory>

#include "core/plan/backend.h"

namespace reflexd {

// Runs the primitives' scalar definitions, just as the layers emit them: it
// shares no fusion or arena with the backends that are held to it.
// Slow, and for checking only.
std::unique_ptr<Backend> NewReferenceBackend();

}  // namespace reflexd
