#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

#include "core/formats/checkpoint.h"

namespace reflexd {

struct ImportLimits {
  std::chrono::milliseconds time = std::chrono::seconds(120);
  // The child's memory: this much, plus a small multiple of the file's size.
  int64_t base_memory_bytes = int64_t{1} << 30;
};

// ParseCheckpoint for bytes that nobody vouches for. HDF5's library can crash
// or hang on a damaged file, so foreign formats are converted in a child
// process, which is this same program run again. Thread-safe.
absl::StatusOr<Checkpoint> ParseCheckpointIsolated(
    absl::string_view bytes, const ImportOptions& options = {},
    const ImportLimits& limits = {});

// The same for a file. Errors name it.
absl::StatusOr<Checkpoint> LoadCheckpointIsolated(
    const std::string& path, const ImportOptions& options = {});

// A program that uses the above calls this first in main. In such a child it
// does the conversion and returns the exit code.
std::optional<int> RunImportChild(int argc, char** argv);

}  // namespace reflexd
