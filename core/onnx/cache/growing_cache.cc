#include "core/onnx/cache/growing_cache.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "core/graph/metadata.h"
#include "core/onnx/cache/padded_operators.h"

namespace reflexd::onnx_import {
namespace {

bool KeepsItsShapes(const SurveyedNode& node) {
  return std::ranges::all_of(node.differing, [&](const auto& entry) {
    return std::ranges::equal(entry.second.inputs, node.first.inputs, {},
                              &SeenTensor::shape, &SeenTensor::shape) &&
           std::ranges::equal(entry.second.outputs, node.first.outputs, {},
                              &SeenTensor::shape, &SeenTensor::shape);
  });
}

template <typename Test>
bool InEachStep(const SurveyedNode& node, const Test& test) {
  return test(node.first) &&
         std::ranges::all_of(node.differing, [&](const auto& entry) {
           return test(entry.second);
         });
}

bool GivesConstants(const SeenCall& call) {
  return std::ranges::all_of(
      call.outputs, [](const SeenTensor& x) { return x.op == Op::kConstant; });
}

}  // namespace

std::unique_ptr<GrowingCache> GrowingCache::Find(
    const Model& model, OnnxOptions& options, std::vector<InputShape>& shapes,
    Program& program) {
  CachePorts ports = FindCachePorts(model, options, shapes, program.budget());
  if (ports.pairs.empty()) {
    if (options.cache_length == 0) return nullptr;
    Refuse(
        "option cache-length: no cache was found that grows; export its length "
        "as a dynamic axis and pair its ports with the option state, or leave "
        "the option out");
  }
  Survey survey =
      SurveySteps(model, ports, shapes, options.cache_length, program.budget());
  for (size_t i = 0; i < ports.pairs.size(); ++i) {
    const CachePair& pair = ports.pairs[i];
    shapes[pair.input].shape[pair.axis] = survey.capacities[i];
    const std::pair names(model.graph.inputs[pair.input].name,
                          model.graph.outputs[pair.output].name);
    if (std::ranges::count(options.states, names) == 0)
      options.states.push_back(names);
  }
  return std::make_unique<GrowingCache>(model, std::move(ports),
                                        std::move(survey), program);
}

GrowingCache::GrowingCache(const Model& model, CachePorts ports, Survey survey,
                           Program& program)
    : model_(model),
      ports_(std::move(ports)),
      survey_(std::move(survey)),
      p_(program),
      count_(p_.Make({.op = Op::kInput,
                      .type = Type::kInt64,
                      .shape = {1},
                      .numbers = {std::ssize(model.graph.inputs)}})),
      padding_(program, p_.Reshape(count_, {})) {}

std::vector<TracedOutput> GrowingCache::Trace(Refs inputs,
                                              const Interceptor& intercept) {
  for (size_t i = 0; i < ports_.pairs.size(); ++i) {
    const CachePair& pair = ports_.pairs[i];
    int64_t longest = 0;
    for (const Ints& lengths : survey_.lengths)
      longest = std::max(longest, lengths[i]);
    inputs[pair.input] = p_.Slice(inputs[pair.input], pair.axis, 0, longest);
  }
  if (ports_.mask) {
    Ref& mask = inputs[*ports_.mask];
    mask = p_.Expand(p_.Scalar(1, mask->type),
                     {mask->shape[0], survey_.steps() * ports_.new_tokens});
  }
  intercept_ = intercept;
  next_node_ = 0;
  failure_.clear();
  std::vector<TracedOutput> outputs = onnx_import::Trace(
      model_, inputs, p_, std::bind_front(&GrowingCache::LowerNode, this));
  if (!failure_.empty())
    return {outputs.size(), {.problems = {{false, failure_}}}};
  Refs terms;
  for (TracedOutput& output : outputs) {
    if (output.term) terms.push_back(output.term = Resolved(output.term));
  }
  // Only the results of an If pass no lowering.
  if (next_node_ != survey_.nodes.size() ||
      std::ranges::any_of(Reachable(terms),
                          [&](Ref x) { return stand_ins_.contains(x); })) {
    Refuse("%s", kOtherBranches);
  }
  return outputs;
}

// The trace leaves out what depends on a node that fails, and so no longer
// follows the survey. The first failure is then the only one to tell.
Refs GrowingCache::LowerNode(const OnnxNode& node, const Refs& inputs,
                             const NodeLowering& lower) {
  if (within_node_) return LowerPlain(node, inputs, lower);
  if (!failure_.empty()) Refuse("%s", failure_);
  if (next_node_ == survey_.nodes.size() ||
      survey_.nodes[next_node_].node != &node) {
    failure_ = kOtherBranches;
    Refuse("%s", failure_);
  }
  const SurveyedNode& surveyed = survey_.nodes[next_node_++];
  if (!InEachStep(surveyed,
                  [](const SeenCall& call) { return !call.outputs.empty(); })) {
    Refuse("it failed in the survey, where no output needed it");
  }
  const std::string origin = p_.origin();
  within_node_ = true;
  const absl::Cleanup leave = [&] { within_node_ = false; };
  try {
    return LowerSurveyed(surveyed, inputs, lower);
  } catch (const Refusal& refusal) {
    failure_ = absl::StrCat(origin, ": ", refusal.what());
    throw;
  }
}

Refs GrowingCache::LowerSurveyed(const SurveyedNode& node, const Refs& inputs,
                                 const NodeLowering& lower) {
  const bool fixed = KeepsItsShapes(node);
  if (fixed && std::ranges::none_of(
                   inputs, [&](Ref x) { return stand_ins_.contains(x); }))
    return LowerPlain(*node.node, inputs, lower);
  const size_t count = node.first.outputs.size();
  if (InEachStep(node, GivesConstants)) {
    Refs outputs;
    for (size_t i = 0; i < count; ++i)
      outputs.push_back(ConstantOf(StepsOf(node, &SeenCall::outputs, i)));
    return outputs;
  }
  // A slice of one size may still move with the step.
  if (fixed && node.node->op != "Slice")
    return LowerPlain(*node.node, inputs, lower);

  const auto input = [&](size_t i) -> Padded {
    if (inputs[i] == nullptr) return {};
    Padded x = {Resolved(inputs[i]),
                LengthsOf(StepsOf(node, &SeenCall::inputs, i))};
    if (x.term->shape != PaddedShape(x.lengths)) Refuse("%s", kOtherBranches);
    return x;
  };
  GrowingNode growing{node, lower, inputs.size(), input, {}, survey_.steps()};
  for (size_t i = 0; i < count; ++i)
    growing.outputs.push_back(LengthsOf(StepsOf(node, &SeenCall::outputs, i)));
  return LowerPadded(p_, padding_, growing);
}

Refs GrowingCache::LowerPlain(const OnnxNode& node, Refs inputs,
                              const NodeLowering& lower) {
  for (Ref& input : inputs) input = Resolved(input);
  return intercept_ ? intercept_(node, inputs, lower) : lower(inputs);
}

GrowingCache::Steps GrowingCache::StepsOf(
    const SurveyedNode& node, std::vector<SeenTensor> SeenCall::*side,
    size_t index) const {
  Steps steps;
  for (int64_t step = 0; step < survey_.steps(); ++step) {
    const std::vector<SeenTensor>& tensors = node.at(step).*side;
    if (index >= tensors.size()) Refuse("%s", kOtherBranches);
    steps.push_back(&tensors[index]);
  }
  return steps;
}

Ref GrowingCache::ConstantOf(Steps steps) {
  const SeenTensor& first = *steps[0];
  if (std::ranges::all_of(
          steps, [&](const SeenTensor* x) { return x->Matches(first); })) {
    return p_.Constant(first.type, first.shape, first.values);
  }
  // No port and no other stand-in has three numbers.
  const Ref stand_in = p_.Make({.op = Op::kInput,
                                .type = first.type,
                                .numbers = {-1, -1, std::ssize(stand_ins_)}});
  stand_ins_[stand_in] = std::move(steps);
  return stand_in;
}

Ref GrowingCache::Resolved(Ref term) {
  const auto stand_in = stand_ins_.find(term);
  if (stand_in == stand_ins_.end()) return term;
  Ref& resolved = resolved_[term];
  if (resolved == nullptr) resolved = padding_.Constant(stand_in->second);
  return resolved;
}

void GrowingCache::CompletePorts(std::vector<NamedTerm>& inputs,
                                 std::vector<InputShape>& shapes,
                                 std::vector<NamedTerm>& outputs) {
  if (ports_.mask) {
    inputs.erase(inputs.begin() + static_cast<int64_t>(*ports_.mask));
    shapes.erase(shapes.begin() + static_cast<int64_t>(*ports_.mask));
  }
  std::string name = "cache_steps";
  while (std::ranges::count(inputs, name, &NamedTerm::name) > 0) name += '_';
  // A count that is past this table fails its row, on every device.
  p_.set_origin("the count of steps");
  const Ref successors = p_.Integers({survey_.steps()}, [&](int64_t step) {
    return step + 1 < survey_.steps() ? step + 1 : survey_.after_last;
  });
  inputs.push_back({name, count_, 0});
  shapes.push_back({count_->shape});
  outputs.push_back({name, p_.Gather(successors, count_, 0), 0});
}

void GrowingCache::Explain(const std::vector<NamedTerm>& inputs,
                           States& states) const {
  for (StatePair& state : states.pairs) {
    for (const CachePair& pair : ports_.pairs) {
      if (model_.graph.inputs[pair.input].name != inputs[state.input].name)
        continue;
      state.reason = pair.reason;
      state.served = false;
    }
  }
  const int64_t length = std::ranges::max(survey_.capacities);
  states.notices.push_back(
      ends() ? absl::StrFormat(
                   "The cache grows with each step, and a session holds up to "
                   "%d entries of it. After %d steps, a session is refused "
                   "until it is reset. That length is %s.",
                   length, survey_.steps(), survey_.bound)
             : absl::StrFormat(
                   "The cache grows to %d entries, and the file then drops old "
                   "ones, so a session may take any number of steps.",
                   length));
  if (ports_.mask) {
    states.notices.emplace_back(
        "Input 'attention_mask' is left out. It is 1 for each token of the "
        "session, since each session runs by itself and needs no padding.");
  }
}

std::map<std::string, std::string> GrowingCache::Metadata() const {
  std::map<std::string, std::string> entries = {
      {kCacheLengthKey, absl::StrCat(std::ranges::max(survey_.capacities))}};
  if (ends()) entries[kCacheStepsKey] = absl::StrCat(survey_.steps());
  return entries;
}

}  // namespace reflexd::onnx_import
