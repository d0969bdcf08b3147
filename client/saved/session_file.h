#pragma once

// Reflexd's own file of sessions. See docs/reflexctl.md.

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "reflex/v1/sessions.pb.h"

namespace reflexd::saved {

inline constexpr int64_t kMaxFileBytes = int64_t{16} << 30;

using Sessions = std::vector<reflex::v1::SavedSession>;

std::string WriteSessionFile(const Sessions& sessions);
absl::StatusOr<Sessions> ReadSessionFile(absl::string_view bytes);

}  // namespace reflexd::saved
