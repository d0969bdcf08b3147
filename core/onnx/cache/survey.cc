#include "core/onnx/cache/survey.h"

#include <algorithm>
#include <bit>
#include <set>

#include "core/base/text.h"
#include "core/graph/builder.h"
#include "core/onnx/decide/outputs.h"

namespace reflexd::onnx_import {
namespace {

constexpr int64_t kDefaultCacheLength = 1024;
// Of what is noted about the steps after the first.
constexpr int64_t kMaxSurveyBytes = int64_t{128} << 20;
// Constants up to this size are noted, whatever reads them.
constexpr int64_t kAlwaysNoted = 64;
constexpr int64_t kWorkPerNode = 128;

std::vector<SeenTensor> See(const Refs& terms) {
  std::vector<SeenTensor> seen;
  for (const Ref term : terms) {
    if (term == nullptr) {
      seen.emplace_back();
      continue;
    }
    const bool plain = !term->constant() && term->op != Op::kSequence;
    seen.push_back(
        {plain ? Op::kInput : term->op, term->type, term->shape, term->values});
  }
  return seen;
}

bool HasSequence(const std::vector<SeenTensor>& tensors) {
  return std::ranges::count(tensors, Op::kSequence, &SeenTensor::op) > 0;
}

// Traces one step, and adds what its nodes see to `nodes`.
class StepObserver {
 public:
  StepObserver(Program& program, std::vector<SurveyedNode>& nodes, int64_t step)
      : p_(program), nodes_(nodes), step_(step) {}

  Refs Run(const Model& model, const Refs& inputs) {
    const std::vector<TracedOutput> traced = Trace(
        model, inputs, p_, std::bind_front(&StepObserver::LowerNode, this));
    const ChosenOutputs chosen = ChooseOutputs(model, traced);
    if (diverged_ && !failed_) Refuse("%s", kOtherBranches);
    if (!chosen.problems.empty() || !chosen.unknown_operators.empty())
      Refuse("%s", chosen.Explain());
    if (diverged_ || next_ != nodes_.size()) Refuse("%s", kOtherBranches);
    Refs outputs;
    for (const TracedOutput& output : traced) outputs.push_back(output.term);
    NoteRead(outputs);
    return outputs;
  }

  // Forgets the constants that no layer will read. Returns the size of the
  // rest.
  int64_t Trim() {
    int64_t bytes = 0;
    std::set<const Values*> counted;
    for (SeenCall* call : differing_) {
      for (SeenTensor& input : call->inputs) input.values = nullptr;
      constexpr size_t kBytesPerTensor = 2 * sizeof(SeenTensor);
      bytes += static_cast<int64_t>(
          (call->inputs.size() + call->outputs.size()) * kBytesPerTensor);
      for (SeenTensor& output : call->outputs) {
        const Values* values = output.values.get();
        if (values == nullptr) continue;
        if (ElementCount(output.shape) > kAlwaysNoted &&
            !read_.contains(values)) {
          output.values = nullptr;
        } else if (counted.insert(values).second) {
          bytes +=
              std::ssize(values->floats) * 4 + std::ssize(values->ints) * 8;
        }
      }
    }
    return bytes;
  }

 private:
  Ref Unknown(Type type, const Shape& shape) {
    return p_.Make({.op = Op::kInput,
                    .type = type,
                    .shape = shape,
                    .numbers = {--unknowns_}});
  }

  void NoteRead(const Refs& terms) {
    for (const Ref term : terms) {
      if (term != nullptr && term->constant()) read_.insert(term->values.get());
    }
  }

  Refs LowerNode(const OnnxNode& node, const Refs& inputs,
                 const NodeLowering& lower) {
    p_.budget().SpendWork(kWorkPerNode);
    std::vector<SeenTensor> seen = See(inputs);
    if (outer_ != nullptr) {
      outer_->inputs.insert(outer_->inputs.end(), seen.begin(), seen.end());
      NoteRead(inputs);
      return lower(inputs);
    }
    if (step_ == 0) nodes_.push_back({&node});
    diverged_ |= next_ >= nodes_.size() || nodes_[next_].node != &node;
    if (diverged_) return lower(inputs);
    SurveyedNode& surveyed = nodes_[next_++];
    Refs outputs;
    if (step_ > 0 && Repeats(surveyed, seen)) {
      outputs = Repeated(surveyed.first);
    } else {
      SeenCall& call = step_ == 0 ? surveyed.first : surveyed.differing[step_];
      if (step_ > 0) differing_.push_back(&call);
      call.inputs = std::move(seen);
      outputs = LowerNoting(call, node, inputs, lower);
      call.outputs = See(outputs);
      if (node.op == "Slice") NoteSlices(call, inputs, lower);
    }
    if (std::ranges::any_of(
            outputs, [](Ref x) { return !x->constant() || x->size() == 0; })) {
      NoteRead(inputs);
    }
    return outputs;
  }

