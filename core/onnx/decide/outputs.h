#pragma once

#include <set>
#include <string>
#include <vector>

#include "core/onnx/decide/states.h"
#include "core/onnx/trace/trace.h"

namespace reflexd::onnx_import {

struct ChosenOutputs {
  std::vector<NamedTerm> served;
  std::vector<std::pair<std::string, std::string>> metadata;
  std::vector<std::string> notices;

  // What stands in the way of the outputs that should be served.
  std::set<std::string> unknown_operators;
  std::vector<std::string> problems;
  // All of that, as one message.
  std::string Explain() const;
};

// Leaves out what is sampled at random, if there is a deterministic twin to
// serve, and makes metadata of the constants that describe an ML-Agents model.
// An output that the file lists several times is served once.
ChosenOutputs ChooseOutputs(const Model& model,
                            const std::vector<TracedOutput>& outputs);

}  // namespace reflexd::onnx_import
