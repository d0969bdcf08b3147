// RNN, GRU and LSTM. Each step is spelled out, as PyTorch's cells are when they
// are exported, and fusion makes a layer of every step that one can express.

#include <algorithm>

#include "absl/strings/ascii.h"
#include "core/base/text.h"
#include "core/onnx/trace/node_reader.h"

namespace reflexd::onnx_import {
namespace {

enum RecurrentInput {
  kX,
  kW,
  kR,
  kB,
  kLengths,
  kInitialH,
  kInitialC,
  kPeepholes
};

int64_t GateCount(const NodeReader& node) {
  return node.op() == "LSTM" ? 4 : node.op() == "GRU" ? 3 : 1;
}

// The activations of each direction, one after the other.
std::vector<std::string> Activations(NodeReader& node, int64_t directions) {
  std::vector<std::string> names;
  for (int64_t i = 0; i < directions; ++i) {
    if (node.op() != "RNN") names.emplace_back("sigmoid");
    names.emplace_back("tanh");
    if (node.op() == "LSTM") names.emplace_back("tanh");
  }
  const Attribute* given = node.Find("activations");
  if (given == nullptr) return names;
  if (given->texts.size() < names.size()) {
    Refuse("it needs %d activations", names.size());
  }
  for (size_t i = 0; i < names.size(); ++i) {
    names[i] = absl::AsciiStrToLower(given->texts[i]);
    if (names[i] != "sigmoid" && names[i] != "tanh" && names[i] != "relu" &&
        names[i] != "softsign" && names[i] != "softplus") {
      Refuse("the activation %s is not supported", Quote(given->texts[i]));
    }
  }
  return names;
}

// One direction of a node. Its values are [batch, features].
class UnrolledCell {
 public:
  UnrolledCell(Program& p, NodeReader& node, int64_t direction,
               int64_t directions)
      : p_(p), gates_(GateCount(node)) {
    const Ref r = node.Known(kR);
    hidden_ = r->shape[Axis(2, r->rank())];
    const int64_t rows = gates_ * hidden_;
    if (node.Int("hidden_size", hidden_) != hidden_) {
      Refuse("its hidden_size is not that of its weights");
    }
    const auto own = [&](RecurrentInput input, const Shape& shape) -> Ref {
      if (node.OptionalInput(input) == nullptr) return nullptr;
      const Ref all = node.Known(input);
      Shape expected = shape;
      expected.insert(expected.begin(), directions);
      if (all->shape != expected) {
        Refuse("input %d has shape %s where %s is needed", int{input},
               ShapeText(all->shape), ShapeText(expected));
      }
      return p.Reshape(p.Slice(all, 0, direction, 1), shape);
    };
    node.Input(kW);
    input_weights_ = own(kW, {rows, node.Input(kX)->shape.back()});
    hidden_weights_ = own(kR, {rows, hidden_});
    Ref biases = own(kB, {2 * rows});
    if (biases == nullptr) biases = p.Expand(p.Scalar(0), {2 * rows});
    input_bias_ = p.Slice(biases, 0, 0, rows);
    hidden_bias_ = p.Slice(biases, 0, rows, rows);
    if (gates_ == 4) peepholes_ = own(kPeepholes, {3 * hidden_});
    if (peepholes_ != nullptr &&
        std::ranges::count(peepholes_->values->floats, 0) == 3 * hidden_) {
      peepholes_ = nullptr;
    }
    if (gates_ == 4 && node.Int("input_forget", 0) != 0) {
      Refuse("input_forget is not supported");
    }
    resets_product_ = gates_ == 3 && node.Int("linear_before_reset", 0) != 0;
    const std::vector<std::string> all = Activations(node, directions);
    const int64_t each = std::ssize(all) / directions;
    functions_.assign(all.begin() + direction * each,
                      all.begin() + (direction + 1) * each);
  }

  int64_t hidden() const { return hidden_; }

  // `state` is h, and for an LSTM then c.
  void Step(Ref x, Refs& state) const {
    const Ref from_x = p_.Dense(x, input_weights_, input_bias_);
    if (gates_ == 3) {
      state[0] = GruStep(from_x, state[0]);
      return;
    }
    const Ref sum = p_.Add(from_x, FromHidden(state[0], 0, gates_));
    state = gates_ == 4 ? LstmStep(sum, state[1]) : Refs{Apply(0, sum)};
  }

 private:
  Ref Apply(int function, Ref x) const {
    return p_.Unary(functions_[function], x);
  }
  Ref Gate(Ref x, int64_t gate) const {
    return p_.Slice(x, x->rank() - 1, gate * hidden_, hidden_);
  }
  Ref FromHidden(Ref h, int64_t first_gate, int64_t gates) const {
    const auto rows = [&](Ref all) {
      return p_.Slice(all, 0, first_gate * hidden_, gates * hidden_);
    };
    return p_.Dense(h, rows(hidden_weights_), rows(hidden_bias_));
  }

