#include "core/layers/registry.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "core/base/text.h"
#include "core/layers/activation.h"
#include "core/layers/bound.h"
#include "core/layers/combination.h"
#include "core/layers/family.h"
#include "core/layers/gru.h"
#include "core/layers/lstm.h"
#include "core/layers/noise.h"
#include "core/layers/sample.h"
#include "core/layers/sample_and_squash.h"
#include "core/layers/standardize.h"

namespace reflexd {
namespace {

template <typename... L>
std::vector<LayerEntry> ClassEntries() {
  return {{L::kType, &L::FromOptions}...};
}

const std::vector<LayerEntry>& Registry() {
  static const auto* const kAll = [] {
    auto* all = new std::vector<LayerEntry>;
    for (const std::vector<LayerEntry>& family :
         {ClassEntries<Activation, Bound, Combination, Gru, Lstm, Noise, Sample,
                       SampleAndSquash, Standardize>(),
          ArithmeticLayers(), AttentionLayers(), ConvolutionLayers(),
          DropoutLayers(), EmbeddingLayers(), HistoryLayers(), LoopLayers(),
          NormLayers(), PoolLayers(), ReduceLayers(), ScaleLayers(),
          ShapeLayers()}) {
      all->insert(all->end(), family.begin(), family.end());
    }
    return all;
  }();
  return *kAll;
}

}  // namespace

absl::StatusOr<LayerPtr> MakeLayer(absl::string_view type,
                                   const Options& options) {
  for (const LayerEntry& entry : Registry()) {
    if (type != entry.type) continue;
    OptionReader reader(options);
    ASSIGN_OR_RETURN(LayerPtr layer, entry.make(reader));
    RETURN_IF_ERROR(reader.Finish());
    return layer;
  }
  return Invalid("unknown layer type %s; the known types are %s", Quote(type),
                 absl::StrJoin(LayerTypes(), ", "));
}

std::vector<std::string> LayerTypes() {
  std::vector<std::string> types;
  for (const LayerEntry& entry : Registry()) types.emplace_back(entry.type);
  std::ranges::sort(types);
  return types;
}

}  // namespace reflexd
