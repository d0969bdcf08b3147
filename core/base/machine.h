#pragma once

// What this process may use, after affinity and a container's limits.

#include <cstdint>

namespace reflexd {

int AvailableCores();
int64_t AvailableMemoryBytes();

}  // namespace reflexd
