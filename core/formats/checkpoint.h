#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "core/graph/graph.h"
#include "core/onnx/options.h"

namespace reflexd {

inline constexpr int64_t kMaxCheckpointBytes = int64_t{2} << 30;

enum class Format { kNative, kJson, kRltoolsHdf5, kRltoolsTar, kOnnx };

// "native", "json", "rltools-hdf5", "rltools-tar" or "onnx".
absl::string_view FormatName(Format format);

// Inputs with the outputs that the model's author got for them, from the
// initial state: a tensor [T, B, ...] for each port, in the graph's order.
struct Example {
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
};

struct Checkpoint {
  Graph graph;
  std::optional<Example> example;
  Format format = Format::kNative;  // What it was read from.
  // What the import decided or left out, in sentences for the user.
  std::vector<std::string> notices;
};

struct ImportOptions {
  // Whether an RLtools GRU uses FAST_TANH, which its file does not record.
  // Unset, the example decides; without an example, gates are exact.
  std::optional<bool> gru_fast_tanh;
  OnnxOptions onnx;
};

// Detects the format from the bytes, and replays the example if there is one.
// Whatever cannot be served is INVALID_ARGUMENT, naming the layer and cause.
absl::StatusOr<Checkpoint> ParseCheckpoint(absl::string_view bytes,
                                           const ImportOptions& options = {});

// The bytes to import for a file: its own, or for an ONNX model with external
// data a tar that also holds the files beside it. Errors name it.
absl::StatusOr<std::string> ReadCheckpointFile(const std::string& path);

// ParseCheckpoint of those.
absl::StatusOr<Checkpoint> LoadCheckpoint(const std::string& path,
                                          const ImportOptions& options = {});

}  // namespace reflexd
