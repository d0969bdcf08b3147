#include "core/onnx/emit/metadata.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "core/base/text.h"
#include "core/graph/metadata.h"

namespace reflexd::onnx_import {
namespace {

// GetModel has to fit a client's default limit of 4 MiB.
constexpr size_t kMaxMetadataBytes = size_t{2} << 20;
constexpr size_t kMaxMetadataEntries = 4096;
// GetModel leaves attachments out, but a native file's header has to hold them.
constexpr size_t kMaxAttachmentBytes = size_t{64} << 20;

// Other text may grow sixfold when it is stored as JSON.
bool IsBase64(absl::string_view text) {
  return std::ranges::all_of(text, [](char c) {
    return absl::ascii_isalnum(c) || c == '+' || c == '/' || c == '=';
  });
}

}  // namespace

std::vector<std::string> EmitMetadata(const MetadataEntries& entries,
                                      GraphBuilder& builder) {
  size_t text_room = kMaxMetadataBytes;
  size_t attachment_room = kMaxAttachmentBytes;
  size_t kept = 0;
  for (const auto& [key, value] : entries) {
    const size_t size =
        key.size() + (IsUtf8(value) ? value.size() : Printable(value).size());
    size_t& room =
        IsAttachmentKey(key) && IsBase64(value) ? attachment_room : text_room;
    if (size <= room && kept < kMaxMetadataEntries &&
        builder.SetMetadata(key, value).ok()) {
      room -= size;
      ++kept;
    }
  }
  if (kept == entries.size()) return {};
  return {absl::StrFormat(
      "%d metadata entries are left out: their keys are not printable names, "
      "or they are beyond the limits of %s and %d entries.",
      entries.size() - kept, FormatBytes(kMaxMetadataBytes),
      kMaxMetadataEntries)};
}

}  // namespace reflexd::onnx_import
