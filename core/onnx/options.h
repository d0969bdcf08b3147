#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace reflexd {

inline constexpr int64_t kMaxCacheLength = 16'384;

// What an ONNX file does not record, for when the import cannot tell.
struct OnnxOptions {
  // An input, and the output that is its value at the next step.
  std::vector<std::pair<std::string, std::string>> states;
  // Inputs and outputs that stay ports, whatever they look like.
  std::vector<std::string> not_state;
  // Whether the ports have a batch axis.
  std::optional<bool> batch_axis;
  // The lengths of symbolic axes, by their names.
  std::map<std::string, int64_t> dimensions;
  // For a recurrent state that the file does not pass on: "carry" keeps it for
  // each session, and "reset" starts each step afresh. Left empty, such a file
  // is refused.
  std::string hidden_state;
  // The most entries that a session holds of a cache that grows with each step.
  // At 0 the import chooses.
  int64_t cache_length = 0;

  // Whether `key` is "state", "not-state", "hidden-state", "cache-length",
  // "batch-axis" or "dim".
  static bool Has(absl::string_view key);
  // Takes one as flags write it: "state" with "h_in=h_out", "dim" with
  // "time=8".
  absl::Status Set(absl::string_view key, absl::string_view value);
  // The keys and values that give these options again.
  std::vector<std::pair<std::string, std::string>> Settings() const;
  // Whether the names are ones that a port can have, and not too many.
  absl::Status Check() const;
};

}  // namespace reflexd
