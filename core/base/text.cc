#include "core/base/text.h"

#include <iconv.h>

#include <array>
#include <cerrno>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "core/base/status.h"

namespace reflexd {
namespace {

constexpr size_t kMaxQuotedBytes = 256;

// The length of the well-formed UTF-8 character that starts `text`, or 0.
size_t CharacterLength(absl::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return 1;
  if (lead < 0xc2 || lead > 0xf4) return 0;
  const size_t length = lead < 0xe0 ? 2 : (lead < 0xf0 ? 3 : 4);
  if (text.size() < length) return 0;
  uint32_t code = lead & (0x7fU >> length);
  for (size_t i = 1; i < length; ++i) {
    const auto byte = static_cast<uint8_t>(text[i]);
    if ((byte & 0xc0) != 0x80) return 0;
    code = code << 6 | (byte & 0x3fU);
  }
  constexpr std::array<uint32_t, 5> kSmallest = {0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = code >= 0xd800 && code <= 0xdfff;
  return code < kSmallest[length] || code > 0x10ffff || surrogate ? 0 : length;
}

}  // namespace

std::string Quote(absl::string_view text) {
  return absl::StrFormat("'%s%s'", Printable(text.substr(0, kMaxQuotedBytes)),
                         text.size() > kMaxQuotedBytes ? "..." : "");
}

std::string Printable(absl::string_view text) {
  std::string result;
  while (!text.empty()) {
    const auto lead = static_cast<uint8_t>(text[0]);
    size_t length = CharacterLength(text);
    const bool c1_control =
        length == 2 && lead == 0xc2 && static_cast<uint8_t>(text[1]) < 0xa0;
    if (length == 0 || lead < 0x20 || lead == 0x7f || c1_control) {
      absl::StrAppendFormat(&result, "\\x%02x", lead);
      length = 1;
    } else {
      result.append(text.data(), length);
    }
    text.remove_prefix(length);
  }
  return result;
}

bool IsUtf8(absl::string_view text) {
  while (!text.empty()) {
    const size_t length = CharacterLength(text);
    if (length == 0) return false;
    text.remove_prefix(length);
  }
  return true;
}

absl::StatusOr<std::string> Recode(absl::string_view text, const char* from,
                                   const char* to) {
  const iconv_t converter = iconv_open(to, from);
  if (reinterpret_cast<intptr_t>(converter) == -1) {
    return absl::UnimplementedError(absl::StrFormat(
        "this system's C library cannot convert %s to %s", from, to));
  }
  const absl::Cleanup closer = [converter] { iconv_close(converter); };
  std::string result;
  char* next = const_cast<char*>(text.data());
  for (size_t left = text.size(); left > 0;) {
    std::array<char, 1 << 14> block;
    char* end = block.data();
    size_t room = block.size();
    if (iconv(converter, &next, &left, &end, &room) == SIZE_MAX &&
        errno != E2BIG) {
      return Invalid("it is not valid %s at byte %d", from, text.size() - left);
    }
    result.append(block.data(), end);
  }
  return result;
}

std::string FormatBytes(int64_t bytes) {
  if (bytes < 1024) return absl::StrFormat("%d B", bytes);
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB"};
  double amount = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; amount >= 1024 && unit + 1 < kUnits.size(); ++unit) amount /= 1024;
  return absl::StrFormat("%.1f %s", amount, kUnits[unit]);
}

}  // namespace reflexd
