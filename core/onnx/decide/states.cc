#include "core/onnx/decide/states.h"

#include <algorithm>
#include <functional>
#include <map>
#include <set>

#include "core/base/text.h"
#include "core/onnx/decide/buffers.h"
#include "core/onnx/decide/cells.h"
#include "core/onnx/decide/port_names.h"
#include "core/onnx/decide/ports.h"

namespace reflexd::onnx_import {
namespace {

size_t IndexOf(const std::vector<NamedTerm>& ports, const std::string& name) {
  return std::ranges::find_if(ports,
                              [&](const NamedTerm& port) {
                                return port.listed > 0 && port.name == name;
                              }) -
         ports.begin();
}

// The input that `term` is a part or a masked copy of, or null.
Ref SoleInput(Ref term) {
  const Refs sources = StateSources(term);
  return sources.size() == 1 && sources[0]->op == Op::kInput ? sources[0]
                                                             : nullptr;
}

// Which input each new state of the recurrent nodes and cells continues.
class CellStates {
 public:
  CellStates(const std::vector<NamedTerm>& inputs,
             const std::vector<NamedTerm>& outputs) {
    for (const NamedTerm& input : inputs) names_[input.term] = input.name;
    for (const NamedTerm& output : outputs) {
      if (output.listed > 1) read_.insert(Unreshaped(output.term));
      if (NamesAction(output.name)) actions_.insert(Unreshaped(output.term));
    }
    for (const Ref term : Reachable(TermsOf(outputs))) {
      if (term->op == Op::kCarry) Add(term, SoleInput(term->inputs[1]));
      if (!MovedOperands(term).empty()) continue;
      for (const Ref input : term->inputs) read_.insert(Unreshaped(input));
    }
    for (const RecurrentCell& cell : FindCells(TermsOf(outputs))) Add(cell);
  }

  // With `declared`, only a recurrent node's own state outputs count. After one
  // step its sequence output has the same values.
  bool Continues(Ref input, Ref output, bool declared) const {
    const Refs sources = StateSources(output);
    return !sources.empty() && std::ranges::all_of(sources, [&](Ref source) {
      const auto found = starts_.find(source);
      return found != starts_.end() && found->second == input &&
             (source->op == Op::kCarry || !declared);
    });
  }

  bool Starts(Ref input) const { return started_.contains(input); }

  // For each cell that does not show which of them is its h, those inputs.
  const std::vector<Refs>& interchangeable() const { return interchangeable_; }

 private:
  void Add(Ref next, Ref input) {
    if (next == nullptr || input == nullptr) return;
    starts_[next] = input;
    started_.insert(input);
  }

  void Add(const RecurrentCell& cell) {
    if (cell.kind == RecurrentCell::Kind::kElman) return AddElman(cell);
    const Refs sources = StateSources(cell.previous);
    if (sources.size() != 1) return;
    // A later step of an unrolled cell continues what the first step did.
    if (const auto step = gated_.find(sources[0]); step != gated_.end()) {
      const auto [kept, hidden] = step->second;
      return AddGated(cell, kept, hidden);
    }
    const Ref input = SoleInput(cell.previous);
    if (input == nullptr) return;
    if (cell.kind == RecurrentCell::Kind::kLstm) {
      if (cell.hidden != nullptr) AddGated(cell, input, OldHidden(cell, input));
      return;
    }
    // A gate may also blend an input with a correction, and remember nothing.
    const auto reads_state = [&](Operand operand) {
      return SoleInput(operand.term()) == input;
    };
    if (std::ranges::any_of(cell.weighted, reads_state) &&
        !std::ranges::all_of(cell.weighted, reads_state) &&
        (cell.has_reset_gate || NamesMemory(names_[input]))) {
      AddGated(cell, input, input);
    }
  }

  void AddGated(const RecurrentCell& cell, Ref kept, Ref hidden) {
    gated_[cell.next] = {kept, hidden};
    Add(cell.next, kept);
    Add(cell.hidden, hidden);
  }

