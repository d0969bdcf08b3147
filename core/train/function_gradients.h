#pragma once

#include <optional>
#include <vector>

#include "core/ops/terms.h"

namespace reflexd::train {

// The gradient of argument number `index` of y = f(x...), given y's, before any
// broadcasting is summed out. Empty where it is zero throughout. At a kink it
// is PyTorch's.
std::optional<ops::Term> FunctionGradient(Nonlinearity f, size_t index,
                                          const std::vector<ops::Term>& x,
                                          const ops::Term& y,
                                          const ops::Term& dy);

}  // namespace reflexd::train
