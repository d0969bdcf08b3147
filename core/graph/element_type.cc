#include "core/graph/element_type.h"

#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd {
namespace {

constexpr absl::string_view kNames[] = {"float32", "uint8", "int32", "int64",
                                        "bool"};

}  // namespace

absl::string_view ElementTypeName(ElementType type) {
  return kNames[static_cast<int>(type)];
}

absl::StatusOr<ElementType> ParseElementType(absl::string_view name) {
  for (size_t i = 0; i < std::size(kNames); ++i) {
    if (name == kNames[i]) return static_cast<ElementType>(i);
  }
  return Invalid("unknown dtype %s; use one of %s", Quote(name),
                 absl::StrJoin(kNames, ", "));
}

}  // namespace reflexd
