#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/plan/input_values.h"
#include "core/plan/plan.h"

namespace reflexd {

// Copies of rows for each of a plan's inputs, laid out for a Batch. Reusing one
// allocates nothing once it has grown. Not thread-safe.
class InputRows {
 public:
  // Makes room for `rows` rows, and leaves them unwritten. The ports for which
  // `as_bytes` holds, or else the uint8 ones, keep their values as bytes.
  void Reset(const Plan& plan, int64_t rows,
             absl::FunctionRef<bool(size_t port)> as_bytes);
  void Reset(const Plan& plan, int64_t rows);

  // Writes a port's values from number `first` on. It fails if the port keeps
  // bytes, and they are floats that no byte holds.
  bool Write(size_t port, size_t first, InputValues values) {
    void* const to =
        const_cast<void*>(ports_[port].subspan(first, values.size()).data());
    if (ports_[port].are_bytes())
      return values.CopyAsBytesTo(static_cast<uint8_t*>(to));
    values.CopyTo(static_cast<float*>(to));
    return true;
  }

  absl::Span<const InputValues> ports() const { return ports_; }
  size_t held_bytes() const { return capacity_ * sizeof(float); }

 private:
  std::unique_ptr<float[]> memory_;
  size_t capacity_ = 0;
  std::vector<InputValues> ports_;  // They lie in `memory_`.
};

}  // namespace reflexd
