#include "server/sessions/state_token.h"

#include <array>
#include <bit>
#include <cstddef>
#include <cstring>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "core/base/status.h"
#include "core/graph/tensor.h"
#include "server/sessions/fingerprint.h"

namespace reflexd {
namespace {

constexpr uint8_t kFormatWithoutAction = 2;
constexpr uint8_t kFormatVersion = 3;
constexpr uint8_t kLogFormatVersion = 1;

struct Header {
  std::array<char, 3> magic = {'R', 'X', 'S'};
  uint8_t format_version = kFormatVersion;
  uint32_t state_size = 0;
  uint64_t step = 0;
  uint64_t version = 0;
  std::array<uint8_t, 16> digest = {};
  Fingerprint session;
  // Format 1 ends here.
  uint32_t uploaded_statistics = 0;
  uint32_t statistics = 0;
  uint64_t episode_steps = 0;
};
static_assert(sizeof(Header) + sizeof(Fingerprint) ==
              StateToken::kOverheadBytes);

struct ActionHeader {
  uint64_t ports_id = 0;
  uint32_t offset = 0;
  uint32_t size = 0;
};
static_assert(sizeof(ActionHeader) == StateToken::kActionOverheadBytes);

struct LogHeader {
  std::array<char, 3> magic;
  uint8_t format_version;
  uint32_t steps;
  uint32_t token_bytes;
  uint32_t first_mark;
  uint32_t last_mark;
};
static_assert(std::endian::native == std::endian::little);

absl::Status Damaged() {
  return Invalid(
      "its state token is damaged or cut short; send it as it was returned, or "
      "reset the session");
}

absl::Status CheckFormat(uint8_t format, uint8_t newest) {
  if (format <= newest) return absl::OkStatus();
  return Invalid(
      "its state token has format version %d, but this server reads up to %d; "
      "upgrade the server, or reset the session",
      format, newest);
}

// Takes the action from the front of `bytes`.
absl::Status DecodeAction(absl::string_view& bytes, StateToken& token) {
  ActionHeader header;
  if (bytes.size() < sizeof(header)) return Damaged();
  std::memcpy(static_cast<void*>(&header), bytes.data(), sizeof(header));
  bytes.remove_prefix(sizeof(header));
  const size_t size = header.size * sizeof(float);
  if (bytes.size() < size) return Damaged();
  token.ports_id = header.ports_id;
  token.action_offset = header.offset;
  token.action.resize(header.size);
  bytes.remove_prefix(
      bytes.copy(reinterpret_cast<char*>(token.action.data()), size));
  return FindNonFinite(token.action) ? Damaged() : absl::OkStatus();
}

void AppendFloats(absl::Span<const float> floats, std::string& bytes) {
  bytes.append(reinterpret_cast<const char*>(floats.data()),
               floats.size() * sizeof(float));
}

absl::StatusOr<StateToken> DecodeBareToken(absl::string_view bytes,
                                           absl::string_view session) {
  if (bytes.size() < 4 || !absl::StartsWith(bytes, "RXS")) return Damaged();
  const auto format = static_cast<uint8_t>(bytes[3]);
  RETURN_IF_ERROR(CheckFormat(format, kFormatVersion));
  Header header;
  Fingerprint checksum;
  const size_t header_size =
      format < 2 ? offsetof(Header, uploaded_statistics) : sizeof(header);
  if (bytes.size() < header_size + sizeof(checksum)) return Damaged();
  const size_t checked = bytes.size() - sizeof(checksum);
  std::memcpy(static_cast<void*>(&header), bytes.data(), header_size);
  std::memcpy(static_cast<void*>(&checksum), bytes.data() + checked,
              sizeof(checksum));
  const size_t state_end = header_size + header.state_size * sizeof(float);
  if (checksum != Fingerprint::Of(bytes.data(), checked) ||
      checked < state_end) {
    return Damaged();
  }
  if (header.session != Fingerprint::Of(session.data(), session.size())) {
    return Invalid("its state token belongs to another session");
  }
  StateToken token{
      .step = header.step,
      .episode_steps = format < 2 ? header.step + 1 : header.episode_steps,
      .state = std::vector<float>(header.state_size),
      .normalizers = bytes.substr(state_end, checked - state_end),
      .digest_prefix = absl::BytesToHexString(
          {reinterpret_cast<const char*>(header.digest.data()),
           header.digest.size()}),
      .version = header.version,
      .uploaded_statistics = header.uploaded_statistics,
      .statistics = header.statistics};
  bytes.copy(reinterpret_cast<char*>(token.state.data()),
             state_end - header_size, header_size);
  if (FindNonFinite(token.state)) return Damaged();
  if (format > kFormatWithoutAction)
    RETURN_IF_ERROR(DecodeAction(token.normalizers, token));
  return token;
}

}  // namespace

absl::StatusOr<StateToken> StateToken::Decode(absl::string_view bytes,
                                              absl::string_view session) {
  if (!absl::StartsWith(bytes, "RXL")) return DecodeBareToken(bytes, session);
  LogHeader header;
  if (bytes.size() < sizeof(header)) return Damaged();
  std::memcpy(&header, bytes.data(), sizeof(header));
  bytes.remove_prefix(sizeof(header));
  RETURN_IF_ERROR(CheckFormat(header.format_version, kLogFormatVersion));
  if (header.token_bytes > bytes.size() || header.steps == 0 ||
      header.steps > kMaxLoggedSteps)
    return Damaged();
  ASSIGN_OR_RETURN(
      StateToken token,
      DecodeBareToken(bytes.substr(0, header.token_bytes), session));
  if (token.step + header.steps < token.step) return Damaged();
  token.step += header.steps;
  token.episode_steps += header.steps;
  token.action.clear();
  token.log = {header.steps, header.first_mark, header.last_mark,
               bytes.substr(header.token_bytes)};
  return token;
}

void EncodeStateToken(absl::string_view session, uint64_t step,
                      uint64_t episode_steps, const StateOrigin& origin,
                      absl::Span<const float> state, const GivenAction& action,
                      absl::Span<const float> normalizers, std::string& bytes) {
  Header header{.format_version = action.values.empty() ? kFormatWithoutAction
                                                        : kFormatVersion,
                .state_size = static_cast<uint32_t>(state.size()),
                .step = step,
                .version = origin.version,
                .session = Fingerprint::Of(session.data(), session.size()),
                .uploaded_statistics = origin.uploaded_statistics,
                .statistics = origin.statistics,
                .episode_steps = episode_steps};
  // The digest is in lower-case hex.
  const auto nibble = [](char c) { return c <= '9' ? c - '0' : c - 'a' + 10; };
  for (size_t i = 0; i < header.digest.size(); ++i) {
    header.digest[i] =
        nibble(origin.digest[2 * i]) << 4 | nibble(origin.digest[2 * i + 1]);
  }
  bytes.assign(reinterpret_cast<const char*>(&header), sizeof(header));
  AppendFloats(state, bytes);
  if (!action.values.empty()) {
    const ActionHeader before{action.ports_id, action.offset,
                              static_cast<uint32_t>(action.values.size())};
    bytes.append(reinterpret_cast<const char*>(&before), sizeof(before));
    AppendFloats(action.values, bytes);
  }
  AppendFloats(normalizers, bytes);
  const Fingerprint checksum = Fingerprint::Of(bytes.data(), bytes.size());
  bytes.append(reinterpret_cast<const char*>(&checksum), sizeof(checksum));
}

}  // namespace reflexd
