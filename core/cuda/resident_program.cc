#include "core/cuda/resident_program.h"

#include <algorithm>
#include <utility>

#include "core/base/status.h"
#include "core/cuda/narrow.h"

namespace reflexd::cuda {
namespace {

using Floats = absl::Span<const float>;

std::vector<float> Interleave(const Instruction& op, Floats weights) {
  const int64_t terms = (op.depth + op.split - 1) / op.split;
  std::vector<float> packed(terms * op.split * op.width);
  for (int64_t unit = 0; unit < op.width; ++unit) {
    for (int64_t k = 0; k < op.depth; ++k) {
      packed[InterleavedAt(unit, k, op.width, op.split)] =
          weights[unit * op.depth + k];
    }
  }
  return packed;
}

// Each unit's weights are padded with zeros to the product's depth.
absl::StatusOr<std::vector<uint16_t>> Narrow(const Instruction& op,
                                             Floats weights,
                                             Precision precision) {
  const bool half = precision == Precision::kFp16;
  const int64_t depth = std::ssize(weights) / op.width;
  std::vector<uint16_t> packed(int64_t{op.width} * op.depth);
  for (int64_t unit = 0; unit < op.width; ++unit) {
    for (int64_t k = 0; k < depth; ++k) {
      const float weight = weights[unit * depth + k];
      if (half && std::abs(weight) > 65504) {
        return Invalid("the weight %g does not fit in fp16; use bf16 or fp32",
                       weight);
      }
      packed[unit * op.depth + k] =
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

  // Null for no values.
  template <typename As = float, typename Values>
  absl::StatusOr<const As*> Put(const Values& values) {
    if (values.empty()) return static_cast<const As*>(nullptr);
    const int64_t bytes = values.size() * sizeof(values[0]);
    ASSIGN_OR_RETURN(Memory copy, device.Allocate(bytes, held));
    RETURN_IF_ERROR(device.Write(stream, copy.get(), values.data(), bytes));
    return static_cast<const As*>(memory.emplace_back(std::move(copy)).get());
  }

  absl::StatusOr<const float*> PutFirst(const Instruction& op, Floats values,
                                        Precision precision) {
    if (op.code == Code::kDense) return Put(Interleave(op, values));
    if (op.code != Code::kProduct || !IsNarrow(precision)) return Put(values);
    ASSIGN_OR_RETURN(const auto narrow, Narrow(op, values, precision));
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
  for (size_t i = 0; i < program.instructions.size(); ++i) {
    Instruction& op = program.instructions[i];
    const auto [first, second] = program.constants[i];
    ASSIGN_OR_RETURN(op.first, uploader.PutFirst(op, first, program.precision));
    ASSIGN_OR_RETURN(op.second, uploader.Put(second));
  }
  ASSIGN_OR_RETURN(resident.instructions,
                   uploader.Put<Instruction>(program.instructions));
  resident.host = std::move(program);
  return resident;
}

}  // namespace reflexd::cuda
