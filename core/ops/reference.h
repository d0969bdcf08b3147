#pragma once

#include "core/ops/primitives.h"

namespace reflexd::ops {

// The definition of each primitive: plain scalar code, in double precision,
// that every backend is tested against. The call is in host memory.
void RunReference(const Primitive& primitive, const Invocation& call);

double Evaluate(Nonlinearity f, double a, double b = 0, double c = 0);

}  // namespace reflexd::ops
