#pragma once

#include "core/formats/checkpoint.h"
#include "core/formats/tree.h"

namespace reflexd {

// The metadata that keeps an mlp's log_std, joined by commas. Evaluation does
// not read it, but RLtools cannot load such a model back without it.
inline constexpr char kLogStdKey[] = "log_std";
// Attributes of the actor that Reflexd adds, and RLtools ignores.
inline constexpr char kInputNamesKey[] = "reflexd.elements.input";
inline constexpr char kOutputNamesKey[] = "reflexd.elements.output";

// Imports an RLtools checkpoint. Replays its example, which also settles what
// the file does not record: FAST_TANH in a GRU, and in a tar a TD3 head.
absl::StatusOr<Checkpoint> ReadRltools(Tree& tree, Format format,
                                       const ImportOptions& options);

}  // namespace reflexd
