#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "core/graph/options.h"
#include "core/graph/tensor.h"

namespace reflexd {

namespace ops {
struct Operands;
struct Term;
}  // namespace ops

// A tensor that a layer needs, and how a fresh one is filled: with `constant`
// plus a draw from the uniform distribution whose bound the scheme selects.
struct ParameterSpec {
  std::string name;
  Shape shape;
  bool trained = true;  // False for a buffer, which is saved but not trained.
  bool may_be_infinite = false;
  bool optional = false;  // Whether `constant` stands in when it is left out.
  float constant = 0;
  float uniform_bound = 0;
  float glorot_bound = 0;
  bool normal = false;    // Draws from N(0, 1) instead, in every scheme.
  int64_t zero_row = -1;  // An entry of the first axis that starts as zeros.
};

// What a layer makes of given input shapes.
struct Signature {
  std::vector<Shape> outputs;
  std::vector<ParameterSpec> parameters;
};

// A value that a recurrent layer carries from one step to the next.
struct CarriedSpec {
  std::string name;
  Shape shape;
};

// A kind of operation with its options. Immutable; it holds neither weights
// nor state, so one object serves every thread, device and robot.
class Layer {
 public:
  virtual ~Layer() = default;

  // The name and the settings under which files store this layer.
  virtual absl::string_view type() const = 0;
  virtual Options options() const = 0;

  // Entry i is read as the i-th of the layer's last inputs, and output i is
  // its value for the next step. `input` is the shape of the first input.
  virtual std::vector<CarriedSpec> carried(const Shape& /*input*/) const {
    return {};
  }

  // For the two ends of a loop, which loops.h explains. Only the layer that
  // starts one has turns.
  virtual int64_t turns() const { return 0; }
  virtual bool ends_loop() const { return false; }

  // Checks the options against the inputs' shapes.
  virtual absl::StatusOr<Signature> Resolve(
      absl::Span<const Shape> inputs) const = 0;

  // Checks what shapes and finiteness cannot, such as lower <= upper.
  virtual absl::Status CheckParameters(
      absl::Span<const absl::Span<const float>> /*parameters*/) const {
    return absl::OkStatus();
  }

  // The definition of the layer: its outputs, in the primitives that every
  // backend has and that gradients are derived from. Resolve has passed.
  virtual std::vector<ops::Term> Emit(const ops::Operands& in) const = 0;
};

using LayerPtr = std::shared_ptr<const Layer>;

}  // namespace reflexd
