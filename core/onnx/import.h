#pragma once

// The ONNX import, as the rest of Reflexd sees it. docs/onnx.md has its stages.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/graph/graph.h"
#include "core/onnx/options.h"

namespace reflexd {

// Of a model with its external data. Protobuf reads no more.
inline constexpr int64_t kMaxOnnxBytes = int64_t{2} << 30;

struct OnnxImport {
  Graph graph;
  // What the import decided or left out, in sentences for the user.
  std::vector<std::string> notices;
  // The file's example, if it has one: a tensor [T, B, ...] for each port.
  std::vector<Tensor> example_inputs;
  std::vector<Tensor> example_outputs;
};

// Whether a file that starts with `head` is a bare ONNX model.
bool IsOnnxModel(absl::string_view head);

// Whether a tar has an ONNX model in it, and so is no RLtools checkpoint.
bool TarHoldsOnnx(absl::string_view tar);

// `bytes` is a model, or a tar, tar.gz or zip of one and its external data. It
// never reads the disk.
absl::StatusOr<OnnxImport> ReadOnnx(absl::string_view bytes,
                                    const OnnxOptions& options);

// If `bytes`, which were read from `path`, are a model with external data, a
// tar of both. The same files always give the same tar.
absl::StatusOr<std::optional<std::string>> BundleExternalData(
    const std::string& path, absl::string_view bytes);

}  // namespace reflexd
