#include "tests/cuda/emulator/matmul.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <tuple>
#include <vector>

#include "core/base/status.h"
#include "tests/cuda/emulator/address_space.h"

namespace reflexd::emulator {
namespace {

using cuda::DataType;
using cuda::Epilogue;
using cuda::MatmulCall;
using cuda::Matrix;

int64_t ElementBytes(const Matrix& m) {
  return m.type == DataType::kFloat ? 4 : 2;
}

int64_t Extent(const Matrix& m) {
  return ((m.columns - 1) * m.leading + m.rows) * ElementBytes(m);
}

uintptr_t Number(const void* address) {
  return reinterpret_cast<uintptr_t>(address);
}

bool Overlap(const Matrix& a, const Matrix& b) {
  return Number(a.data) < Number(b.data) + Extent(b) &&
         Number(b.data) < Number(a.data) + Extent(a);
}

bool HasBias(const MatmulCall& call) {
  return call.epilogue == Epilogue::kBias ||
         call.epilogue == Epilogue::kReluBias;
}

absl::StatusOr<char*> InDeviceMemory(const void* address, int64_t bytes) {
  const Place place = Locate(address, bytes);
  if (place.region != nullptr && place.region->space == Space::kDevice) {
    return place.data();
  }
  return absl::InternalError("an operand of a product is out of bounds");
}

// As floats, with each line along the sum in one piece.
absl::StatusOr<std::vector<float>> Unpack(const Matrix& m, bool sum_over_rows,
                                          bool tf32) {
  ASSIGN_OR_RETURN(const char* data, InDeviceMemory(m.data, Extent(m)));
  std::vector<float> values(m.rows * m.columns);
  for (int64_t j = 0; j < m.columns; ++j) {
    for (int64_t i = 0; i < m.rows; ++i) {
      const char* element = data + (i + j * m.leading) * ElementBytes(m);
      float& value = values[sum_over_rows ? j * m.rows + i : i * m.columns + j];
      if (m.type == DataType::kFloat) {
        uint32_t bits = 0;
        std::memcpy(&bits, element, sizeof(bits));
        value = std::bit_cast<float>(tf32 ? bits & ~uint32_t{0x1fff} : bits);
      } else {
        uint16_t bits = 0;
        std::memcpy(&bits, element, sizeof(bits));
        value = m.type == DataType::kHalf ? FromHalf(bits) : FromBfloat16(bits);
      }
    }
  }
  return values;
}

// Its operands are whole vectors of Unpack's, so there is nothing to check.
__attribute__((no_sanitize("address", "thread", "undefined"))) float Dot(
    const float* a, const float* b, int64_t size) {
  constexpr int kParts = 8;
  float parts[kParts] = {};
  int64_t k = 0;
  for (; k + kParts <= size; k += kParts) {
    for (int i = 0; i < kParts; ++i) parts[i] += a[k + i] * b[k + i];
  }
  float sum = 0;
  for (; k < size; ++k) sum += a[k] * b[k];
  for (const float part : parts) sum += part;
  return sum;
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
  }
  if ((call.transpose_a ? a.columns : a.rows) != d.rows ||
      (call.transpose_a ? a.rows : a.columns) != b.rows ||
      b.columns != d.columns) {
    return refuse("the shapes do not agree");
  }
  if (a.type != b.type || d.type != DataType::kFloat ||
      (call.tf32 && a.type != DataType::kFloat)) {
    return refuse("the types are not supported together");
  }
  if (HasBias(call) != (call.bias != nullptr)) {
    return refuse("the bias does not go with the epilogue");
  }
  for (const void* address : std::initializer_list<const void*>{
           a.data, b.data, d.data, call.bias, call.workspace}) {
    if (Number(address) % cuda::kDeviceAlignment != 0) {
      return refuse("an operand is not aligned as the heuristics assume");
    }
  }
  if (Overlap(a, d) || Overlap(b, d)) {
    return refuse("the result overlaps an operand");
  }
  return absl::OkStatus();
}

absl::Status RunMatmul(const MatmulCall& call) {
  const Matrix& d = call.d;
  ASSIGN_OR_RETURN(const auto a, Unpack(call.a, call.transpose_a, call.tf32));
  ASSIGN_OR_RETURN(const auto b, Unpack(call.b, true, call.tf32));
  ASSIGN_OR_RETURN(char* result, InDeviceMemory(d.data, Extent(d)));
  if (call.workspace_bytes > 0) {
    RETURN_IF_ERROR(
        InDeviceMemory(call.workspace, call.workspace_bytes).status());
  }
  std::vector<float> bias(d.rows);
  if (HasBias(call)) {
    ASSIGN_OR_RETURN(bias, Unpack({call.bias, d.type, d.rows, 1, d.rows}, true,
                                  /*tf32=*/false));
  }
  const bool relu =
      call.epilogue == Epilogue::kRelu || call.epilogue == Epilogue::kReluBias;
  const int64_t depth = call.b.rows;
  for (int64_t j = 0; j < d.columns; ++j) {
    for (int64_t i = 0; i < d.rows; ++i) {
      const float sum = Dot(&a[i * depth], &b[j * depth], depth) + bias[i];
      reinterpret_cast<float*>(result)[i + j * d.leading] =
          !relu || sum > 0 ? sum : 0;
    }
  }
  return absl::OkStatus();
}

float FromBfloat16(uint16_t bits) {
  return std::bit_cast<float>(uint32_t{bits} << 16);
}

float FromHalf(uint16_t bits) {
  const int exponent = (bits >> 10) & 0x1f;
  const auto fraction = static_cast<float>(bits & 0x3ff);
  float size = std::ldexp(1024 + fraction, exponent - 25);
  if (exponent == 0) size = std::ldexp(fraction, -24);
  if (exponent == 0x1f) size = fraction == 0 ? INFINITY : NAN;
  return (bits & 0x8000) != 0 ? -size : size;
}

}  // namespace reflexd::emulator
