#include "core/onnx/decide/lost_memory.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <set>

#include "core/onnx/decide/ports.h"

namespace reflexd::onnx_import {
namespace {

// Of RNN, GRU and LSTM. An LSTM's c comes next.
constexpr size_t kInitialStateInput = 5;
// For the rounding that differs between PyTorch and the import.
constexpr float kTrialTolerance = 1e-5F;

// ONNX Runtime's quantized LSTM has its state in the same places.
bool IsRecurrent(const OnnxNode& node) {
  return node.op == "RNN" || node.op == "GRU" || node.op.ends_with("LSTM");
}

bool Overwrites(const OnnxNode& node) {
  const auto reduction = node.attributes.find("reduction");
  return node.op.starts_with("Scatter") &&
         (reduction == node.attributes.end() ||
          std::ranges::count(reduction->second.texts, "none") > 0);
}

bool IsFloatConstant(Ref term) {
  return term != nullptr && term->constant() && term->type == Type::kFloat &&
         term->size() > 0;
}

bool IsStackedFrame(Ref frame, int64_t axis) {
  return frame->shape[axis] == 1 && axis < frame->rank() - 1;
}

struct FramePlace {
  int64_t axis = 0;
  int64_t start = 0;
  int64_t count = 0;
};

// Where the ones among a constant's zeros are, if they fill one slice of it.
std::optional<FramePlace> FindFrame(Program& p, Ref places) {
  const std::vector<float>& all = places->values->floats;
  const int64_t ones = std::ranges::count(all, 1);
  const int64_t first = std::ranges::find(all, 1) - all.begin();
  if (ones == 0 || ones == places->size()) return std::nullopt;
  const Ints strides = Strides(places->shape);
  for (int64_t axis = 0; axis < places->rank(); ++axis) {
    const int64_t length = places->shape[axis];
    const int64_t start = first / strides[axis] % length;
    const int64_t count = ones / (places->size() / length);
    if (count == 0 || start + count > length) continue;
    const Ref slice = p.Slice(places, axis, start, count);
    if (slice->size() == ones &&
        std::ranges::count(slice->values->floats, 1) == ones) {
      return FramePlace{axis, start, count};
    }
  }
  return std::nullopt;
}

// Whether `joined` adds one frame of the inputs to several constant ones. A
// vector with a constant after it is more likely padded, and is left alone.
bool JoinsFrameToConstants(Ref joined, size_t constant) {
  const Ref old = joined->inputs[constant];
  const Ref frame = joined->inputs[1 - constant];
  return IsFloatConstant(old) && !frame->learned && frame->random == nullptr &&
         frame->turn == nullptr && frame->size() > 1 &&
         old->size() >= 2 * frame->size() &&
         old->shape[joined->axes[0]] % frame->shape[joined->axes[0]] == 0 &&
         (IsStackedFrame(frame, joined->axes[0]) || constant == 0);
}

// How a model goes on with the new states of its cells.
class Continuations {
 public:
  Continuations(const Refs& terms, const std::vector<RecurrentCell>& cells) {
    for (const Ref term : terms) {
      if (term->op == Op::kBinary) {
        for (const Ref x : term->inputs) in_arithmetic_.insert(Unreshaped(x));
      } else if (term->op == Op::kDense || term->op == Op::kConvolution) {
        weights_.insert(term->inputs[1]);
      }
    }
    for (const RecurrentCell& cell : cells) {
      if (cell.previous != nullptr) AddStart(cell.previous);
    }
  }

  void AddStart(Ref start) {
    for (const Ref source : StateSources(start)) {
      starts_.insert(source->op == Op::kCarry ? source->inputs[0] : source);
    }
  }

  // Whether a later step starts from `next`. A cell that is unrolled over a
  // window has no memory to lose.
  bool IsContinued(Ref next) const { return starts_.contains(next); }
  bool IsContinued(const RecurrentCell& cell) const {
    if (cell.kind != RecurrentCell::Kind::kElman) return IsContinued(cell.next);
    return std::ranges::any_of(
        cell.weights, [&](Ref weights) { return weights_.count(weights) > 1; });
  }

  // A leaky cell's state is what that arithmetic gives, not its activation.
  bool GoesIntoArithmetic(Ref term) const {
    return in_arithmetic_.contains(term);
  }

