#pragma once

#include <google/protobuf/descriptor.h>

#include <cstdint>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace reflexd {

inline constexpr int64_t kMaxMessageElements = 1'000'000;

// Two bytes on the wire can parse into an object of a hundred, so a message
// within the size limit could still take gigabytes. This counts its fields and
// packed integers without parsing it. Floats and bytes cost no more parsed than
// sent, and are not counted.
absl::Status CheckElementCount(const google::protobuf::Descriptor& type,
                               absl::string_view bytes);

}  // namespace reflexd
