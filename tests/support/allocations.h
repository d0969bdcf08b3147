#pragma once

#include <cstdint>

namespace reflexd {

// How often this thread has called operator new.
int64_t AllocationsOnThisThread();

}  // namespace reflexd
