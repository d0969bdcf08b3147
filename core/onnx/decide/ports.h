#pragma once

// What the declared shapes of a file's ports say about its batch.

#include <set>
#include <string>
#include <vector>

#include "core/onnx/options.h"
#include "core/onnx/read/model.h"

namespace reflexd::onnx_import {

inline constexpr int64_t kNoAxis = -1;

struct InputShape {
  Shape shape;  // With each symbolic axis as 1, unless the options say more.
  int64_t batch_axis = kNoAxis;  // The symbolic axis that stands for the batch.
  std::string batch_symbol;      // Its name in the file, if it has one.
  // The first other symbolic axis, whose length of 1 is a guess.
  std::string guessed;
  Ints open;  // The symbolic axes that no option gives a length.
};

std::vector<InputShape> InputShapes(const std::vector<DeclaredPort>& inputs,
                                    const OnnxOptions& options);

// The axis of `shape` that can be a batch of `rows`: the first, or the second
// of three, as recurrent nodes have it. `sequence_first` prefers the latter.
int64_t FixedBatchAxis(const Shape& shape, int64_t rows,
                       bool sequence_first = false);

// The same for an output of a batch of one. Its declaration helps only if it
// has one of `batch_symbols`, since the rest may be junk.
int64_t OutputBatchAxis(const Shape& shape, const DeclaredPort& declared,
                        const std::set<std::string>& batch_symbols);

Shape WithoutAxis(Shape shape, int64_t axis);
// Without its ones, but with at least one axis.
Shape Squeezed(Shape shape);

}  // namespace reflexd::onnx_import
