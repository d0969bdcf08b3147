#pragma once

// Tensors whose shape depends on a session's step, as terms of one shape.

#include <map>
#include <vector>

#include "core/onnx/cache/survey.h"

namespace reflexd::onnx_import {

// The lengths of a tensor's axes: `lengths[axis][step]`.
using StepLengths = std::vector<Ints>;

// Refuses tensors that differ in their number of axes.
StepLengths LengthsOf(const std::vector<const SeenTensor*>& steps);
// With each axis at its greatest length.
Shape PaddedShape(const StepLengths& lengths);
bool Varies(const Ints& by_step);

// A term of the padded shape. The step's tensor is at the start of each axis,
// and the places after it may hold anything.
struct Padded {
  Ref term = nullptr;
  StepLengths lengths;
};

class Padding {
 public:
  // `step` is a scalar that counts a session's steps from 0.
  Padding(Program& program, Ref step) : p_(program), step_(step) {}

  // The step's own number. A step beyond the list fails, unless all are equal.
  Ref Number(const Ints& by_step);
  // The step's own constant, padded.
  Ref Constant(const std::vector<const SeenTensor*>& steps);

  // `x` with `value` in the unused places of `axes`.
  Ref Fill(const Padded& x, const Ints& axes, Ref value);
  // Cuts or pads an axis to `length`.
  Ref Fit(Ref x, int64_t axis, int64_t length);
  // The step's `counts` entries of an axis, from its `starts` on.
  Ref Cut(Ref x, int64_t axis, const Ints& starts, const Ints& strides,
          const Ints& counts);
  // Each part follows the used places of the one before.
  Padded Join(const std::vector<Padded>& parts, int64_t axis);
  // Broadcasts `x` to `result` in the steps in which a padded axis has one
  // entry. The last `skipped` axes take no part.
  Ref Spread(const Padded& x, const StepLengths& result, int64_t skipped = 0);

 private:
  // 0, 1, 2 and so on, along one of `rank` axes.
  Ref Positions(int64_t length, int64_t axis = 0, int64_t rank = 1);
  // The entry of `table`'s first axis for the step.
  Ref LookUp(Ref table);

  Program& p_;
  const Ref step_;
  std::map<int64_t, Ref> positions_;
  Refs tables_;  // Each layer of a model asks for the same ones.
};

}  // namespace reflexd::onnx_import
