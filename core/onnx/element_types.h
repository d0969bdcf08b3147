#pragma once

// The types of ports by their number in ONNX's TensorProto.DataType, for both
// the import and the export.

#include <algorithm>
#include <optional>

#include "core/graph/element_type.h"

namespace reflexd {

inline constexpr struct OnnxElementType {
  int code;
  ElementType type;
} kOnnxElementTypes[] = {
    {1, ElementType::kFloat32},   {2, ElementType::kUint8},
    {3, ElementType::kInt8},      {4, ElementType::kUint16},
    {5, ElementType::kInt16},     {6, ElementType::kInt32},
    {7, ElementType::kInt64},     {9, ElementType::kBool},
    {10, ElementType::kFloat16},  {11, ElementType::kFloat64},
    {12, ElementType::kUint32},   {13, ElementType::kUint64},
    {16, ElementType::kBfloat16},
};

inline int OnnxCodeOf(ElementType type) {
  return std::ranges::find(kOnnxElementTypes, type, &OnnxElementType::type)
      ->code;
}

inline std::optional<ElementType> ElementTypeOfOnnxCode(int code) {
  for (const OnnxElementType& entry : kOnnxElementTypes) {
    if (entry.code == code) return entry.type;
  }
  return std::nullopt;
}

}  // namespace reflexd
