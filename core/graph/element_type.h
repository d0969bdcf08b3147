#pragma once

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace reflexd {

// What a port's numbers stand for. All of them travel and compute as floats.
enum class ElementType { kFloat32, kUint8, kInt32, kInt64, kBool };

// Up to here a float holds every whole number.
inline constexpr float kLargestWhole = 0x1p24F;

// "float32", "uint8", "int32", "int64" or "bool".
absl::string_view ElementTypeName(ElementType type);
absl::StatusOr<ElementType> ParseElementType(absl::string_view name);

}  // namespace reflexd
