#include "core/graph/metadata.h"

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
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

std::optional<int64_t> StepsThatFillCache(const Graph& graph) {
  const auto entry = graph.metadata().find(kCacheStepsKey);
  int64_t steps = 0;
  if (graph.states().empty() || entry == graph.metadata().end() ||
      !absl::SimpleAtoi(entry->second, &steps))
    return std::nullopt;
  return steps;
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
