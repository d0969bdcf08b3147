#include "core/formats/onnx/states.h"

#include <algorithm>
#include <functional>

#include "absl/strings/strip.h"
#include "core/base/text.h"
#include "core/formats/onnx/ports.h"
#include "core/formats/onnx/rewriter.h"

namespace reflexd::onnx_import {
namespace {

// tf2onnx ends names with the index of a TensorFlow output.
absl::string_view Stem(absl::string_view name,
                       std::initializer_list<const char*> prefixes,
                       std::initializer_list<const char*> suffixes) {
  name = absl::StripSuffix(name, ":0");
  for (const char* prefix : prefixes) name = absl::StripPrefix(name, prefix);
  for (const char* suffix : suffixes) name = absl::StripSuffix(name, suffix);
  return name;
}

bool NamesMatch(const NamedTerm& input, const NamedTerm& output) {
  return input.name != output.name &&
         Stem(input.name, {"in_"}, {"_in", "_ins"}) ==
             Stem(output.name, {"out_", "next_", "new_"},
                  {"_out", "_outs", "_next", "_new"});
}

// The state that `term` is the next value of, or null.
Ref PreviousOf(Ref term) {
  switch (term->op) {
    case Op::kCarry:
    case Op::kGru:
      return term->inputs[1];
    case Op::kLstm:
      return term->numbers[0] != 0 ? nullptr : term->inputs[1];
    case Op::kLstmCell:
      return term->inputs[0]->inputs[2];
    default:
      return nullptr;
  }
}

// With `declared`, only a recurrent node's own state outputs count. After one
// step its sequence output has the same values.
bool IsNewCellState(Ref input, Ref output, bool declared) {
  return std::ranges::all_of(Sources(output), [&](Ref source) {
    const Ref previous = PreviousOf(source);
    return previous != nullptr && (source->op == Op::kCarry || !declared) &&
           Sources(previous) == Refs{input};
  });
}

Ref Unreshaped(Ref term) {
  return term->op == Op::kReshape ? term->inputs[0] : term;
}

// Whether `slice` drops entries from the front of its input, or else from the
// back.
bool Drops(Ref slice, bool front) {
  if (slice->op != Op::kSlice || slice->numbers[1] != 1) return false;
  const int64_t axis = slice->axes[0];
  const int64_t dropped = slice->inputs[0]->shape[axis] - slice->shape[axis];
  return slice->numbers[0] == (front ? dropped : 0);
}

// Whether `output` is `input` with a frame added at one end and dropped at the
// other, in either order.
bool IsShiftedHistory(Ref input, Ref output) {
  output = Unreshaped(output);
  const bool cut_last = output->op == Op::kSlice;
  const Ref joined = cut_last ? output->inputs[0] : output;
  if (joined->op != Op::kConcat) return false;
  for (const bool oldest_first : {true, false}) {
    const Ref old =
        oldest_first ? joined->inputs.front() : joined->inputs.back();
    const Ref slice = cut_last ? output : old;
    if (!Drops(slice, oldest_first) || slice->axes != joined->axes) continue;
    const int64_t frame = slice->inputs[0]->size() - slice->size();
    if (Unreshaped(cut_last ? old : slice->inputs[0]) == input &&
        input->size() % frame == 0) {
      return true;
    }
  }
  return false;
}

size_t IndexOf(const std::vector<NamedTerm>& ports, const std::string& name) {
  return std::ranges::find(ports, name, &NamedTerm::name) - ports.begin();
}

class Pairing {
 public:
  Pairing(const std::vector<NamedTerm>& inputs,
          const std::vector<NamedTerm>& outputs)
      : inputs_(inputs),
        outputs_(outputs),
        input_taken_(inputs.size()),
        output_taken_(outputs.size()) {}

  void Exclude(const std::string& name) {
    const size_t input = IndexOf(inputs_, name);
    const size_t output = IndexOf(outputs_, name);
    if (input == inputs_.size() && output == outputs_.size()) {
      Refuse("option not-state: no input or output is named %s", Quote(name));
    }
    if (input < inputs_.size()) input_taken_[input] = true;
    if (output < outputs_.size()) output_taken_[output] = true;
  }