  // ONNX orders the gates z, r, n.
  Ref GruStep(Ref from_x, Ref h) const {
    const Ref from_h = FromHidden(h, 0, resets_product_ ? 3 : 2);
    const auto gate = [&](int64_t index) {
      const Ref part = Gate(from_x, index);
      return Apply(0, p_.Add(part, Gate(from_h, index)));
    };
    const Ref z = gate(0);
    const Ref r = gate(1);
    const Ref reset = resets_product_ ? p_.Mul(Gate(from_h, 2), r)
                                      : FromHidden(p_.Mul(h, r), 2, 1);
    const Ref n = Apply(1, p_.Add(Gate(from_x, 2), reset));
    return p_.Add(p_.Mul(p_.Sub(h, n), z), n);
  }

  // ONNX orders the gates i, o, f, g, and the peepholes i, o, f.
  Refs LstmStep(Ref sum, Ref c) const {
    const auto gate = [&](int64_t index, Ref seen) {
      const Ref part = Gate(sum, index);
      if (peepholes_ == nullptr) return Apply(0, part);
      return Apply(0, p_.Add(part, p_.Mul(seen, Gate(peepholes_, index))));
    };
    const Ref kept = p_.Mul(gate(2, c), c);
    const Ref candidate = Apply(1, Gate(sum, 3));
    const Ref next = p_.Add(kept, p_.Mul(gate(0, c), candidate));
    const Ref shown = Apply(2, next);
    return {p_.Mul(gate(1, next), shown), next};
  }

  Program& p_;
  int64_t gates_;
  int64_t hidden_ = 0;
  Ref input_weights_ = nullptr;
  Ref hidden_weights_ = nullptr;
  Ref input_bias_ = nullptr;
  Ref hidden_bias_ = nullptr;
  Ref peepholes_ = nullptr;
  bool resets_product_ = false;
  std::vector<std::string> functions_;
};

// Returns X as [steps, batch, features].
Ref CheckedSequence(Program& p, NodeReader& node, bool batch_first) {
  Ref x = node.Input(kX);
  if (x->rank() != 3 || x->size() == 0) {
    Refuse("its input has shape %s where three axes are needed",
           ShapeText(x->shape));
  }
  if (batch_first) x = p.Transpose(x, {1, 0, 2});
  const int64_t steps = x->shape[0];
  if (steps > kMaxUnrolledSteps) {
    Refuse(
        "it runs %d steps in a call, and the limit is %d; export one step, "
        "with its state as inputs and outputs",
        steps, kMaxUnrolledSteps);
  }
  if (node.OptionalInput(kLengths) != nullptr &&
      node.KnownInts(kLengths) != Ints(x->shape[1], steps)) {
    Refuse("sequences that end early are not supported");
  }
  return x;
}

Ref Recurrent(Program& p, NodeReader& node) {
  node.Ignore({"activation_alpha", "activation_beta"});  // None here has any.
  const bool batch_first = node.Int("layout", 0) != 0;
  const auto swap_batch = [&](Ref x) {
    return batch_first ? p.Transpose(x, {1, 0, 2}) : x;
  };
  const Ref x = CheckedSequence(p, node, batch_first);
  const int64_t steps = x->shape[0];
  const int64_t batch = x->shape[1];
  const std::string way = node.Text("direction", "forward");
  if (way != "forward" && way != "reverse" && way != "bidirectional") {
    Refuse("the direction %s is not supported", Quote(way));
  }
  const int64_t directions = way == "bidirectional" ? 2 : 1;

  Refs sequences;
  std::vector<Refs> finals(node.op() == "LSTM" ? 2 : 1);
  for (int64_t direction = 0; direction < directions; ++direction) {
    const UnrolledCell cell(p, node, direction, directions);
    const Shape row = {batch, cell.hidden()};
    const Shape all = {directions, batch, cell.hidden()};
    Refs initial;
    for (size_t i = 0; i < finals.size(); ++i) {
      Ref given = node.OptionalInput(kInitialH + i);
      given = given != nullptr ? swap_batch(given) : p.Expand(p.Scalar(0), all);
      if (given->shape != all) {
        Refuse("its initial state has shape %s where %s is needed",
               ShapeText(given->shape), ShapeText(all));
      }
      initial.push_back(p.Reshape(p.Slice(given, 0, direction, 1), row));
    }
    Refs state = initial;
    Refs results(steps);
    for (int64_t i = 0; i < steps; ++i) {
      const int64_t step =
          way == "reverse" || direction == 1 ? steps - 1 - i : i;
      cell.Step(p.Reshape(p.Slice(x, 0, step, 1), {batch, x->shape[2]}), state);
      results[step] = p.Reshape(state[0], WithRank(row, 4));
    }
    sequences.push_back(p.Concat(results, 0));
    for (size_t i = 0; i < finals.size(); ++i) {
      const Ref carried =
          p.Make({Op::kCarry, Type::kFloat, row, {state[i], initial[i]}});
      finals[i].push_back(p.Reshape(carried, WithRank(row, 3)));
    }
  }
  for (const Refs& parts : finals) {
    node.further_outputs.push_back(swap_batch(p.Concat(parts, 0)));
  }
  const Ref y = p.Concat(sequences, 1);
  return batch_first ? p.Transpose(y, {2, 0, 1, 3}) : y;
}

}  // namespace

void AddRecurrentOperators(Operators& operators) {
  for (const char* name : {"GRU", "LSTM", "RNN"}) operators[name] = Recurrent;
}

}  // namespace reflexd::onnx_import
