#include "core/graph/metadata.h"

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "core/base/text.h"

namespace reflexd {

bool FirstOutputIsAction(const Graph& graph) {
  const auto mark = graph.metadata().find("reflexd.action");
  return mark != graph.metadata().end() &&
         mark->second == graph.outputs().front().name;
}

bool IsAttachmentKey(absl::string_view key) {
  return absl::StartsWith(key, "reflexd.attachment.");
}

bool CacheCanFill(const Graph& graph) {
  return !graph.states().empty() && graph.metadata().contains(kCacheStepsKey);
}

absl::Status CheckCacheHasRoom(const Graph& graph,
                               absl::Span<const float> state) {
  if (!CacheCanFill(graph)) return absl::OkStatus();
  const std::string& steps = graph.metadata().at(kCacheStepsKey);
  if (steps != absl::StrFormat("%.9g", state.back())) return absl::OkStatus();
  return absl::OutOfRangeError(absl::StrFormat(
      "the model's cache is full after %s steps, so the session did not move; "
      "reset it, or upload the model again with a greater cache-length if its "
      "file has positions for more",
      steps));
}

std::map<std::string, std::string> ShownMetadata(const Graph& graph) {
  std::map<std::string, std::string> shown;
  for (const auto& [key, text] : graph.metadata()) {
    shown[key] = IsAttachmentKey(key)
                     ? "a model of " + FormatBytes(std::ssize(text) / 4 * 3)
                     : text;
  }
  return shown;
}

int64_t MetadataBytes(const Graph& graph) {
  int64_t bytes = 0;
  for (const auto& [key, text] : graph.metadata()) {
    bytes += std::ssize(key) + std::ssize(text);
  }
  return bytes;
}

}  // namespace reflexd
