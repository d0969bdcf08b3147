#pragma once

// A file with a growing cache has other shapes in each step of an episode, and
// so has all that it computes from them, such as positions and masks. None of
// that depends on the inputs' values. So the survey traces every step that a
// session can take, and notes what each node sees.

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/onnx/cache/cache_ports.h"

namespace reflexd::onnx_import {

// A term, without the program that it was in.
struct SeenTensor {
  Op op = Op::kInput;  // Or kConstant, or kSequence. An absent input is empty.
  Type type = Type::kFloat;
  Shape shape;
  // Of a constant, unless it is large and only other constants come of it.
  std::shared_ptr<const Values> values;

  // Whether both are the same constant, or no constants and of one shape.
  bool Matches(const SeenTensor& other) const;
};

// What a node saw in one step.
struct SeenCall {
  std::vector<SeenTensor> inputs;  // Then those of the nodes within a loop.
  std::vector<SeenTensor> outputs;
  Ints starts, strides;  // Of a Slice, for each axis.
};

struct SurveyedNode {
  const OnnxNode* node = nullptr;
  SeenCall first;
  std::map<int64_t, SeenCall> differing;  // By step. The others are as `first`.

  const SeenCall& at(int64_t step) const {
    const auto found = differing.find(step);
    return found == differing.end() ? first : found->second;
  }
};

struct Survey {
  // In the order in which a trace lowers them, without those within loops.
  std::vector<SurveyedNode> nodes;
  // For each step, the length of each cache before it.
  std::vector<Ints> lengths;
  Ints capacities;  // The greatest length of each cache.
  // The step that follows the last. If the file drops old entries, that is an
  // earlier one. Otherwise it is steps(), which cannot be taken.
  int64_t after_last = 0;
  // Ends the sentence "That is ...", about the greatest capacity.
  std::string bound;

  int64_t steps() const { return std::ssize(lengths); }
};

// Goes on until a cache would have more than `cache_length` entries. If that is
// 0, it also stops where the file or a limit does, instead of refusing.
Survey SurveySteps(const Model& model, const CachePorts& ports,
                   const std::vector<InputShape>& shapes, int64_t cache_length,
                   Budget budget);

// For a trace whose nodes are not those of the survey's first step.
inline constexpr char kOtherBranches[] =
    "an If or a Loop depends on the cache's length; export the policy by "
    "tracing, with one path for all lengths";

}  // namespace reflexd::onnx_import
