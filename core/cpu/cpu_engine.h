#pragma once

#include <memory>

#include "core/cpu/kernels.h"
#include "core/plan/engine.h"

namespace reflexd::cpu {

// It has threads of its own, with the priority of the one that first runs it.
std::unique_ptr<Engine> NewCpuEngine(const Kernels& kernels, int threads);

}  // namespace reflexd::cpu
