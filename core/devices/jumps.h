#pragma once

#include <vector>

#include "core/ops/program.h"

namespace reflexd {

// For each output: whether a rounding error may move it by a whole step,
// because it depends on an argmax, a comparison or the like of computed values.
std::vector<bool> OutputsThatJump(const ops::Program& program);

}  // namespace reflexd
