#include "tests/cuda/emulator/matmul.h"

#include <bit>
#include <tuple>
#include <vector>

#include "core/base/narrow.h"
#include "core/base/status.h"
#include "tests/cuda/emulator/operands.h"

namespace reflexd::emulator {
namespace {

using cuda::DataType;
using cuda::Epilogue;
using cuda::MatmulCall;
using cuda::Matrix;

// Not in the documentation, but a grid's third axis is no longer.
constexpr int64_t kMostMatrices = 65535;

int64_t ElementBytes(const Matrix& m) {
  return m.type == DataType::kFloat ? 4 : 2;
}

// The elements from the first of one matrix to its last.
int64_t Extent(const Matrix& m) { return (m.columns - 1) * m.leading + m.rows; }

bool HasBias(const MatmulCall& call) {
  return call.epilogue == Epilogue::kBias ||
         call.epilogue == Epilogue::kReluBias;
}

std::vector<Use> UsesOf(const MatmulCall& call) {
  const auto use = [&](const Matrix& m, bool written) {
    const int64_t elements = (call.batch - 1) * m.batch_stride + Extent(m);
    return Use{m.data, elements * ElementBytes(m), written};
  };
  return {use(call.a, false),
          use(call.b, false),
          use(call.d, true),
          Reads(call.bias, HasBias(call) ? call.d.rows : 0),
          {call.workspace.address, call.workspace.bytes, true}};
}

// Matrix number `index` as floats, with each line along the sum in one piece.
std::vector<float> Unpack(const Matrix& m, int64_t index, bool sum_over_rows,
                          const MatmulCall& call) {
  const void* data = OnHost(m.data);
  std::vector<float> values(m.rows * m.columns);
  for (int64_t j = 0; j < m.columns; ++j) {
    for (int64_t i = 0; i < m.rows; ++i) {
      const int64_t at = index * m.batch_stride + i + j * m.leading;
      float& value = values[sum_over_rows ? j * m.rows + i : i * m.columns + j];
      if (m.type == DataType::kFloat) {
        value = static_cast<const float*>(data)[at];
        if (call.tf32) value = ToTf32(value);
        if (call.bf16) value = FromBfloat16(RoundToBfloat16(value));
      } else {
        const uint16_t bits = static_cast<const uint16_t*>(data)[at];
        value = m.type == DataType::kHalf ? FromHalf(bits) : FromBfloat16(bits);
      }
    }
  }
  return values;
}

// Whether every matrix of the batch is as aligned as the heuristics were told.
bool IsAsAligned(const Matrix& m, int64_t batch) {
  return std::has_single_bit(static_cast<unsigned>(m.alignment)) &&
         m.alignment >= ElementBytes(m) && IsAligned(m.data, m.alignment) &&
         (batch == 1 || m.batch_stride * ElementBytes(m) % m.alignment == 0);
}

}  // namespace

absl::Status CheckMatmul(const MatmulCall& call) {
  const auto refuse = [](const char* why) {
    return absl::InternalError(absl::StrFormat("cublasLtMatmul: %s", why));
  };
  const auto& [a, b, d] = std::tie(call.a, call.b, call.d);
  for (const Matrix& m : {a, b, d}) {
    if (m.rows < 1 || m.columns < 1 || m.leading < m.rows) {
      return refuse("a leading dimension is below its matrix's rows");
    }
    if (!IsAsAligned(m, call.batch)) {
      return refuse("an operand is not aligned as the heuristics assume");
    }
  }
  if ((call.transpose_a ? a.columns : a.rows) != d.rows ||
      (call.transpose_a ? a.rows : a.columns) !=
          (call.transpose_b ? b.columns : b.rows) ||
      (call.transpose_b ? b.rows : b.columns) != d.columns) {
    return refuse("the shapes do not agree");
  }
  if (call.batch < 1 || call.batch > kMostMatrices) {
    return refuse("the batch count is out of range");
  }
  if (a.type != b.type || d.type != DataType::kFloat ||
      (call.tf32 && call.bf16) ||
      ((call.tf32 || call.bf16) && a.type != DataType::kFloat)) {
    return refuse("the types are not supported together");
  }
  if (HasBias(call) != (call.bias != nullptr)) {
    return refuse("the bias does not go with the epilogue");
  }
  if (!IsAligned(call.bias, d.alignment) ||
      !IsAligned(call.workspace.address, cuda::kDeviceAlignment)) {
    return refuse("the bias or the workspace is not aligned");
  }
  if (AnyOverlap(UsesOf(call)) ||
      (call.batch > 1 && d.batch_stride < Extent(d))) {
    return refuse("a result overlaps an operand or another result");
  }
  return absl::OkStatus();
}

absl::Status RunMatmul(const MatmulCall& call) {
  if (!AllInDeviceMemory(UsesOf(call))) {
    return absl::InternalError("an operand of a product is out of bounds");
  }
  const Matrix& d = call.d;
  const float* bias = FloatsOnHost(call.bias);
  const bool relu =
      call.epilogue == Epilogue::kRelu || call.epilogue == Epilogue::kReluBias;
  const int64_t depth = call.transpose_b ? call.b.columns : call.b.rows;
  for (int64_t index = 0; index < call.batch; ++index) {
    const auto a = Unpack(call.a, index, call.transpose_a, call);
    const auto b = Unpack(call.b, index, !call.transpose_b, call);
    float* result =
        static_cast<float*>(OnHost(d.data)) + index * d.batch_stride;
    for (int64_t j = 0; j < d.columns; ++j) {
      for (int64_t i = 0; i < d.rows; ++i) {
        float& y = result[i + j * d.leading];
        float sum = Dot(&a[i * depth], &b[j * depth], depth);
        if (call.accumulate) sum += y;
        if (bias != nullptr) sum += bias[i];
        y = !relu || sum > 0 ? sum : 0;
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace reflexd::emulator
