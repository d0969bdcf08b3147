#pragma once

// The entries of a graph's metadata that mean something to Reflexd. They are
// metadata so that every format that keeps text keeps them, and so that a
// release that does not know them still opens the file.

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "absl/strings/string_view.h"
#include "core/graph/graph.h"

namespace reflexd {

// Whether the entry "reflexd.action" names the first output.
bool FirstOutputIsAction(const Graph& graph);

// An attachment is a model that goes with the policy but takes no part in a
// step, such as its critic. It is an ONNX file in base64.
bool IsAttachmentKey(absl::string_view key);

// The most entries that a session holds of a cache that grows with each step.
inline constexpr char kCacheLengthKey[] = "reflexd.cache_length";
// How many steps fill that cache, as the graph's last state counts them. Its
// own layers fail the next step, and this entry only tells the cause.
inline constexpr char kCacheStepsKey[] = "reflexd.cache_steps";

// That entry, unless the graph has no cache that can fill.
std::optional<int64_t> StepsThatFillCache(const Graph& graph);

// The metadata for a person to read, with each attachment's size in its place.
std::map<std::string, std::string> ShownMetadata(const Graph& graph);

int64_t MetadataBytes(const Graph& graph);

}  // namespace reflexd
