#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"

namespace reflexd::client {

// If the file at `path` is an ONNX model whose weights are in files beside it,
// a tar of them all, which is how the server takes such a model. This library
// depends on Protobuf alone, so it shares no code with the server's import.
absl::StatusOr<std::optional<std::string>> BundleOnnx(const std::string& path);

}  // namespace reflexd::client
