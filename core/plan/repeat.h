#pragma once

// The two ways to lower a loop, from the definition of one turn.

#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "core/ops/emitter.h"

namespace reflexd {

// Emits one turn. Returns the next value of each carried one, and then the
// values to collect.
using EmitTurn = absl::FunctionRef<absl::StatusOr<std::vector<ops::Term>>(
    const ops::Term& turn, const std::vector<ops::Term>& carried)>;

// Both return the last of each carried value, and then each collected one as
// [turns, ...].

// Emits every turn, so that each value is written once.
absl::StatusOr<std::vector<ops::Term>> SpellTurnsOut(
    ops::Emitter& emitter, int64_t turns, std::vector<ops::Term> carried,
    EmitTurn emit_turn);

// Emits one turn, as a stretch of ops that repeats. Those of the turn's ops
// that give the same in every turn come before the stretch.
absl::StatusOr<std::vector<ops::Term>> RepeatTurn(
    ops::Emitter& emitter, int64_t turns, std::vector<ops::Term> carried,
    EmitTurn emit_turn);

}  // namespace reflexd
