#pragma once

// What this process may use, after its affinity and its control groups' limits.

#include <cstdint>

namespace reflexd {

int AvailableCores();
int64_t AvailableMemoryBytes();

}  // namespace reflexd
