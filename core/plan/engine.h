#pragma once

#include <compare>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "core/ops/primitives.h"
#include "core/plan/recurrence.h"
#include "core/plan/weight_update.h"

namespace reflexd {

// Of the operands of matrix products; on the CPU, of their weights alone. Sums
// and stored state are always fp32.
enum class Precision { kFp32, kTf32, kBf16, kFp16 };

// Names a series of calls to an Engine that is the same whenever the name is.
struct Routine {
  const void* owner = nullptr;  // It lives as long as the engine is used.
  std::vector<int64_t> variant;

  auto operator<=>(const Routine&) const = default;
};

// Runs any primitive on one device, in the order of the calls. Training uses
// it; serving uses a Lane. Addresses are the device's own. Used by one thread
// at a time, and it must not outlive its Backend.
//
// Work may still be under way when a call returns, so an error may belong to
// earlier work. Read waits for all of it.
class Engine {
 public:
  virtual ~Engine() = default;

  // Before any work.
  virtual absl::Status SetPrecision(Precision precision) {
    if (precision == Precision::kFp32) return absl::OkStatus();
    return absl::InvalidArgumentError(
        "the CPU computes in fp32 only; use that, or a GPU");
  }

  // Zeroed, and held until the engine is destroyed.
  virtual absl::StatusOr<float*> Allocate(int64_t floats) = 0;

  // `from` may be reused as soon as this returns.
  virtual absl::Status Write(absl::Span<const float> from, float* to) = 0;
  virtual absl::Status Read(const float* from, absl::Span<float> to) = 0;
  virtual absl::Status Copy(const float* from, int64_t floats, float* to) = 0;
  virtual absl::Status Zero(float* to, int64_t floats) = 0;

  // The same calls give the same bits, from run to run. `primitive` lives as
  // long as the engine, so its address can be the key of a cache.
  virtual absl::Status Run(const ops::Primitive& primitive,
                           const ops::Invocation& call) = 0;

  virtual absl::Status Update(const WeightUpdate& update) = 0;

  // Has the effect of `calls`, which may only Copy, Zero and Run, with `key` in
  // each Invocation. A GPU records them, and from then on launches them as one.
  virtual absl::Status Repeat(const Routine& /*routine*/, uint64_t /*key*/,
                              absl::FunctionRef<absl::Status()> calls) {
    return calls();
  }

  // What Run takes for itself, where that can be far more than the operands.
  virtual double ScratchBytes(const ops::Primitive& /*primitive*/,
                              int64_t /*rows*/) const {
    return 0;
  }

  // Null unless the device has a quicker way than one step after another.
  virtual std::unique_ptr<Recurrence> NewRecurrence(const ops::Cell& /*cell*/) {
    return nullptr;
  }

  // For people: where it has taken a slower way than usual, and why.
  virtual std::string notices() const { return {}; }
};

}  // namespace reflexd
