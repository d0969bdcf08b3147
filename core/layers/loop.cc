// The two ends of a loop. Each defines its part of one turn, and LowerGraph
// repeats the turn.

#include "core/graph/builder.h"
#include "core/layers/family.h"

namespace reflexd {
namespace {

// (the first value of each carried one) -> the turn's number, and each carried
// value in that turn.
struct Loop : Layer {
  static constexpr char kType[] = "loop";
  int64_t count;

  explicit Loop(OptionReader& options) : count(options.Integer("turns")) {
    static_assert(kMaxTurns == 65536);
    options.Require(count >= 1 && count <= kMaxTurns, "turns",
                    "from 1 to 65536");
  }

  int64_t turns() const override { return count; }

  absl::StatusOr<Signature> Resolve(Shapes inputs) const override {
    RETURN_IF_ERROR(CheckInputCount(inputs, 0, kMaxNodeInputs - 1));
    Signature signature{.outputs = {Shape()}};
    signature.outputs.insert(signature.outputs.end(), inputs.begin(),
                             inputs.end());
    return signature;
  }

  // After the first turn, its inputs are the last turn's next values.
  Terms Emit(const ops::Operands& in) const override {
    Terms results = {in.turn};
    results.insert(results.end(), in.inputs.begin(), in.inputs.end());
    return results;
  }
};

// (the loop, the next value of each carried one, values to collect) -> the last
// of each carried one, and all turns' values of each collected one.
struct LoopEnd : Layer {
  static constexpr char kType[] = "loop_end";

  explicit LoopEnd(OptionReader& /*options*/) {}

  bool ends_loop() const override { return true; }

  absl::StatusOr<Signature> Resolve(Shapes inputs) const override {
    RETURN_IF_ERROR(CheckInputCount(inputs, 2, kMaxNodeInputs));
    return Signature{.outputs = {inputs.begin() + 1, inputs.end()}};
  }

  Terms Emit(const ops::Operands& in) const override {
    return {in.inputs.begin() + 1, in.inputs.end()};
  }
};

}  // namespace

std::vector<LayerEntry> LoopLayers() { return Entries<Loop, LoopEnd>(); }

}  // namespace reflexd
