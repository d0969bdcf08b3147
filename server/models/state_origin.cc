#include "server/models/state_origin.h"

#include <algorithm>
#include <charconv>

#include "absl/strings/match.h"
#include "core/base/sha256.h"
#include "core/layers/standardize.h"

namespace reflexd {
namespace {

bool Continues(const Version& version, const StateOrigin& origin) {
  if (!absl::StartsWith(version.digest(), origin.digest)) return false;
  const uint32_t uploaded = version.uploaded_statistics_id();
  return origin.statistics == 0 || origin.statistics == uploaded ||
         origin.statistics == version.revision()->statistics_id ||
         (origin.version == version.number() &&
          origin.uploaded_statistics == uploaded);
}

}  // namespace

uint32_t StatisticsId(const Graph& graph) {
  Sha256 hash;
  for (const Node& node : graph.nodes()) {
    if (node.layer->type() != Standardize::kType) continue;
    for (const int index : {Standardize::kMean, Standardize::kPrecision}) {
      const absl::Span<const float> values = node.parameter(index);
      hash.Update({reinterpret_cast<const char*>(values.data()),
                   values.size() * sizeof(float)});
    }
  }
  const std::string hex = hash.FinishHex();
  uint32_t id = 0;
  std::from_chars(hex.data(), hex.data() + 2 * sizeof(id), id, 16);
  return std::max(id, 1U);
}

const VersionPtr* FindVersion(const ModelSnapshot& snapshot,
                              const StateOrigin& origin, uint64_t preferred) {
  if (snapshot.learning != nullptr &&
      absl::StartsWith(snapshot.learning->digest(), origin.digest))
    return &snapshot.learning;
  const auto named = snapshot.versions.find(preferred);
  if (named != snapshot.versions.end() && Continues(*named->second, origin))
    return &named->second;
  if (Continues(*snapshot.active, origin)) return &snapshot.active;
  const VersionPtr* best = nullptr;
  for (const auto& [number, version] : snapshot.versions) {
    if (Continues(*version, origin) &&
        (best == nullptr || !snapshot.revoked.contains(number)))
      best = &version;
  }
  return best;
}

}  // namespace reflexd
