#include "server/sessions/state_token.h"

#include <array>
#include <bit>
#include <charconv>
#include <cstring>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "core/base/status.h"
#include "core/graph/tensor.h"
#include "server/sessions/fingerprint.h"

namespace reflexd {
namespace {

constexpr uint8_t kFormatVersion = 1;

struct Header {
  std::array<char, 3> magic = {'R', 'X', 'S'};
  uint8_t format_version = kFormatVersion;
  uint32_t state_size = 0;
  uint64_t step = 0;
  uint64_t version = 0;
  std::array<uint8_t, 16> digest = {};
  Fingerprint session;
};
static_assert(sizeof(Header) + sizeof(Fingerprint) ==
              StateToken::kOverheadBytes);
static_assert(std::endian::native == std::endian::little);

absl::Status Damaged() {
  return Invalid(
      "its state token is damaged or cut short; send it as it was returned, or "
      "reset the session");
}

}  // namespace

absl::StatusOr<StateToken> StateToken::Decode(absl::string_view bytes,
                                              absl::string_view session) {
  if (bytes.size() < 4 || !absl::StartsWith(bytes, "RXS")) return Damaged();
  if (const auto format = static_cast<uint8_t>(bytes[3]);
      format > kFormatVersion) {
    return Invalid(
        "its state token has format version %d, but this server reads up to "
        "%d; upgrade the server, or reset the session",
        format, kFormatVersion);
  }
  if (std::ssize(bytes) < kOverheadBytes) return Damaged();
  Header header;
  Fingerprint checksum;
  const size_t checked = bytes.size() - sizeof(checksum);
  std::memcpy(static_cast<void*>(&header), bytes.data(), sizeof(header));
  std::memcpy(static_cast<void*>(&checksum), bytes.data() + checked,
              sizeof(checksum));
  if (checksum != Fingerprint::Of(bytes.data(), checked) ||
      checked != sizeof(header) + header.state_size * sizeof(float)) {
    return Damaged();
  }
  if (header.session != Fingerprint::Of(session.data(), session.size())) {
    return Invalid("its state token belongs to another session");
  }
  StateToken token{.step = header.step,
                   .version = header.version,
                   .digest_prefix = absl::BytesToHexString(
                       {reinterpret_cast<const char*>(header.digest.data()),
                        header.digest.size()}),
                   .state = std::vector<float>(header.state_size)};
  bytes.copy(reinterpret_cast<char*>(token.state.data()),
             checked - sizeof(header), sizeof(header));
  if (FindNonFinite(token.state)) return Damaged();
  return token;
}

void EncodeStateToken(absl::string_view session, uint64_t step,
                      uint64_t version, absl::string_view digest,
                      absl::Span<const float> state, std::string& bytes) {
  Header header{.state_size = static_cast<uint32_t>(state.size()),
                .step = step,
                .version = version,
                .session = Fingerprint::Of(session.data(), session.size())};
  for (size_t i = 0; i < header.digest.size(); ++i) {
    std::from_chars(&digest[2 * i], &digest[2 * i] + 2, header.digest[i], 16);
  }
  bytes.assign(reinterpret_cast<const char*>(&header), sizeof(header));
  bytes.append(reinterpret_cast<const char*>(state.data()),
               state.size() * sizeof(float));
  const Fingerprint checksum = Fingerprint::Of(bytes.data(), bytes.size());
  bytes.append(reinterpret_cast<const char*>(&checksum), sizeof(checksum));
}

}  // namespace reflexd
