#include "core/cuda/schedule.h"

#include <algorithm>
#include <vector>

#include "core/base/status.h"
#include "core/cuda/runtime.h"
#include "core/plan/arena.h"

namespace reflexd::cuda {
namespace {

constexpr int kNone = Instruction::kNone;
constexpr int64_t kMaxValuesSize = int64_t{1} << 30;

// Whether it uses the slots or the flags that a block sets up as it starts.
bool UsesHeader(Code code) {
  return code == Code::kGather || code == Code::kScatter ||
         code == Code::kOutput || code == Code::kCheck;
}

// Returns each instruction's phase. All that one phase reads is done before the
// next begins. In shared memory a barrier ensures that. In device memory only
// the end of a launch does, as one block's rows of a new value may lie where
// another block's rows of an old one did.
std::vector<int> PlaceBarriers(size_t value_count, Program& program) {
  std::vector<int> phases;
  std::vector<int> written_in(value_count, kNone);
  int phase = 0;
  int interval = 0;  // Between two barriers.
  int header_written_in = 0;
  for (Instruction& op : program.instructions) {
    if (op.code == Code::kProduct) {
      phases.push_back(phase + 1);
      phase += 2;
      header_written_in = ++interval;
      continue;
    }
    const auto is_fresh = [&](int value) {
      return value != kNone && written_in[value] == interval;
    };
    if (std::ranges::any_of(op.in, is_fresh) ||
        (UsesHeader(op.code) && header_written_in == interval)) {
      op.barrier = 1;
      ++interval;
      if (program.kernel == Kernel::kFused) ++phase;
    }
    for (const int value : op.out) {
      if (value != kNone) written_in[value] = interval;
    }
    phases.push_back(phase);
  }
  return phases;
}

}  // namespace

absl::Status Schedule(absl::Span<const int64_t> sizes, Program& program) {
  const std::vector<int> phases = PlaceBarriers(sizes.size(), program);
  std::vector<int> last_phase(sizes.size());
  for (size_t i = 0; i < phases.size(); ++i) {
    for (const int value : program.instructions[i].in) {
      if (value != kNone) last_phase[value] = phases[i];
    }
    for (const int value : program.instructions[i].out) {
      if (value != kNone) last_phase[value] = phases[i];
    }
  }

  ArenaLayout arena(program.kernel == Kernel::kFused
                        ? 1
                        : kDeviceAlignment / int64_t{sizeof(float)});
  std::vector<int> offsets(sizes.size());
  std::vector<std::vector<int>> offsets_free_after(phases.back() + 1);
  int phase = 0;
  for (size_t i = 0; i < phases.size(); ++i) {
    for (; phase < phases[i]; ++phase) {
      for (const int offset : offsets_free_after[phase]) arena.Release(offset);
    }
    for (int& value : program.instructions[i].in) {
      if (value != kNone) value = offsets[value];
    }
    for (int& value : program.instructions[i].out) {
      if (value == kNone) continue;
      const int64_t offset = arena.Reserve(sizes[value]);
      if (arena.peak() > kMaxValuesSize) {
        return Invalid(
            "one row needs more than %d values of working memory on a GPU; use "
            "the device 'cpu'",
            kMaxValuesSize);
      }
      offsets[value] = static_cast<int>(offset);
      offsets_free_after[last_phase[value]].push_back(offsets[value]);
      value = offsets[value];
    }
  }
  program.values_size = arena.peak();
  return absl::OkStatus();
}

}  // namespace reflexd::cuda
