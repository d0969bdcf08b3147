#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace reflexd {

// What a port's numbers stand for. All of them compute as floats.
enum class ElementType {
  kFloat32,
  kUint8,
  kInt32,
  kInt64,
  kBool,
  kFloat16,
  kBfloat16,
  kFloat64,
  kInt8,
  kInt16,
  kUint16,
  kUint32,
  kUint64,
};

// Up to here a float holds every whole number.
inline constexpr float kLargestWhole = 0x1p24F;

// As NumPy names it, such as "float32" or "bool".
absl::string_view ElementTypeName(ElementType type);
absl::StatusOr<ElementType> ParseElementType(absl::string_view name);

// The narrowest type that holds all values of `type`, among those that a tensor
// of Reflexd's own API can have.
ElementType ApiElementType(ElementType type);

struct WholeRange {
  int64_t lowest;
  int64_t highest;
};

// The values of a type, as far as a float holds them. Unset for the floats.
std::optional<WholeRange> WholeRangeOf(ElementType type);

}  // namespace reflexd
