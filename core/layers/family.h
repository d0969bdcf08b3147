#pragma once

// For layers that are made from Options alone, and so need no header. Each
// reads its options into its members, and its file lists it for the registry.

#include <memory>
#include <vector>

#include "core/base/status.h"
#include "core/graph/layer.h"
#include "core/layers/common.h"
#include "core/ops/terms.h"

namespace reflexd {

struct LayerEntry {
  const char* type;
  absl::StatusOr<LayerPtr> (*make)(OptionReader&);
};

// Completes L, which has a kType, a constructor that takes an OptionReader,
// Resolve and Emit.
template <typename L>
class FromItsOptions final : public L {
 public:
  static absl::StatusOr<LayerPtr> Make(OptionReader& options) {
    return LayerPtr(new FromItsOptions(options));
  }

  absl::string_view type() const override { return L::kType; }
  Options options() const override { return options_; }

 private:
  explicit FromItsOptions(OptionReader& options)
      : L(options), options_(options.given()) {}

  Options options_;
};

template <typename... L>
std::vector<LayerEntry> Entries() {
  return {{L::kType, &FromItsOptions<L>::Make}...};
}

std::vector<LayerEntry> ArithmeticLayers();
std::vector<LayerEntry> AttentionLayers();
std::vector<LayerEntry> ConvolutionLayers();
std::vector<LayerEntry> DropoutLayers();
std::vector<LayerEntry> EmbeddingLayers();
std::vector<LayerEntry> HistoryLayers();
std::vector<LayerEntry> LoopLayers();
std::vector<LayerEntry> NormLayers();
std::vector<LayerEntry> PoolLayers();
std::vector<LayerEntry> ReduceLayers();
std::vector<LayerEntry> ScaleLayers();
std::vector<LayerEntry> ShapeLayers();

}  // namespace reflexd
