#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

#include "core/base/give_way.h"
#include "core/cpu/context.h"
#include "core/plan/backend.h"

namespace reflexd::cpu {

// The floats that a block of rows starts from. Those of a batch are read in
// place, and its bytes are widened one block at a time.
class BlockInputs {
 public:
  // It has room to widen `rows` rows, or at least one. A lane that never meets
  // bytes leaves that memory untouched.
  BlockInputs(const Plan& plan, int64_t rows)
      : plan_(plan),
        rows_(std::max<int64_t>(rows, 1)),
        widened_(
            std::make_unique_for_overwrite<float[]>(rows_ * plan.input_size())),
        ports_(plan.inputs.size()) {}

  int64_t bytes() const {
    return rows_ * plan_.input_size() * int64_t{sizeof(float)};
  }

  // For a block of this batch.
  int64_t MostRows(const Batch& batch, int64_t wanted) const {
    const bool widens =
        std::any_of(batch.inputs, batch.inputs + ports_.size(),
                    [](const InputValues& port) { return port.are_bytes(); });
    return widens ? std::min(wanted, rows_) : wanted;
  }

  // For each port, the rows from `first` on. Valid until the next call.
  const float* const* Read(const Batch& batch, int64_t first, int64_t rows,
                           const Context& context) {
    float* next = widened_.get();
    for (size_t i = 0; i < ports_.size(); ++i) {
      const int64_t size = plan_.inputs[i].size;
      const InputValues values =
          batch.inputs[i].subspan(first * size, rows * size);
      if (!values.are_bytes()) {
        ports_[i] = values.floats().data();
        continue;
      }
      GiveWay();
      context.Split(rows * size, kWorkPerByte, [&](int64_t at, int64_t end) {
        values.subspan(at, end - at).CopyTo(next + at);
      });
      ports_[i] = next;
      next += rows * size;
    }
    return ports_.data();
  }

 private:
  static constexpr int64_t kWorkPerByte = 8;  // In multiply-adds.

  const Plan& plan_;
  const int64_t rows_;
  const std::unique_ptr<float[]> widened_;
  std::vector<const float*> ports_;
};

}  // namespace reflexd::cpu