 private:
  std::set<Ref> starts_;
  std::set<Ref> in_arithmetic_;
  std::multiset<Ref> weights_;
};

}  // namespace

bool IsAllZero(Ref constant) {
  return std::ranges::count(constant->values->floats, 0) == constant->size();
}

void CheckMayCarry(const std::vector<LostState>& lost,
                   const OnnxOptions& options) {
  if (lost.empty()) return;
  const auto opaque = std::ranges::find(lost, nullptr, &LostState::input);
  if (opaque == lost.end() && options.hidden_state == "carry") return;
  Refuse(
      "%s takes one step from a constant state, and the file does not pass the "
      "new state on, as when a module that keeps its memory in buffers is "
      "exported; %s, or choose --hidden-state reset to start every step from "
      "the constant (in an upload or --model-option, the option hidden-state)",
      (opaque == lost.end() ? lost[0] : *opaque).origin,
      opaque == lost.end()
          ? "choose --hidden-state carry to keep that state for each session"
          : "the export has left too little of the cell or buffer for "
            "--hidden-state "
            "carry, so export its state as inputs and outputs");
}

bool IsBareRecurrentNode(const Model& model) {
  const Body& graph = model.graph;
  const auto computes = [](const OnnxNode& node) {
    return node.op != "Constant";
  };
  if (std::ranges::count_if(graph.nodes, computes) != 1) return false;
  const OnnxNode& node = *std::ranges::find_if(graph.nodes, computes);
  return IsRecurrent(node) && node.outputs.size() > 1 &&
         std::ranges::count(graph.outputs, node.outputs[1],
                            &DeclaredPort::name) > 0;
}

Refs LostMemory::LowerNode(const OnnxNode& node, Refs inputs,
                           const NodeLowering& lower) {
  if (IsRecurrent(node)) return LowerRecurrent(std::move(inputs), lower);
  if (node.op == "Concat") return LowerConcat(inputs, lower);
  if (Overwrites(node) && inputs.size() == 3)
    return LowerScatter(inputs, lower);
  if (node.op == "ConstantOfShape") {
    Refs results = lower(inputs);
    paddings_.insert(results[0]);
    return results;
  }
  const bool product =
      node.op == "Gemm" || node.op == "MatMul" || node.op == "Einsum";
  if (hold_products_ && product && inputs.size() >= 2 &&
      IsFloatConstant(inputs[0]) && IsFloatConstant(inputs[1])) {
    // Equinox has the weights first.
    Ref& state = inputs[Squeezed(inputs[1]->shape).size() == 1 ? 1 : 0];
    state = StandIn(state);
  }
  return lower(inputs);
}

Refs LostMemory::LowerRecurrent(Refs inputs, const NodeLowering& lower) {
  Refs results = lower(inputs);
  const size_t states = results.size() - 1;
  if (states == 0) return results;
  const bool one_step = results[0]->size() == results[1]->size();
  inputs.resize(std::max(inputs.size(), kInitialStateInput + states));
  if (one_step && !results[0]->constant()) {
    for (size_t i = 0; i < states; ++i) {
      Ref& start = inputs[kInitialStateInput + i];
      if (start == nullptr) start = p_.Expand(p_.Scalar(0), results[1]->shape);
      if (start->constant()) start = StandIn(start);
    }
    results = lower(inputs);
  }
  for (size_t i = 0; i < states; ++i) {
    const Ref start = inputs[kInitialStateInput + i];
    if (start != nullptr) steps_.push_back({start, results[1 + i], one_step});
  }
  return results;
}

Refs LostMemory::LowerConcat(const Refs& inputs, const NodeLowering& lower) {
  const Ref joined = lower(inputs)[0];
  const bool pads =
      std::ranges::any_of(inputs, [&](Ref x) { return paddings_.contains(x); });
  return {joined->inputs == inputs && !pads ? NoteJoinedFrame(joined) : joined};
}

Ref LostMemory::NoteJoinedFrame(Ref joined) {
  if (joined->op != Op::kConcat || joined->inputs.size() != 2) return joined;
  Refs parts = joined->inputs;
  const size_t old = parts[0]->constant() ? 0 : 1;
  if (!JoinsFrameToConstants(joined, old)) return joined;
  const Ref first = parts[old];
  const int64_t axis = joined->axes[0];
  parts[old] = StandIn(first);
  joined = p_.Concat(parts, axis);
  const int64_t dropped = old == 0 ? parts[1]->shape[axis] : 0;
  histories_.push_back({joined->origin, parts[old],
                        p_.Slice(joined, axis, dropped, first->shape[axis]),
                        first});
  return joined;
}

Refs LostMemory::LowerScatter(const Refs& inputs, const NodeLowering& lower) {
  const Ref result = lower(inputs)[0];
  const Ref target = inputs[0];
  const Ref updates = inputs[2];
  if (updates->constant()) return {result};
  // A tensor that is filled frame by frame keeps nothing from the step before.
  if (!written_histories_.empty()) {
    for (const Ref source : StateSources(target)) {
      if (written_histories_.erase(source) == 0) continue;
      std::erase_if(histories_, [&](const LostState& history) {
        return history.input == source;
      });
    }
  }
  if (!inputs[1]->constant() || updates->learned || updates->turn != nullptr)
    return {result};
  WrittenConstant written;
  if (written_.contains(target)) {
    written = written_.at(target);
  } else if (IsFloatConstant(target) && !paddings_.contains(target)) {
    written = {target, p_.Expand(p_.Scalar(0), target->shape)};
  } else {
    return {result};
  }
  written.places = lower(
      {written.places, inputs[1], p_.Expand(p_.Scalar(1), updates->shape)})[0];
  if (!written.places->constant()) return {result};
  written_[result] = written;
  return {NoteWrittenFrame(result, written)};
}

Ref LostMemory::NoteWrittenFrame(Ref result, const WrittenConstant& written) {
  const std::optional<FramePlace> place = FindFrame(p_, written.places);
  if (!place) return result;
  const auto [axis, start, count] = *place;
  const int64_t after = result->shape[axis] - start - count;
  Refs parts = {p_.Slice(written.constant, axis, 0, start),
                p_.Slice(result, axis, start, count),
                p_.Slice(written.constant, axis, start + count, after)};
  const size_t known = histories_.size();
  if (start > 0 && after > 0 && IsStackedFrame(parts[1], axis) &&
      parts[1]->size() > 1) {
    // The file does not show how a ring buffer's place moves on.
    parts[0] = StandIn(parts[0]);
    histories_.push_back({result->origin, parts[0]});
  }
  const Ref joined = NoteJoinedFrame(p_.Concat(parts, axis));
  if (histories_.size() == known) return result;
  written_histories_.insert(histories_.back().input);
  return joined;
}

Ref LostMemory::StandIn(Ref constant) {
  // No port has a negative index, and the two kinds of trace share no term.
  const Ref stand_in = p_.Make(
      {.op = Op::kInput,
       .shape = constant->shape,
       .numbers = {-1 - std::ssize(constants_), int64_t{hold_products_}}});
  constants_[stand_in] = constant;
  return stand_in;
}

Ref LostMemory::ConstantOf(Ref term) const {
  if (const auto found = constants_.find(term); found != constants_.end()) {
    return found->second;
  }
  return IsFloatConstant(term) ? term : nullptr;
}

std::vector<LostState> LostMemory::Find(const Refs& outputs) {
  const Refs terms = Reachable(outputs);
  const std::set<Ref> needed(terms.begin(), terms.end());
  const std::vector<RecurrentCell> cells = FindCells(outputs);
  Continuations model(terms, cells);
  for (const Step& step : steps_) model.AddStart(step.start);

  std::set<Ref>
      of_nodes;  // New states, as the cells within the nodes have them.
  for (const Step& step : steps_) {
    bool continued = false;
    for (const Ref source : StateSources(step.next)) {
      if (source->op != Op::kCarry) continue;
      of_nodes.insert(source->inputs[0]);
      continued |= model.IsContinued(source->inputs[0]);
    }
    if (!step.single || continued) continue;
    if (constants_.contains(step.start) && needed.contains(step.start)) {
      lost_.push_back({step.next->origin, step.start, step.next,
                       constants_.at(step.start)});
    } else if (StateSources(step.start).empty() &&
               needed.contains(Unreshaped(step.start))) {
      lost_.push_back({step.next->origin});  // A constant behind a mask.
    }
  }

  for (const RecurrentCell& cell : cells) {
    if (of_nodes.contains(cell.next)) continue;
    const std::vector<Operand> held = ConstantsLikeHidden(cell);
    // A cell's h beside its input can look like a history.
    std::erase_if(histories_, [&](const LostState& history) {
      return std::ranges::count(held, history.input, &Operand::term) > 0;
    });
    if (model.IsContinued(cell)) continue;
    if (cell.kind != RecurrentCell::Kind::kElman) {
      AddGated(cell, held);
    } else if (!held.empty() && held.size() < cell.weighted.size()) {
      AddState(cell, held,
               model.GoesIntoArithmetic(cell.next) ? nullptr : cell.next);
    }
  }
  for (const LostState& history : histories_) {
    if (!needed.contains(history.input)) continue;
    lost_.push_back(history.next != nullptr ? history
                                            : LostState{history.origin});
  }
  UndoTrialStep();
  return lost_;
}

// An export runs the module once on an example, before it reads the buffers.
// If the constants are just what that makes of zeros, the module started there.
void LostMemory::UndoTrialStep() {
  if (std::ranges::count(lost_, nullptr, &LostState::input) > 0) return;
  if (std::ranges::all_of(lost_, IsAllZero, &LostState::first)) return;
  if (!FollowsTrialStep(0) && !FollowsTrialStep(1)) return;
  for (LostState& state : lost_) {
    state.first = p_.Expand(p_.Scalar(0), state.first->shape);
  }
}

bool LostMemory::FollowsTrialStep(float example) const try {
  Budget budget = p_.budget();
  Program scratch(budget);
  const auto filled = [&](Ref like, float value) {
    return scratch.Expand(scratch.Scalar(value, like->type), like->shape);
  };
  Refs nexts;
  std::map<Ref, Ref> values = constants_;
  for (const LostState& state : lost_) {
    nexts.push_back(state.next);
    values[state.input] = filled(state.input, 0);
  }
  for (const Ref term : Reachable(nexts)) {
    if (term->op == Op::kInput) values.try_emplace(term, filled(term, example));
  }
  nexts = Recompute(scratch, nexts, std::move(values));
  for (size_t i = 0; i < nexts.size(); ++i) {
    if (!nexts[i]->constant() ||
        !std::ranges::equal(nexts[i]->values->floats,
                            lost_[i].first->values->floats,
                            [](float a, float b) {
                              return std::abs(a - b) <= kTrialTolerance;
                            })) {
      return false;
    }
  }
  return true;
} catch (const Refusal&) {
  return false;  // The step is too large to compute as a constant.
}

std::vector<Operand> LostMemory::ConstantsLikeHidden(
    const RecurrentCell& cell) const {
  std::vector<Operand> held = cell.weighted;
  std::erase_if(held, [&](Operand operand) {
    return ConstantOf(operand.term()) == nullptr ||
           operand.term()->size() != cell.next->size();
  });
  return held;
}

// With no constant under its weights, the exporter has folded them away.
void LostMemory::AddGated(const RecurrentCell& cell,
                          std::vector<Operand> held) {
  if (!StateSources(cell.previous).empty()) return;
  if (cell.kind == RecurrentCell::Kind::kLstm) {
    AddState(cell, held, cell.hidden);
    AddState(cell, cell.kept, cell.next);
  } else if (!held.empty()) {
    held.insert(held.end(), cell.kept.begin(), cell.kept.end());
    AddState(cell, held, cell.next);
  } else if (cell.has_reset_gate) {
    AddState(cell, {}, nullptr);
  }
}

// It can be carried if `next` is known and all `operands` are one constant.
void LostMemory::AddState(const RecurrentCell& cell,
                          const std::vector<Operand>& operands, Ref next) {
  LostState& state = lost_.emplace_back(LostState{cell.next->origin});
  if (next == nullptr || operands.empty()) return;
  const Ref first = ConstantOf(operands[0].term());
  for (const Operand& operand : operands) {
    const Ref constant = ConstantOf(operand.term());
    if (constant == nullptr || replaced_.contains(operand) ||
        constant->values->floats != first->values->floats) {
      return;
    }
  }
  state.first = p_.Reshape(first, next->shape);
  state.input = StandIn(state.first);
  state.next = next;
  for (const Operand& operand : operands) replaced_[operand] = state.input;
}

Refs LostMemory::Reconnect(const Refs& terms) {
  std::map<Ref, Ref> values = constants_;
  for (const LostState& state : lost_) values[state.input] = state.input;
  return Recompute(p_, terms, std::move(values));
}

Refs LostMemory::Recompute(Program& p, const Refs& terms,
                           std::map<Ref, Ref> fresh) const {
  for (const Ref term : Reachable(terms)) {
    if (term->inputs.empty()) {
      fresh.try_emplace(term, term);
      continue;
    }
    p.set_origin(term->origin);
    Recipe recipe = *term;
    for (size_t i = 0; i < recipe.inputs.size(); ++i) {
      Ref& input = recipe.inputs[i];
      const auto state = replaced_.find({term, i});
      input = state == replaced_.end()
                  ? fresh.at(input)
                  : p.Reshape(fresh.at(state->second), input->shape);
    }
    const Ref x = recipe.inputs[0];
    const bool copies =
        term->op == Op::kReshape || (term->op == Op::kCarry && x->constant());
    fresh[term] =
        copies ? p.Reshape(x, term->shape) : p.Make(std::move(recipe));
  }
  Refs results;
  for (const Ref term : terms) results.push_back(fresh.at(term));
  return results;
}

// Each layer of a stack starts from the next slice of the input.
Ref LostMemory::NextValueOf(Ref input) {
  Refs parts;
  int64_t size = 0;
  for (const Step& step : steps_) {
    const Ref start = Unreshaped(step.start);
    const bool is_next_slice =
        start->op == Op::kSlice && start->inputs[0] == input &&
        start->axes[0] == 0 && start->numbers[1] == 1 &&
        start->numbers[0] * Strides(input->shape)[0] == size;
    if (start != input && !is_next_slice) continue;
    parts.push_back(p_.Reshape(step.next, {start->size()}));
    size += start->size();
  }
  return size == input->size() ? p_.Reshape(p_.Concat(parts, 0), input->shape)
                               : nullptr;
}

}  // namespace reflexd::onnx_import