  // A layer over two inputs looks the same, so more has to speak for it.
  void AddElman(const RecurrentCell& cell) {
    const Refs inputs = InputsLikeHidden(cell);
    if (inputs.empty()) return;
    const bool has_own_weights =
        std::ranges::none_of(cell.weighted, [&](Operand operand) {
          return operand.reader->op == Op::kConcat &&
                 SoleInput(operand.term()) == inputs[0];
        });
    if ((inputs.size() == 1 && NamesMemory(names_[inputs[0]])) ||
        (has_own_weights && cell.next->function == "tanh" &&
         read_.contains(cell.next) && !actions_.contains(cell.next) &&
         !NamesSensor(names_[inputs[0]]))) {
      Add(cell.next, OnlyOne(inputs));
    }
  }

  Ref OldHidden(const RecurrentCell& cell, Ref kept) {
    const Refs inputs = InputsLikeHidden(cell);
    // One port may hold both h and c.
    return std::ranges::count(inputs, kept) > 0 ? kept : OnlyOne(inputs);
  }

  Ref OnlyOne(const Refs& inputs) {
    if (inputs.size() > 1) interchangeable_.push_back(inputs);
    return inputs.size() == 1 ? inputs[0] : nullptr;
  }

  // The inputs of h's size that the cell's weights read. Of several, a mask or
  // a name may single one out.
  Refs InputsLikeHidden(const RecurrentCell& cell) {
    Refs all;
    Refs marked;
    for (const Operand& operand : cell.weighted) {
      const Ref x = operand.term();
      const Ref input = SoleInput(x);
      if (input == nullptr || x->size() != cell.hidden->size() ||
          std::ranges::count(all, input) > 0) {
        continue;
      }
      all.push_back(input);
      if (x->op == Op::kSelect || x->op == Op::kBinary ||
          NamesMemory(names_[input])) {
        marked.push_back(input);
      }
    }
    return marked.size() == 1 ? marked : all;
  }

  std::map<Ref, std::string> names_;
  std::set<Ref> read_;  // What is used for more than being an output.
  std::set<Ref> actions_;
  std::map<Ref, Ref> starts_;
  std::set<Ref> started_;
  // By a gated cell's `next`, the inputs that it and its h started from.
  std::map<Ref, std::pair<Ref, Ref>> gated_;
  std::vector<Refs> interchangeable_;
};

class Pairing {
 public:
  Pairing(const std::vector<NamedTerm>& inputs,
          const std::vector<NamedTerm>& outputs)
      : inputs_(inputs),
        outputs_(outputs),
        cells_(inputs, outputs),
        input_taken_(inputs.size()),
        output_taken_(outputs.size()) {
    for (const NamedTerm& output : outputs) {
      needs_.push_back(Reachable({output.term}));
    }
  }

  States Run(const OnnxOptions& options) && {
    for (const std::string& name : options.not_state) Exclude(name);
    for (const auto& [input, output] : options.states) AddGiven(input, output);
    AddCarried(false);
    AddByName();
    AddByStructure();
    AddCarried(true);
    std::ranges::sort(found_.pairs, {}, &StatePair::input);
    for (StatePair& pair : found_.pairs) {
      pair.served = IsResult(pair);
      found_.recurrent |= cells_.Starts(inputs_[pair.input].term);
    }
    KeepResultsOfBareCell();
    NoteDoubts();
    return std::move(found_);
  }

 private:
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

  // Pairs the unlisted outputs with the inputs that the file lists, or else
  // with those that were constants.
  void AddCarried(bool listed) {
    for (size_t output = 0; output < outputs_.size(); ++output) {
      if (outputs_[output].listed > 0) continue;
      const size_t input =
          std::ranges::find(inputs_, outputs_[output].name, &NamedTerm::name) -
          inputs_.begin();
      if (!input_taken_[input] && (inputs_[input].listed > 0) == listed) {
        Add({input, output});
      }
    }
  }