  void AddGiven(const std::string& input_name, const std::string& output_name) {
    const size_t input = IndexOf(inputs_, input_name);
    const size_t output = IndexOf(outputs_, output_name);
    if (input == inputs_.size()) {
      Refuse("option state: no input is named %s", Quote(input_name));
    }
    if (output == outputs_.size()) {
      Refuse("option state: no served output is named %s", Quote(output_name));
    }
    if (input_taken_[input] || output_taken_[output]) {
      Refuse("option state: %s or %s is in another option too",
             Quote(input_name), Quote(output_name));
    }
    if (!Alike(input, output)) {
      Refuse(
          "option state: %s, of shape %s, and %s, of shape %s, differ in "
          "shape or type",
          Quote(input_name), ShapeText(inputs_[input].term->shape),
          Quote(output_name), ShapeText(outputs_[output].term->shape));
    }
    Add({input, output, "as the options say"});
  }

  using Test = std::function<bool(const NamedTerm&, const NamedTerm&)>;

  // Of outputs with equal values, takes the last: state follows the actions.
  void AddMatching(const char* reason, const Test& test) {
    for (size_t input = 0; input < inputs_.size(); ++input) {
      for (size_t output = outputs_.size(); output-- > 0;) {
        if (pairs_.size() + 1 < inputs_.size() && !input_taken_[input] &&
            !output_taken_[output] && Alike(input, output) &&
            test(inputs_[input], outputs_[output])) {
          Add({input, output, reason});
        }
      }
    }
  }

  std::vector<StatePair> Finish() {
    std::ranges::sort(pairs_, {}, &StatePair::input);
    return pairs_;
  }

 private:
  bool Alike(size_t input, size_t output) const {
    const Ref a = inputs_[input].term;
    const Ref b = outputs_[output].term;
    return a->type == b->type && Squeezed(a->shape) == Squeezed(b->shape);
  }

  void Add(const StatePair& pair) {
    input_taken_[pair.input] = output_taken_[pair.output] = true;
    pairs_.push_back(pair);
  }

  const std::vector<NamedTerm>& inputs_;
  const std::vector<NamedTerm>& outputs_;
  std::vector<bool> input_taken_;
  std::vector<bool> output_taken_;
  std::vector<StatePair> pairs_;
};

}  // namespace

std::vector<StatePair> PairStates(const std::vector<NamedTerm>& inputs,
                                  const std::vector<NamedTerm>& outputs,
                                  const OnnxOptions& options) {
  Pairing pairing(inputs, outputs);
  for (const std::string& name : options.not_state) pairing.Exclude(name);
  for (const auto& [input, output] : options.states) {
    pairing.AddGiven(input, output);
  }
  pairing.AddMatching("by their names", NamesMatch);
  for (const bool declared : {true, false}) {
    pairing.AddMatching("as a recurrent cell's old and new state",
                        [&](const NamedTerm& input, const NamedTerm& output) {
                          return IsNewCellState(input.term, output.term,
                                                declared);
                        });
  }
  pairing.AddMatching("as a history that drops its oldest frame",
                      [](const NamedTerm& input, const NamedTerm& output) {
                        return IsShiftedHistory(input.term, output.term);
                      });
  return pairing.Finish();
}

std::vector<std::pair<Ref, Ref>> InterchangeableInputs(const Refs& outputs) {
  std::vector<std::pair<Ref, Ref>> pairs;
  for (const Ref term : Reachable(outputs)) {
    if (term->op != Op::kLstm || PreviousOf(term) != nullptr) continue;
    const Ref a = Unreshaped(term->inputs[0]);
    const Ref b = Unreshaped(term->inputs[1]);
    if (a->op == Op::kInput || b->op == Op::kInput) pairs.emplace_back(a, b);
  }
  return pairs;
}

Refs RecurrentInputs(const Refs& outputs) {
  Refs inputs;
  for (const Ref term : Reachable(outputs)) {
    const Ref previous = PreviousOf(term);
    if (previous == nullptr) continue;
    for (const Ref source : Sources(previous)) {
      if (source->op == Op::kInput && std::ranges::count(inputs, source) == 0) {
        inputs.push_back(source);
      }
    }
  }
  return inputs;
}

}  // namespace reflexd::onnx_import