  Refs LowerNoting(SeenCall& call, const OnnxNode& node, const Refs& inputs,
                   const NodeLowering& lower) try {
    outer_ = &call;
    Refs outputs = lower(node.op == "MatMul" ? WithOneSummand(inputs) : inputs);
    outer_ = nullptr;
    return outputs;
  } catch (const Refusal&) {
    outer_ = nullptr;
    failed_ = true;
    throw;
  }

  // No term stands for a product over an empty cache, but its shape is that of
  // a product over one entry.
  Refs WithOneSummand(Refs factors) {
    if (factors.size() != 2 || std::ranges::any_of(factors, [](Ref x) {
          return x == nullptr || x->rank() == 0;
        })) {
      return factors;
    }
    Shape a = factors[0]->shape;
    Shape b = factors[1]->shape;
    int64_t& depth = b[std::max<int64_t>(0, std::ssize(b) - 2)];
    if (a.back() != 0 || depth != 0) return factors;
    a.back() = depth = 1;
    return {Unknown(factors[0]->type, a), Unknown(factors[1]->type, b)};
  }

  // Most nodes see the same in each step. Lowering them again would rearrange
  // their weights each time.
  static bool Repeats(const SurveyedNode& surveyed,
                      const std::vector<SeenTensor>& inputs) {
    const SeenCall& first = surveyed.first;
    return !first.outputs.empty() && !HasSequence(inputs) &&
           !HasSequence(first.outputs) &&
           std::ranges::none_of(surveyed.node->attributes,
                                [](const auto& entry) {
                                  return entry.second.graph != nullptr;
                                }) &&
           std::ranges::equal(inputs, first.inputs, &SeenTensor::Matches);
  }

  Refs Repeated(const SeenCall& call) {
    Refs outputs;
    for (const auto& [op, type, shape, values] : call.outputs) {
      outputs.push_back(op == Op::kConstant ? p_.Constant(type, shape, values)
                                            : Unknown(type, shape));
    }
    return outputs;
  }

  void NoteSlices(SeenCall& call, Refs inputs, const NodeLowering& lower) {
    const Ref x = inputs[0] = Unknown(inputs[0]->type, inputs[0]->shape);
    call.starts.assign(x->rank(), 0);
    call.strides.assign(x->rank(), 1);
    for (Ref cut = lower(inputs)[0]; cut->op == Op::kSlice;
         cut = cut->inputs[0]) {
      call.starts[cut->axes[0]] = cut->numbers[0];
      call.strides[cut->axes[0]] = cut->numbers[1];
    }
  }

  Program& p_;
  std::vector<SurveyedNode>& nodes_;
  const int64_t step_;
  size_t next_ = 0;  // In `nodes_`.
  bool diverged_ = false;
  bool failed_ = false;
  SeenCall* outer_ = nullptr;  // The loop whose body is being traced.
  int64_t unknowns_ = 0;
  std::vector<SeenCall*> differing_;
  std::set<const Values*> read_;  // By nodes whose results are not constant.
};

class Surveyor {
 public:
  Surveyor(const Model& model, const CachePorts& ports,
           const std::vector<InputShape>& shapes, int64_t cache_length,
           Budget budget)
      : model_(model),
        ports_(ports),
        shapes_(shapes),
        given_(cache_length > 0),
        limit_(given_ ? cache_length : kDefaultCacheLength),
        budget_(budget) {}

  Survey Run() && {
    Ints lengths(ports_.pairs.size());
    survey_.capacities = lengths;
    survey_.bound = given_ ? "what the option cache-length says"
                           : "the default of the option cache-length";
    std::map<Ints, int64_t> steps;  // By their lengths.
    // The mask goes on growing, even if the caches do not.
    while (ports_.mask || steps.emplace(lengths, survey_.steps()).second) {
      const std::optional<Ints> next = TryStep(lengths);
      if (!next) {
        survey_.after_last = survey_.steps();
        for (SurveyedNode& node : survey_.nodes)
          node.differing.erase(survey_.steps());
        return std::move(survey_);
      }
      survey_.lengths.push_back(std::exchange(lengths, *next));
    }
    survey_.after_last = steps.at(lengths);
    return std::move(survey_);
  }

 private:
  // The lengths after a step, or nothing if a session cannot take it.
  std::optional<Ints> TryStep(const Ints& lengths) {
    const int64_t longest = std::ranges::max(lengths);
    const int64_t step = survey_.steps();
    try {
      const Ints next = Step(lengths);
      if (step == 0) growth_ = std::ranges::max(next);
      if (std::ranges::max(next) > limit_ || step == kMaxCacheLength ||
          (ports_.mask && (step + 1) * ports_.new_tokens > limit_)) {
        if (step > 0) return std::nullopt;
        Refuse("one step makes %d entries; raise the option cache-length",
               growth_);
      }
      Reserve(next);
      return next;
    } catch (const Refusal& refusal) {
      if (step > 0 && longest + growth_ > limit_) return std::nullopt;
      if (step < 2) {
        Refuse("at a cache length of %d, %s", longest, refusal.what());
      }
      if (given_) {
        Refuse("option cache-length: it can be at most %d, since after that %s",
               longest, refusal.what());
      }
      survey_.bound = absl::StrFormat("the most possible, since after that %s",
                                      refusal.what());
      return std::nullopt;
    }
  }

