#include "core/layers/family.h"

namespace reflexd {
namespace {

struct Dropout : Layer {
  static constexpr char kType[] = "dropout";
  double rate;

  explicit Dropout(OptionReader& options)
      : rate(ReadDropoutRate(options, "rate")) {}

  absl::StatusOr<Signature> Resolve(Shapes inputs) const override {
    RETURN_IF_ERROR(CheckInputCount(inputs, 1, 1));
    return Signature{{inputs[0]}};
  }

  Terms Emit(const ops::Operands& in) const override {
    return {Dropped(in, in.inputs[0], rate)};
  }
};

}  // namespace

double ReadDropoutRate(OptionReader& options, const char* name) {
  const double rate = options.Number(name, 0);
  options.Require(rate >= 0 && rate < 1 && static_cast<float>(rate) < 1, name,
                  "at least 0 and below 1");
  return rate;
}

ops::Term Dropped(const ops::Operands& in, const ops::Term& x, double rate) {
  if (!in.training || rate == 0) return x;
  // Training spells a loop out, and each turn has a mask of its own.
  const uint64_t turn = in.turn.emitter == nullptr
                            ? 0
                            : static_cast<uint64_t>(in.turn.values()[0]);
  const ops::Noise noise{static_cast<float>(rate),
                         in.node_index + (turn << 32)};
  return x * in.emitter.Emit(noise, {}, x.shape);
}

std::vector<LayerEntry> DropoutLayers() { return Entries<Dropout>(); }

}  // namespace reflexd
