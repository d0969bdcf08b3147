#include "server/transport/message_guard.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>

#include <algorithm>
#include <utility>

#include "core/base/status.h"

namespace reflexd {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using Wire = google::protobuf::internal::WireFormatLite;

constexpr int kMaxDepth = 16;

bool IsFloatOrBytes(const FieldDescriptor& field) {
  return field.cpp_type() == FieldDescriptor::CPPTYPE_STRING ||
         field.cpp_type() == FieldDescriptor::CPPTYPE_FLOAT ||
         field.cpp_type() == FieldDescriptor::CPPTYPE_DOUBLE;
}

// Takes the message's elements out of `budget`, stopping when that is spent.
// Returns false if the message is malformed.
bool Count(const Descriptor& type, absl::string_view bytes, int depth,
           int64_t& budget) {
  google::protobuf::io::CodedInputStream stream(
      reinterpret_cast<const uint8_t*>(bytes.data()),
      static_cast<int>(bytes.size()));
  uint32_t last_tag = 0;
  const FieldDescriptor* field = nullptr;
  bool holds_elements = false;
  while (budget >= 0 && !stream.ExpectAtEnd()) {
    const uint32_t tag = stream.ReadTag();
    if (std::exchange(last_tag, tag) != tag) {
      field = type.FindFieldByNumber(Wire::GetTagFieldNumber(tag));
      holds_elements = field != nullptr && !IsFloatOrBytes(*field);
    }
    const Wire::WireType wire_type = Wire::GetTagWireType(tag);
    if (wire_type == Wire::WIRETYPE_START_GROUP)
      return false;  // Not in proto3.
    if (wire_type != Wire::WIRETYPE_LENGTH_DELIMITED) {
      const bool one_float = field != nullptr &&
                             field->type() == FieldDescriptor::TYPE_FLOAT &&
                             wire_type == Wire::WIRETYPE_FIXED32;
      if (!one_float) --budget;
      if (!Wire::SkipField(&stream, tag)) return false;
      continue;
    }
    --budget;
    int size = 0;
    if (!stream.ReadVarintSizeAsInt(&size)) return false;
    const absl::string_view payload =
        bytes.substr(stream.CurrentPosition(), size);
    if (!stream.Skip(size)) return false;
    if (!holds_elements) continue;
    if (field->message_type() == nullptr) {
      budget -= std::ranges::count_if(
          payload, [](char byte) { return (byte & 0x80) == 0; });
    } else if (depth == kMaxDepth ||
               !Count(*field->message_type(), payload, depth + 1, budget)) {
      return false;
    }
  }
  return true;
}

}  // namespace

absl::Status CheckElementCount(const Descriptor& type,
                               absl::string_view bytes) {
  // An element takes at least a byte.
  if (bytes.size() <= kMaxMessageElements) return absl::OkStatus();
  int64_t budget = kMaxMessageElements;
  if (!Count(type, bytes, 0, budget)) {
    return Invalid("the request is not a valid %s", type.full_name());
  }
  if (budget >= 0) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the request has more than the limit of %d fields and integers; split it",
      kMaxMessageElements));
}

}  // namespace reflexd