  Ints Step(const Ints& lengths) {
    const int64_t step = survey_.steps();
    const Budget before = budget_;
    Program program(budget_, model_.has_doubles);
    const Refs inputs =
        ports_.MakeInputs(program, model_, shapes_, lengths, step);
    StepObserver observer(program, survey_.nodes, step);
    const Refs outputs = observer.Run(model_, inputs);
    budget_.ReturnBytesSince(before);
    bytes_ += observer.Trim();
    if (bytes_ > kMaxSurveyBytes) {
      Refuse("its masks and positions need more than the limit of %s",
             FormatBytes(kMaxSurveyBytes));
    }
    if (step == 0) first_outputs_ = See(outputs);
    for (size_t i = 0; i < outputs.size(); ++i) CheckResult(i, outputs[i]);
    Ints next;
    for (const CachePair& pair : ports_.pairs) {
      next.push_back(
          PresentLength(pair, inputs[pair.input], outputs[pair.output]));
    }
    if (step == 0 && ports_.mask && next[0] != ports_.new_tokens) {
      Refuse(
          "input 'attention_mask' has no known length, since a step takes %d "
          "tokens and caches %d; export the policy without that input",
          ports_.new_tokens, next[0]);
    }
    return next;
  }

  void CheckResult(size_t index, Ref output) const {
    const std::string& name = model_.graph.outputs[index].name;
    const Shape& first = first_outputs_[index].shape;
    if (output == nullptr || output->shape == first ||
        std::ranges::any_of(ports_.pairs, [&](const CachePair& pair) {
          return model_.graph.outputs[pair.output].name == name;
        })) {
      return;
    }
    Refuse("output %s has shape %s in place of %s%s", Quote(name),
           ShapeText(output->shape), ShapeText(first),
           survey_.steps() > 1
               ? ""
               : ", and a port has one shape; export only its newest entries, "
                 "or pair it with its input by the option state");
  }

  int64_t PresentLength(const CachePair& pair, Ref past, Ref present) const {
    Shape shape = past->shape;
    if (present != nullptr && present->rank() == past->rank())
      shape[pair.axis] = present->shape[pair.axis];
    if (present == nullptr || present->shape != shape ||
        present->type != past->type || present->size() == 0) {
      Refuse(
          "output %s must have entries, and differ from input %s only in their "
          "number; if the two are no cache, give the option not-state",
          Quote(model_.graph.outputs[pair.output].name),
          Quote(model_.graph.inputs[pair.input].name));
    }
    return shape[pair.axis];
  }

  void Reserve(const Ints& lengths) {
    Ints capacities = survey_.capacities;
    int64_t size = 1;  // The count of steps.
    for (size_t i = 0; i < lengths.size(); ++i) {
      capacities[i] = std::max(capacities[i], lengths[i]);
      size +=
          capacities[i] * ElementCount(shapes_[ports_.pairs[i].input].shape);
    }
    // Any other input may turn out to be state too.
    constexpr int64_t kLikelyState = kMaxStateSize / 64;
    for (size_t i = 0; i < shapes_.size() && !given_; ++i) {
      const int64_t other = ElementCount(shapes_[i].shape);
      if (other <= kLikelyState) size += other;
    }
    if (size > kMaxStateSize) {
      Refuse("a session's state would pass the limit of %d values",
             kMaxStateSize);
    }
    survey_.capacities = std::move(capacities);
  }

  const Model& model_;
  const CachePorts& ports_;
  const std::vector<InputShape>& shapes_;
  const bool given_;
  const int64_t limit_;
  Budget budget_;
  Survey survey_;
  std::vector<SeenTensor> first_outputs_;
  int64_t growth_ = 0;  // In the first step.
  int64_t bytes_ = 0;
};

}  // namespace

bool SeenTensor::Matches(const SeenTensor& other) const {
  if (op != other.op || type != other.type || shape != other.shape)
    return false;
  if (op != Op::kConstant) return true;
  if (values == nullptr || other.values == nullptr) return false;
  const auto bits = [](float x) { return std::bit_cast<int32_t>(x); };
  return values == other.values ||
         (values->ints == other.values->ints &&
          std::ranges::equal(values->floats, other.values->floats, {}, bits,
                             bits));
}

Survey SurveySteps(const Model& model, const CachePorts& ports,
                   const std::vector<InputShape>& shapes, int64_t cache_length,
                   Budget budget) {
  return Surveyor(model, ports, shapes, cache_length, budget).Run();
}

}  // namespace reflexd::onnx_import
