#pragma once

// The HDF5 file in which RLtools saves the state of a batch. Not thread-safe,
// and reading forks, so it must come before the process starts any thread.

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace reflexd::saved {

struct RltoolsState {
  // By group, such as "layers/1": [rows, hidden] for a GRU, and empty for a
  // stateless layer.
  std::map<std::string, std::vector<float>> layers;
  // How many steps each row has run.
  std::vector<uint64_t> steps;
  // Reflexd's additions, which RLtools neither writes nor reads.
  std::vector<std::string> sessions;
  std::string weights_digest;

  bool operator==(const RltoolsState&) const = default;
};

bool IsHdf5(absl::string_view bytes);

// `state` must have a row, and an id for each or for none.
absl::StatusOr<std::string> WriteRltoolsState(const RltoolsState& state);

absl::StatusOr<RltoolsState> ReadRltoolsState(absl::string_view bytes);

}  // namespace reflexd::saved
