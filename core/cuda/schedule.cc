#include "core/cuda/schedule.h"

#include <algorithm>
#include <vector>

#include "core/base/status.h"
#include "core/cuda/runtime.h"
#include "core/plan/arena.h"

namespace reflexd::cuda {
namespace {

constexpr int kNone = -1;

// Whether it uses the slots or the flags that a step sets up as it starts.
bool UsesRowInfo(Code code) {
  return code == Code::kGather || code == Code::kScatter ||
         code == Code::kOutput || code == Code::kCheck;
}

template <typename Visit>
void ForEachValue(Instruction& op, Visit visit) {
  for (Operand& operand : op.in) {
    if (operand.home == Home::kValue) visit(operand.offset);
  }
  for (Operand& operand : op.out) {
    if (operand.home == Home::kValue) visit(operand.offset);
  }
}

// Returns each instruction's phase. All that one phase reads is done before the
// next begins. In shared memory a barrier ensures that. In device memory only
// the end of a launch does, as one block's rows of a new value may lie where
// another block's rows of an old one did.
std::vector<int> PlaceBarriers(size_t value_count, Program& program) {
  std::vector<int> phases;
  std::vector<int> written_in(value_count, kNone);
  std::vector<int> read_in(value_count, kNone);
  int phase = 0;
  int interval = 0;  // Between two barriers, or the ends of launches.
  for (Instruction& op : program.instructions) {
    if (op.site != Site::kTile) {
      phases.push_back(phase + 1);
      phase += 2;
      ++interval;
      continue;
    }
    const auto is_fresh = [&](const Operand& x) {
      return x.home == Home::kValue && written_in[x.offset] == interval;
    };
    // A loop overwrites what it carries, which its turn may still be reading.
    const auto is_in_use = [&](const Operand& y) {
      return y.home == Home::kValue && read_in[y.offset] == interval;
    };
    if (std::ranges::any_of(op.in, is_fresh) ||
        std::ranges::any_of(op.out, is_in_use) || op.code == Code::kRepeat ||
        (op.code == Code::kCollect && is_fresh(op.out[0])) ||
        (UsesRowInfo(op.code) && interval == 0)) {
      op.barrier = true;
      ++interval;
      if (program.target.kernel == Kernel::kFused) ++phase;
    }
    for (const Operand& x : op.in) {
      if (x.home == Home::kValue) read_in[x.offset] = interval;
    }
    for (const Operand& y : op.out) {
      if (y.home != Home::kValue) continue;
      written_in[y.offset] = interval;
      read_in[y.offset] = kNone;  // It may be its own input, just to wait.
    }
    phases.push_back(phase);
  }
  return phases;
}

// For each value, the phase after which it is free. What a loop finds and uses
// is needed again in its next turn.
std::vector<int> LastPhases(size_t value_count, const std::vector<int>& phases,
                            Program& program) {
  std::vector<int> first_use(value_count, kNone);
  std::vector<int> last_phase(value_count);
  for (int i = 0; i < std::ssize(phases); ++i) {
    Instruction& op = program.instructions[i];
    ForEachValue(op, [&](int value) {
      if (first_use[value] == kNone) first_use[value] = i;
      last_phase[value] = phases[i];
    });
    if (op.code != Code::kRepeat) continue;
    const int start = i - op.lines;
    for (int j = start; j < i; ++j) {
      ForEachValue(program.instructions[j], [&](int value) {
        if (first_use[value] < start) last_phase[value] = phases[i];
      });
    }
  }
  return last_phase;
}

}  // namespace

absl::Status Schedule(absl::Span<const int64_t> sizes, Program& program) {
  const std::vector<int> phases = PlaceBarriers(sizes.size(), program);
  if (phases.empty()) return absl::OkStatus();
  const std::vector<int> last_phase = LastPhases(sizes.size(), phases, program);

  ArenaLayout arena(program.target.kernel == Kernel::kFused
                        ? 1
                        : kDeviceAlignment / int64_t{sizeof(float)});
  std::vector<int64_t> offsets(sizes.size(), kNone);
  std::vector<std::vector<int64_t>> offsets_free_after(phases.back() + 1);
  int phase = 0;
  for (size_t i = 0; i < phases.size(); ++i) {
    for (; phase < phases[i]; ++phase) {
      for (const int64_t at : offsets_free_after[phase]) arena.Release(at);
    }
    ForEachValue(program.instructions[i], [&](int& value) {
      if (offsets[value] == kNone) {
        offsets[value] = arena.Reserve(sizes[value]);
        offsets_free_after[last_phase[value]].push_back(offsets[value]);
      }
      value = static_cast<int>(offsets[value]);
    });
    if (arena.peak() > kMaxOperandSize) {
      return Invalid(
          "one row needs more than %d values of working memory on a GPU; use "
          "the device 'cpu'",
          kMaxOperandSize);
    }
  }
  program.values_size = arena.peak();
  return absl::OkStatus();
}

}  // namespace reflexd::cuda
