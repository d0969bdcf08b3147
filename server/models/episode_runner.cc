#include "server/models/episode_runner.h"

#include "core/base/status.h"

namespace reflexd {

EpisodeRunner::~EpisodeRunner() {
  if (has_slots_) slab().Free(slots_);
}

absl::Status EpisodeRunner::TakeSlots() {
  if (!has_slots_) RETURN_IF_ERROR(slab().Allocate(absl::MakeSpan(slots_)));
  has_slots_ = true;
  return absl::OkStatus();
}

absl::Status EpisodeRunner::LoadState(absl::Span<const float> state) {
  RETURN_IF_ERROR(TakeSlots());
  from_ = slots_[0];
  return slab().Write(from_, state);
}

absl::StatusOr<std::vector<float>> EpisodeRunner::ReadState() const {
  std::vector<float> state(version_.plan().state_size());
  RETURN_IF_ERROR(slab().Read(from_, absl::MakeSpan(state)));
  return state;
}

absl::StatusOr<bool> EpisodeRunner::Run(absl::Span<const InputValues> inputs,
                                        const Normalizers& normalizers,
                                        uint64_t step_key, bool explores) {
  RETURN_IF_ERROR(TakeSlots());
  LanePool::Lease& lane = lanes_[explores ? 1 : 0];
  if (lane == nullptr) {
    ASSIGN_OR_RETURN(lane, version_.AcquireEvaluationLane(explores));
  }
  const Slot next = to();
  uint8_t finite = 0;
  RETURN_IF_ERROR(lane->Run({.rows = 1,
                             .inputs = inputs.data(),
                             .outputs = outputs_.ports(),
                             .from = &from_,
                             .to = &next,
                             .normalizers = &normalizers,
                             .finite = &finite,
                             .step_keys = &step_key}));
  return finite != 0;
}

}  // namespace reflexd
