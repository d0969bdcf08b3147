#pragma once

// Finds the loops that are one GRU or LSTM and nothing else, so that a device's
// Recurrence can take them whole.

#include <array>
#include <optional>
#include <vector>

#include "core/train/schedule.h"

namespace reflexd::train {

struct CellLoop {
  ops::Cell cell;
  const Stage* stage = nullptr;
  std::vector<const ops::Op*> resets;  // The stage's ops that choose h and c.
  ops::BufferId x = 0;
  std::array<ops::BufferId, 4> parameters = {};  // In the order of ops::Cell.
  // h, and for an LSTM c: after the resets, and after the cell.
  std::vector<ops::Carry> states;

  // The backward pass's GatesGradient, if it has one, and the ops that read its
  // da and du. A Recurrence does the work of them all.
  const ops::Op* gradient = nullptr;
  std::vector<const ops::Op*> replaced;
  // What those write. dh is for the step before.
  std::optional<ops::BufferId> dx;
  std::optional<ops::BufferId> dh;
  std::array<std::optional<ops::BufferId>, 4> totals;
};

// `stages` are the program's forward pass, and the ops after theirs are its
// backward pass.
std::vector<CellLoop> FindCellLoops(const ops::Program& program,

                                    const std::vector<Stage>& stages);

}  // namespace reflexd::train
