#pragma once

// Traces a loop's body once, for a turn whose number is not known.

#include <functional>
#include <optional>

#include "core/onnx/terms/program.h"

namespace reflexd::onnx_import {

// Traces one turn. Returns the next value of each carried one, and then the
// values to collect.
using TraceTurn = std::function<Refs(Ref turn, const Refs& carried)>;

// The last of each carried value, and then each collected one as [turns, ...].
// Unset if the loop must be unrolled, or is better so.
std::optional<Refs> Repeat(Program& program, int64_t turns, const Refs& first,
                           const TraceTurn& trace_turn);

}  // namespace reflexd::onnx_import
