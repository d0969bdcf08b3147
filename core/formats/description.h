#pragma once

// A graph as JSON. The JSON format and the native file share this, and differ
// in what stands for a tensor.

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "core/formats/checkpoint.h"
#include "core/formats/json_value.h"

namespace reflexd {

// Version 2 added tied parameters and loops. A model with neither is written as
// version 1.
inline constexpr int64_t kFormatVersion = 2;

// The values that a description may ask for by a seed or by one number for all.
inline constexpr int64_t kMaxGeneratedValues = int64_t{1} << 27;

// `name` is unique in the description. `tensor` lives as long as its graph.
using TensorEncoder =
    std::function<Json(const std::string& name, const Tensor& tensor)>;

// `shape` is the one that is needed, and is within the limits.
using TensorDecoder =
    std::function<absl::StatusOr<Tensor>(const Json& json, const Shape& shape)>;

Json Describe(const Graph& graph, const std::optional<Example>& example,
              const TensorEncoder& encode);

absl::Status CheckFormatVersion(const Json& description);

// Does not replay the example.
absl::StatusOr<Checkpoint> ReadDescription(const Json& description,
                                           Format format,
                                           const TensorDecoder& decode);

}  // namespace reflexd
