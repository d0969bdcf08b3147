#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "core/plan/port_buffers.h"
#include "server/models/version.h"

namespace reflexd {

// Runs recorded steps on a version one at a time, from a state of its own that
// no session shares. It borrows the version. For one thread.
class EpisodeRunner {
 public:
  explicit EpisodeRunner(Version& version)
      : version_(version), outputs_(version.plan().outputs, 1) {}
  ~EpisodeRunner();

  void ResetState() { from_ = kInitialSlot; }
  absl::Status LoadState(absl::Span<const float> state);
  // The state that the next Run starts from.
  absl::StatusOr<std::vector<float>> ReadState() const;

  // Returns whether the result is finite. The state stays until KeepState.
  absl::StatusOr<bool> Run(absl::Span<const InputValues> inputs,
                           const Normalizers& normalizers, uint64_t step_key,
                           bool explores);
  // Goes on from the state that the last Run reached.
  void KeepState() { from_ = to(); }

  // Of the last Run.
  absl::Span<float> output(size_t port) const {
    return absl::MakeSpan(outputs_.ports()[port],
                          version_.plan().outputs[port].size);
  }
  absl::Span<const float> all_outputs() const { return outputs_.values(); }

 private:
  Slab& slab() const { return version_.executable().slab(); }
  absl::Status TakeSlots();
  Slot to() const { return slots_[from_ == slots_[0] ? 1 : 0]; }

  Version& version_;
  PortBuffers outputs_;
  std::array<LanePool::Lease, 2> lanes_;  // Plain and exploring, once needed.
  bool has_slots_ = false;
  std::array<Slot, 2> slots_{};
  Slot from_ = kInitialSlot;
};

}  // namespace reflexd
