#pragma once

// Doubles are computed as floats. That is close enough for a network, but not
// where a file counts on a double's 53 bits to hold a whole number.

#include <unordered_set>
#include <utility>
#include <vector>

#include "core/onnx/terms/term.h"

namespace reflexd::onnx_import {

struct ExactDoubles {
  // The floats that are only right while they are below 2^24 in size.
  std::unordered_set<Ref> bounded;
  // Those of them that are sums of many whole numbers.
  std::unordered_set<Ref> sums;
};

// For a file that has doubles. Finds arithmetic on integers that were cast,
// what leads to a remainder or a cast to an integer, and counters. `states` has
// the input and the next value of each state that the file declares as double.
ExactDoubles FindExactDoubles(const Refs& outputs,
                              const std::vector<std::pair<Ref, Ref>>& states,
                              Budget& budget);

}  // namespace reflexd::onnx_import
