#include "core/layers/registry.h"

#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/layers/activation.h"
#include "core/layers/bound.h"
#include "core/layers/combination.h"
#include "core/layers/gru.h"
#include "core/layers/lstm.h"
#include "core/layers/sample_and_squash.h"
#include "core/layers/standardize.h"

namespace reflexd {
namespace {

struct Entry {
  const char* type;
  absl::StatusOr<LayerPtr> (*make)(OptionReader&);
};

template <typename L>
constexpr Entry kEntry = {L::kType, &L::FromOptions};

constexpr Entry kLayers[] = {
    kEntry<Activation>,  kEntry<Bound>, kEntry<Combination>,
    kEntry<Gru>,         kEntry<Lstm>,  kEntry<SampleAndSquash>,
    kEntry<Standardize>,
};

}  // namespace

absl::StatusOr<LayerPtr> MakeLayer(absl::string_view type,
                                   const Options& options) {
  for (const Entry& entry : kLayers) {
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
  for (const Entry& entry : kLayers) types.emplace_back(entry.type);
  return types;
}

}  // namespace reflexd
