#include "core/cuda/resident_program.h"

#include <cmath>
#include <utility>

#include "core/base/narrow.h"
#include "core/base/status.h"

namespace reflexd::cuda {
namespace {

// Of one unit's weights, before and after padding.
struct Depths {
  explicit Depths(const Constant& constant)
      : real(std::ssize(constant.values) / constant.width),
        padded((real + constant.group - 1) / constant.group * constant.group) {}

  int64_t real;
  int64_t padded;
};

std::vector<float> Interleave(const Constant& weights) {
  const Depths depth(weights);
  std::vector<float> packed(depth.padded * weights.width);
  for (int64_t unit = 0; unit < weights.width; ++unit) {
    for (int64_t k = 0; k < depth.real; ++k) {
      packed[InterleavedAt(unit, k, weights.width, weights.group)] =
          weights.values[unit * depth.real + k];
    }
  }
  return packed;
}

absl::StatusOr<std::vector<uint16_t>> Narrow(const Constant& weights,
                                             Precision precision) {
  const bool half = precision == Precision::kFp16;
  const Depths depth(weights);
  std::vector<uint16_t> packed(depth.padded * weights.width);
  for (int64_t unit = 0; unit < weights.width; ++unit) {
    for (int64_t k = 0; k < depth.real; ++k) {
      const float weight = weights.values[unit * depth.real + k];
      if (half && std::abs(weight) > 65504) {
        return Invalid("the weight %g does not fit in fp16; use bf16 or fp32",
                       weight);
      }
      packed[unit * depth.padded + k] =
          half ? RoundToHalf(weight) : RoundToBfloat16(weight);
    }
  }
  return packed;
}

struct Uploader {
  Device& device;
  ByteCount& held;
  Stream stream;
  std::vector<Memory>& memory;

  template <typename Values>
  absl::StatusOr<void*> Put(const Values& values) {
    const int64_t bytes = values.size() * sizeof(values[0]);
    ASSIGN_OR_RETURN(Memory copy, device.Allocate(bytes, held));
    RETURN_IF_ERROR(device.Write(stream, copy.get(), values.data(), bytes));
    return memory.emplace_back(std::move(copy)).get();
  }

  absl::StatusOr<void*> Put(const Constant& constant, Precision precision) {
    using enum Constant::Layout;
    if (constant.layout == kPlain) return Put(constant.values);
    if (constant.layout == kInterleaved) return Put(Interleave(constant));
    ASSIGN_OR_RETURN(const auto narrow, Narrow(constant, precision));
    return Put(narrow);
  }
};

}  // namespace

absl::StatusOr<ResidentProgram> ResidentProgram::Upload(Program program,
                                                        Device& device,
                                                        ByteCount& held) {
  ResidentProgram resident;
  ASSIGN_OR_RETURN(Stream stream, device.NewStream());
  Uploader uploader{device, held, std::move(stream), resident.memory};
  // Only what an instruction reads goes to the device.
  std::vector<void*> addresses(program.constants.size());
  for (Instruction& op : program.instructions) {
    for (Operand& x : op.in) {
      if (x.home != Home::kConstant) continue;
      void*& address = addresses[x.offset];
      if (address == nullptr) {
        ASSIGN_OR_RETURN(address, uploader.Put(program.constants[x.offset],
                                               program.target.precision));
      }
      x = {.home = Home::kMemory, .address = static_cast<float*>(address)};
    }
  }
  ASSIGN_OR_RETURN(const void* instructions,
                   uploader.Put(program.instructions));
  resident.instructions = static_cast<const Instruction*>(instructions);
  resident.host = std::move(program);
  return resident;
}

}  // namespace reflexd::cuda
