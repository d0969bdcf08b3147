#include "client/saved/session_file.h"

#include <optional>

#include "absl/strings/strip.h"
#include "core/base/sha256.h"
#include "core/base/status.h"

namespace reflexd::saved {
namespace {

constexpr absl::string_view kMagic = "reflexd-sessions";
constexpr uint32_t kFormatVersion = 1;
constexpr size_t kChecksumBytes = 64;

void AppendNumber(uint32_t number, std::string& bytes) {
  for (int i = 0; i < 4; ++i) bytes += static_cast<char>(number >> 8 * i);
}

std::optional<uint32_t> TakeNumber(absl::string_view& bytes) {
  if (bytes.size() < 4) return std::nullopt;
  uint32_t number = 0;
  for (int i = 0; i < 4; ++i)
    number |= uint32_t{static_cast<uint8_t>(bytes[i])} << 8 * i;
  bytes.remove_prefix(4);
  return number;
}

absl::Status Damaged() {
  return Invalid("it is cut short or damaged; copy or export it again");
}

}  // namespace

std::string WriteSessionFile(const Sessions& sessions) {
  std::string bytes(kMagic);
  AppendNumber(kFormatVersion, bytes);
  for (const reflex::v1::SavedSession& session : sessions) {
    AppendNumber(session.ByteSizeLong(), bytes);
    bytes += session.SerializeAsString();
  }
  bytes += Sha256Hex(bytes);
  return bytes;
}

absl::StatusOr<Sessions> ReadSessionFile(absl::string_view bytes) {
  absl::string_view rest = bytes;
  if (!absl::ConsumePrefix(&rest, kMagic)) {
    return Invalid(
        "it is neither a file that `reflexctl export` wrote nor an RLtools "
        "state in HDF5");
  }
  const uint32_t version = TakeNumber(rest).value_or(0);
  if (version > kFormatVersion) {
    return Invalid(
        "its format version is %d, and this reflexctl reads up to %d; use a "
        "newer one",
        version, kFormatVersion);
  }
  if (version == 0 || rest.size() < kChecksumBytes ||
      !absl::ConsumeSuffix(
          &rest, Sha256Hex(bytes.substr(0, bytes.size() - kChecksumBytes)))) {
    return Damaged();
  }
  Sessions sessions;
  while (!rest.empty()) {
    const uint32_t size = TakeNumber(rest).value_or(0);
    if (size == 0 || size > rest.size() || size > INT32_MAX ||
        !sessions.emplace_back().ParseFromArray(rest.data(),
                                                static_cast<int>(size))) {
      return Damaged();
    }
    rest.remove_prefix(size);
  }
  return sessions;
}

}  // namespace reflexd::saved