  void AddByName() {
    for (const NameMatch match :
         {NameMatch::kSameStem, NameMatch::kSameWords}) {
      AddMatching("by their names", [&](size_t input, size_t output) {
        return Names(input, output) == match;
      });
    }
    // A robot's state is an input and a forecast of it a by-product, while
    // results are computed from the new value of a memory.
    const bool observes =
        std::ranges::any_of(inputs_, NamesWholeObservation, &NamedTerm::name);
    AddMatching("by their names", [&](size_t input, size_t output) {
      return Names(input, output) == NameMatch::kAnyState &&
             (observes || OthersNeed(outputs_[output].term, output));
    });
  }

  void AddByStructure() {
    for (const bool declared : {true, false}) {
      AddMatching("as a recurrent cell's old and new state",
                  [&](size_t input, size_t output) {
                    return cells_.Continues(inputs_[input].term,
                                            outputs_[output].term, declared);
                  });
    }
    AddMatching("as a history that drops its oldest frame", [&](size_t input,
                                                                size_t output) {
      return IsShiftedHistory(inputs_[input].term, outputs_[output].term);
    });
    AddMatching("as a cache that is written in place",
                [&](size_t input, size_t output) {
                  const auto& [name, term, listed] = inputs_[input];
                  return IsWrittenCache(term, outputs_[output].term) &&
                         OthersNeed(term, output) && !NamesSensor(name);
                });
  }

  // Of outputs with equal values, takes the last: state follows the actions.
  void AddMatching(const char* reason,
                   const std::function<bool(size_t, size_t)>& test) {
    for (size_t input = 0; input < inputs_.size(); ++input) {
      for (size_t output = outputs_.size(); output-- > 0;) {
        if (found_.pairs.size() + 1 < inputs_.size() &&
            AreFree(input, output) && Alike(input, output) &&
            test(input, output)) {
          Add({input, output, reason});
        }
      }
    }
  }

  void Add(const StatePair& pair) {
    input_taken_[pair.input] = output_taken_[pair.output] = true;
    found_.pairs.push_back(pair);
  }

  // Whether a state's output is an action that is fed back, or another result.
  bool IsResult(const StatePair& pair) {
    const auto& [name, next, listed] = outputs_[pair.output];
    const Ref input = inputs_[pair.input].term;
    if (listed != 1) return listed > 1;
    if (next == input) return false;
    bool other_is_action = false;
    for (size_t other = 0; other < outputs_.size(); ++other) {
      other_is_action |= IsPort(other) && NamesAction(outputs_[other].name);
    }
    if (pair.output > 0) return NamesAction(name) && !other_is_action;
    // The first output is the action, whatever the others are called, unless it
    // is clearly memory.
    if (NamesAction(name)) return true;
    if (NamesMemory(name) || (NamesWholeState(name) && other_is_action)) {
      return false;
    }
    // JAX returns the carry first, under a name that says nothing.
    const bool remembers = cells_.Continues(input, next, false) ||
                           IsShiftedHistory(input, next) ||
                           IsWrittenCache(input, next);
    return !remembers || !OthersNeed(input, pair.output);
  }

  // If all outputs are state and none is marked as the result, any may be.
  void KeepResultsOfBareCell() {
    for (size_t output = 0; output < outputs_.size(); ++output) {
      if (IsPort(output) || outputs_[output].listed > 1) return;
    }
    for (const StatePair& pair : found_.pairs) {
      if (pair.served && NamesAction(outputs_[pair.output].name)) return;
    }
    for (StatePair& pair : found_.pairs) {
      pair.served = outputs_[pair.output].listed > 0;
    }
  }

  void NoteDoubts() {
    for (size_t input = 0; input < inputs_.size(); ++input) {
      if (!input_taken_[input]) NoteDoubtAbout(input);
    }
    const auto is_settled = [&](Ref term) -> bool {
      return input_taken_[std::ranges::find(inputs_, term, &NamedTerm::term) -
                          inputs_.begin()];
    };
    if (std::ranges::any_of(cells_.interchangeable(), [&](const Refs& terms) {
          return std::ranges::none_of(terms, is_settled);
        })) {
      found_.notices.emplace_back(
          "A recurrent cell's input is as long as its h, so the file does not "
          "show which is which, and each request has to bring both. The option "
          "state=INPUT=OUTPUT makes h session state.");
    }
  }

