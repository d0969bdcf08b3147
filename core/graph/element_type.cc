#include "core/graph/element_type.h"

#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd {
namespace {

constexpr auto kMostWhole = static_cast<int64_t>(kLargestWhole);

// In the order of the enum.
constexpr struct ElementFacts {
  const char* name;
  ElementType in_api;
  std::optional<WholeRange> range;
} kElementFacts[] = {
    {"float32", ElementType::kFloat32, std::nullopt},
    {"uint8", ElementType::kUint8, WholeRange{0, UINT8_MAX}},
    {"int32", ElementType::kInt32, WholeRange{-kMostWhole, kMostWhole}},
    {"int64", ElementType::kInt64, WholeRange{-kMostWhole, kMostWhole}},
    {"bool", ElementType::kBool, WholeRange{0, 1}},
    {"float16", ElementType::kFloat32, std::nullopt},
    {"bfloat16", ElementType::kFloat32, std::nullopt},
    {"float64", ElementType::kFloat64, std::nullopt},
    {"int8", ElementType::kInt32, WholeRange{INT8_MIN, INT8_MAX}},
    {"int16", ElementType::kInt32, WholeRange{INT16_MIN, INT16_MAX}},
    {"uint16", ElementType::kInt32, WholeRange{0, UINT16_MAX}},
    {"uint32", ElementType::kInt64, WholeRange{0, kMostWhole}},
    {"uint64", ElementType::kInt64, WholeRange{0, kMostWhole}},
};

const ElementFacts& FactsOf(ElementType type) {
  return kElementFacts[static_cast<int>(type)];
}

}  // namespace

absl::string_view ElementTypeName(ElementType type) {
  return FactsOf(type).name;
}

absl::StatusOr<ElementType> ParseElementType(absl::string_view name) {
  for (size_t i = 0; i < std::size(kElementFacts); ++i) {
    if (name == kElementFacts[i].name) return static_cast<ElementType>(i);
  }
  return Invalid("unknown dtype %s; use one of %s", Quote(name),
                 absl::StrJoin(kElementFacts, ", ",
                               [](std::string* out, const ElementFacts& facts) {
                                 *out += facts.name;
                               }));
}

ElementType ApiElementType(ElementType type) { return FactsOf(type).in_api; }

std::optional<WholeRange> WholeRangeOf(ElementType type) {
  return FactsOf(type).range;
}

}  // namespace reflexd
