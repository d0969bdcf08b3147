#pragma once

// Serves a cache that grows with each step as state of one shape: a buffer for
// each of its ports, and the count of the session's steps.

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/onnx/cache/padding.h"
#include "core/onnx/decide/states.h"
#include "core/onnx/trace/trace.h"

namespace reflexd::onnx_import {

// Borrows the model and the program.
class GrowingCache {
 public:
  // Null if the file has no such cache. Otherwise it gives `shapes` those of
  // the buffers, and adds their pairs to `options`.
  static std::unique_ptr<GrowingCache> Find(const Model& model,
                                            OnnxOptions& options,
                                            std::vector<InputShape>& shapes,
                                            Program& program);

  GrowingCache(const Model& model, CachePorts ports, Survey survey,
               Program& program);

  // As the function Trace, with buffers for the caches' inputs and outputs.
  // `intercept` gets the nodes that are the same in each step.
  std::vector<TracedOutput> Trace(Refs inputs, const Interceptor& intercept);

  // Adds the count as the last pair, which the file does not list, and takes
  // away the input for a mask. `shapes` are those of `inputs`.
  void CompletePorts(std::vector<NamedTerm>& inputs,
                     std::vector<InputShape>& shapes,
                     std::vector<NamedTerm>& outputs);

  // Says why the caches were paired, and what a session can hold.
  void Explain(const std::vector<NamedTerm>& inputs, States& states) const;

  std::map<std::string, std::string> Metadata() const;

 private:
  using Steps = std::vector<const SeenTensor*>;

  Refs LowerNode(const OnnxNode& node, const Refs& inputs,
                 const NodeLowering& lower);
  Refs LowerSurveyed(const SurveyedNode& node, const Refs& inputs,
                     const NodeLowering& lower);
  Refs LowerPlain(const OnnxNode& node, Refs inputs, const NodeLowering& lower);
  // One of a node's inputs or outputs, in each step.
  Steps StepsOf(const SurveyedNode& node,
                std::vector<SeenTensor> SeenCall::*side, size_t index) const;
  // The constant, or if the steps differ, a stand-in for it. Most of those only
  // lead to other constants, and need no table.
  Ref ConstantOf(Steps steps);
  // `term`, or if it is a stand-in, the look-up of the step's constant.
  Ref Resolved(Ref term);
  bool ends() const { return survey_.after_last == survey_.steps(); }

  const Model& model_;
  const CachePorts ports_;
  const Survey survey_;
  Program& p_;
  const Ref count_;
  Padding padding_;
  std::map<Ref, Steps> stand_ins_;
  std::map<Ref, Ref> resolved_;
  // Of the trace that is running.
  Interceptor intercept_;
  size_t next_node_ = 0;
  bool within_node_ = false;
  std::string failure_;
};

}  // namespace reflexd::onnx_import
