#include "core/ops/program.h"

namespace reflexd::ops {

std::vector<Stretch> StretchesOf(const Program& program) {
  std::vector<Stretch> stretches;
  for (size_t i = 0; i < program.ops.size(); ++i) {
    const int64_t turns = program.ops[i].turns;
    if (stretches.empty() || stretches.back().turns != turns)
      stretches.push_back({i, i, turns});
    ++stretches.back().end;
  }
  return stretches;
}

}  // namespace reflexd::ops