  void NoteDoubtAbout(size_t input) {
    const auto& [name, term, listed] = inputs_[input];
    if (cells_.Starts(term)) {
      found_.notices.push_back(absl::StrFormat(
          "Input %s starts a recurrent cell, but no output was found to "
          "continue it, so each request has to bring it. The option "
          "state=INPUT=OUTPUT makes it session state, and for an RNN, GRU or "
          "LSTM node so does hidden-state=carry.",
          Quote(name)));
      return;
    }
    if (found_.pairs.size() + 1 == inputs_.size()) return;
    for (size_t output = outputs_.size(); output-- > 0;) {
      if (!AreFree(input, output)) continue;
      const std::string& other = outputs_[output].name;
      const NameMatch match = Names(input, output);
      if (!Alike(input, output)) {
        if (match < NameMatch::kSameWords) continue;
        found_.notices.push_back(absl::StrFormat(
            "Input %s and output %s are named like state, but they differ in "
            "shape or type, so both stay ports. A session holds a cache only "
            "if it has a fixed length, or grows on a dynamic axis that the "
            "option dim leaves open.",
            Quote(name), Quote(other)));
        return;
      }
      // A cell of an unknown kind reads the input, and feeds the results.
      const bool like_cell =
          other != name && Needs(output, term) && !NamesSensor(name) &&
          (NamesMemory(name) || OthersNeed(outputs_[output].term, output));
      if (match != NameMatch::kNone || like_cell) {
        found_.notices.push_back(absl::StrFormat(
            "Output %s may be the next value of input %s, or something else, "
            "such as a prediction. Both stay ports, so each request has to "
            "bring that input. The option state=INPUT=OUTPUT makes them "
            "session state, and not-state=INPUT confirms that they are not.",
            Quote(other), Quote(name)));
        return;
      }
    }
  }

  NameMatch Names(size_t input, size_t output) const {
    return MatchNames(inputs_[input].name, outputs_[output].name);
  }

  bool AreFree(size_t input, size_t output) const {
    return !input_taken_[input] && !output_taken_[output] &&
           outputs_[output].listed > 0;
  }

  bool Alike(size_t input, size_t output) const {
    const Ref a = inputs_[input].term;
    const Ref b = outputs_[output].term;
    return a->type == b->type && Squeezed(a->shape) == Squeezed(b->shape);
  }

  // Whether an output is in the file and in no pair.
  bool IsPort(size_t output) const {
    return outputs_[output].listed > 0 &&
           std::ranges::count(found_.pairs, output, &StatePair::output) == 0;
  }

  bool Needs(size_t output, Ref term) const {
    return std::ranges::binary_search(needs_[output], Unreshaped(term)->id, {},
                                      &Term::id);
  }

  // Whether any result but that output is computed from `term`.
  bool OthersNeed(Ref term, size_t output) const {
    for (size_t other = 0; other < outputs_.size(); ++other) {
      const bool is_result = IsPort(other) || outputs_[other].listed > 1;
      if (other != output && is_result && Needs(other, term)) return true;
    }
    return false;
  }

  const std::vector<NamedTerm>& inputs_;
  const std::vector<NamedTerm>& outputs_;
  const CellStates cells_;
  std::vector<Refs> needs_;  // For each output, the terms that it reaches.
  std::vector<bool> input_taken_;
  std::vector<bool> output_taken_;
  States found_;
};

}  // namespace

Refs TermsOf(const std::vector<NamedTerm>& ports) {
  Refs terms;
  for (const NamedTerm& port : ports) terms.push_back(port.term);
  return terms;
}

void SetTerms(std::vector<NamedTerm>& ports, const Refs& terms) {
  for (size_t i = 0; i < ports.size(); ++i) ports[i].term = terms[i];
}

bool States::HasInput(size_t input) const {
  return std::ranges::count(pairs, input, &StatePair::input) > 0;
}

States PairStates(const std::vector<NamedTerm>& inputs,
                  const std::vector<NamedTerm>& outputs,
                  const OnnxOptions& options) {
  return Pairing(inputs, outputs).Run(options);
}

}  // namespace reflexd::onnx_import
