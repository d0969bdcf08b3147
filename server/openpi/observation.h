#pragma once

#include <msgpack/object.hpp>
#include <string>
#include <vector>

#include "server/models/inputs.h"

namespace reflexd::openpi {

inline constexpr int kMaxDepth = 16;
// Of a message. A packed array is a handful, whatever its size.
inline constexpr int64_t kMaxValues = 100'000;
inline constexpr int64_t kMaxKeys = 4096;

// A client's message, from which it borrows. Not thread-safe.
class Observation {
 public:
  // Replaces the last message.
  absl::Status Parse(absl::string_view message);

  // The text under a key of the outermost map. Empty if there is none.
  absl::string_view Text(absl::string_view key) const;

  // Finds the key for each input of `version`. The views borrow from `version`,
  // from the message and from this object.
  absl::Status ReadInputs(const Version& version,
                          std::vector<InputTensor>& views);

 private:
  // A value that is not a map of further keys.
  struct Entry {
    std::string path;  // Its keys from the outermost, with '/' between them.
    const msgpack::object* value;
  };

  void AddEntries(const msgpack::object& map, const std::string& prefix);
  absl::StatusOr<const Entry*> FindEntry(absl::string_view port) const;

  msgpack::object_handle parsed_;
  std::vector<Entry> entries_;
  std::vector<std::vector<float>> values_;  // For each input.
};

}  // namespace reflexd::openpi
