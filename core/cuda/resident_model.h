#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "core/cuda/device_slab.h"
#include "core/cuda/dnn_plans.h"
#include "core/cuda/notices.h"
#include "core/cuda/resident_program.h"
#include "core/plan/slab_share.h"

namespace reflexd::cuda {

// What the lanes of one model share. It has one program or both.
struct ResidentModel {
  Device& device;
  std::shared_ptr<const Plan> plan;
  std::shared_ptr<DnnPlans> dnn_plans;
  SlabShare<DeviceSlab> slab;
  ByteCount held = 0;  // Without the slab.
  Notices notices;
  std::optional<ResidentProgram> fused;
  std::optional<ResidentProgram> segmented;
  int capacity = 0;    // The most rows in one launch; a power of two.
  int fused_rows = 0;  // Launches of up to this many rows are fused.

  Mutex mutex;
  // The sizes that have a graph, as powers of two. The first lane chooses them,
  // so that a batch gets the same bits in every lane.
  std::vector<int> buckets ABSL_GUARDED_BY(mutex);
};

}  // namespace reflexd::cuda
