#pragma once

// What a device implements: Backend -> Executable -> Lane.

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "core/plan/engine.h"
#include "core/plan/input_values.h"
#include "core/plan/plan.h"
#include "core/plan/slab.h"

namespace reflexd {

// One step of any number of rows. All pointers are to host memory.
struct Batch {
  int64_t rows = 0;
  // For each port, [rows, size]. A uint8 port's floats must fit in bytes.
  const InputValues* inputs = nullptr;
  float* const* outputs = nullptr;  // For each port, [rows, size].
  // For each row, the slot that holds its state, and the slot that receives
  // the next one. No `to` slot is any row's `from`. Unread without state.
  const Slot* from = nullptr;
  const Slot* to = nullptr;
  const Normalizers* normalizers = nullptr;
  // For each row, set to whether its outputs, guards and next state are all
  // finite.
  uint8_t* finite = nullptr;
  // If set, a place for a copy of each row's next state, or null for a row that
  // needs none. Unlike a Slab::Read afterwards, it costs a GPU no second wait.
  float* const* state_copies = nullptr;
  // For each row, its ops::StepKey. Unread unless the plan draws, and all 0 if
  // this is null.
  const uint64_t* step_keys = nullptr;
};

// Fills the `state_copies` of a batch that has run on the host.
inline void CopyWantedStates(const HostSlab& slab, const Batch& batch) {
  if (batch.state_copies == nullptr || slab.row_size() == 0) return;
  for (int64_t row = 0; row < batch.rows; ++row) {
    if (float* copy = batch.state_copies[row])
      std::copy_n(slab.row(batch.to[row]), slab.row_size(), copy);
  }
}

// Fills `values`, [rows, size], with a draw for the batch's rows from `first`
// on.
inline void DrawRows(const ops::Draw& draw, int64_t size, const Batch& batch,
                     int64_t first, int64_t rows, float* values) {
  for (int64_t row = 0; row < rows; ++row) {
    ops::DrawNoise(
        draw.kind,
        batch.step_keys == nullptr ? 0 : batch.step_keys[first + row],
        draw.stream, absl::MakeSpan(values + row * size, size));
  }
}

// The working memory, and on a GPU the stream, for one batch at a time. Used
// by one thread at a time; distinct lanes run concurrently. Nothing here
// allocates. It must not outlive its Executable.
class Lane {
 public:
  virtual ~Lane() = default;

  // After a Start that succeeded, what `batch` points to is in use until
  // Finish returns.
  virtual absl::Status Start(const Batch& batch) = 0;
  virtual absl::Status Finish() = 0;

  absl::Status Run(const Batch& batch) {
    const absl::Status status = Start(batch);
    return status.ok() ? Finish() : status;
  }
};

// A plan's weights and its sessions' state on one device. Thread-safe. It must
// not outlive its Backend.
class Executable {
 public:
  virtual ~Executable() = default;

  virtual const Plan& plan() const = 0;
  virtual Slab& slab() = 0;
  virtual absl::StatusOr<std::unique_ptr<Lane>> NewLane() = 0;

  // Device memory now held for weights, lanes and state. Of executables that
  // share a slab, the oldest one counts it.
  virtual int64_t bytes() const = 0;

  // For people: where its lanes take a slower way than usual, and why.
  virtual std::string notices() const { return {}; }
};

struct CompileOptions {
  Precision precision = Precision::kFp32;
  // If set, an executable of the same backend and initial state, whose slab the
  // new one shares. Sessions can then go from one to the other in any step, and
  // either may be destroyed first.
  Executable* shares_slab_with = nullptr;
};

// A device. Thread-safe.
class Backend {
 public:
  virtual ~Backend() = default;

  // For people: "cpu (AVX2)", "cuda:0 (NVIDIA H100)".
  virtual std::string description() const = 0;

  // How many batches of one model are worth running at once.
  virtual int concurrency() const = 0;

  // An error once the device has failed for good. It never waits for the
  // device, and asking is what notices a thread that is stuck in its driver.
  virtual absl::Status health() const { return absl::OkStatus(); }

  // Packs the weights. Refuses a precision that it lacks, by name.
  virtual absl::StatusOr<std::unique_ptr<Executable>> Compile(
      std::shared_ptr<const Plan> plan, const CompileOptions& options) = 0;

  virtual absl::StatusOr<std::unique_ptr<Engine>> NewEngine() = 0;
};

}  // namespace reflexd
