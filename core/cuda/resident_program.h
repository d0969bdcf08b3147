#pragma once

#include <vector>

#include "core/cuda/device.h"
#include "core/cuda/program.h"

namespace reflexd::cuda {

// A program with its instructions and weights on the device. Immutable.
struct ResidentProgram {
  static absl::StatusOr<ResidentProgram> Upload(Program program, Device& device,
                                                ByteCount& held);

  Program host;  // Its instructions point at the device's weights.
  const Instruction* instructions = nullptr;  // A device address.
  std::vector<Memory> memory;
};

}  // namespace reflexd::cuda
