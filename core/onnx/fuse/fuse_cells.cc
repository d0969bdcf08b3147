// Finds GRU and LSTM cells by their data flow, whatever the order of their
// gates and however many products they were written as.

#include <array>

#include "core/onnx/fuse/fuse.h"

namespace reflexd::onnx_import {
namespace {

// Some of the outputs of a dense layer.
struct Rows {
  Ref dense = nullptr;
  int64_t start = 0;
  int64_t count = 0;

  Ref source() const { return dense->inputs[0]; }
};

// The sum of a part that comes from the input and one from the hidden state.
using Gate = std::array<Rows, 2>;

struct Cell {
  Ref c = nullptr;          // Of an LSTM.
  std::vector<Gate> gates;  // In the layer's order.
};

bool CutsFeatures(Ref term) {
  return term->op == Op::kSlice && term->axes[0] == term->rank() - 1 &&
         term->numbers[1] == 1;
}

// The cell layers take one vector.
std::optional<Rows> RowsOf(Ref term) {
  const bool cut = CutsFeatures(term);
  const Ref dense = cut ? term->inputs[0] : term;
  if (dense->op != Op::kDense || dense->size() != dense->shape.back())
    return {};
  return Rows{dense, cut ? term->numbers[0] : 0, term->size()};
}

// `function` of the sum, which was cut before or after the addition.
std::optional<Gate> GateOf(Ref term, const char* function) {
  const Ref argument = Argument(term, function);
  if (argument == nullptr) return {};
  const bool cut = CutsFeatures(argument);
  const Ref sum = cut ? argument->inputs[0] : argument;
  if (!sum->is(Op::kBinary, "add")) return {};
  Gate gate;
  for (const int side : {0, 1}) {
    const std::optional<Rows> rows = RowsOf(sum->inputs[side]);
    if (!rows || rows->count != sum->size()) return {};
    gate[side] = {rows->dense, rows->start + (cut ? argument->numbers[0] : 0),
                  term->size()};
  }
  return gate;
}

// Checks that each gate reads `x` and `h`, and puts them in that order.
std::optional<Cell> Aligned(Cell cell, Ref x, Ref h) {
  for (Gate& gate : cell.gates) {
    if (gate[0].source() != x) std::swap(gate[0], gate[1]);
    if (gate[0].source() != x || gate[1].source() != h ||
        gate[0].count != h->size() || gate[1].count != h->size()) {
      return {};
    }
  }
  return cell;
}

// n = tanh(from x + r * from h).
std::optional<Cell> GruOf(Ref h, Ref z, Ref n) {
  const std::optional<Gate> update = GateOf(z, "sigmoid");
  const Ref sum = Argument(n, "tanh");
  if (!update || sum == nullptr) return {};
  return EitherOrder(sum, "add", [&](Ref from_x, Ref product) {
    return EitherOrder(product, "multiply", [&](Ref r, Ref from_h) {
      const std::optional<Gate> reset = GateOf(r, "sigmoid");
      const std::optional<Rows> a = RowsOf(from_x);
      const std::optional<Rows> b = RowsOf(from_h);
      if (!reset || !a || !b || b->source() != h) return std::optional<Cell>();
      return Aligned({.gates = {*reset, *update, {*a, *b}}}, a->source(), h);
    });
  });
}

// (h - n) * z + n, or (1 - z) * n + z * h.
std::optional<Cell> MatchGru(Ref term) {
  return EitherOrder(term, "add", [](Ref product, Ref rest) {
    return EitherOrder(product, "multiply", [&](Ref difference, Ref factor) {
      if (!difference->is(Op::kBinary, "subtract"))
        return std::optional<Cell>();
      const Ref a = difference->inputs[0];
      const Ref b = difference->inputs[1];
      if (b == rest) return GruOf(a, factor, rest);
      return EitherOrder(rest, "multiply", [&](Ref z, Ref h) {
        return z == b && IsNumber(a, 1) ? GruOf(h, z, factor) : std::nullopt;
      });
    });
  });
}

// The layer treats its input and h alike, so where they are equally long either
// may be taken for h. An input that has been through a layer is the likelier x.
std::optional<Cell> LstmOf(Cell cell) {
  Ref x = cell.gates[0][0].source();
  Ref h = cell.gates[0][1].source();
  const int64_t hidden = cell.c->size();
  if (x->size() == hidden &&
      (h->size() != hidden || (h->learned && !x->learned))) {
    std::swap(x, h);
  }
  return h->size() == hidden ? Aligned(cell, x, h) : std::nullopt;
}

// `next` is f * c + i * g.
std::optional<Cell> LstmOf(Ref next, const Gate& o) {
  return EitherOrder(next, "add", [&](Ref kept, Ref added) {
    return EitherOrder(kept, "multiply", [&](Ref forget, Ref c) {
      return EitherOrder(added, "multiply", [&](Ref input, Ref candidate) {
        const std::optional<Gate> i = GateOf(input, "sigmoid");
        const std::optional<Gate> f = GateOf(forget, "sigmoid");
        const std::optional<Gate> g = GateOf(candidate, "tanh");
        return i && f && g && c->size() == c->shape.back()
                   ? LstmOf({c, {*i, *f, *g, o}})
                   : std::nullopt;
      });
    });
  });
}

class CellFuser {
 public:
  explicit CellFuser(Program& program) : p_(program), rewriter_(program) {}

  Refs Run(const Refs& outputs) {
    // An LSTM is known by its h, and its c comes before that.
    for (const Ref term : Reachable(outputs)) {
      EitherOrder(term, "multiply", [&](Ref output, Ref shown) {
        const std::optional<Gate> o = GateOf(output, "sigmoid");
        const Ref next = Argument(shown, "tanh");
        const auto cell = o && next ? LstmOf(next, *o) : std::nullopt;
        if (cell) lstms_[term] = lstms_[next] = *cell;
        return cell.has_value();
      });
    }
    return rewriter_.Run(outputs, [&](Ref old, Ref) -> Ref {
      if (const auto found = lstms_.find(old); found != lstms_.end()) {
        const Ref h = Layer(found->second);
        if (old->function == "multiply") return h;
        return p_.Make({Op::kLstmCell, h->type, h->shape, {h}});
      }
      const std::optional<Cell> gru = MatchGru(old);
      return gru ? Layer(*gru) : nullptr;
    });
  }

 private:
  Ref Layer(const Cell& cell) {
    const auto vector = [&](Ref old) {
      return p_.Reshape(rewriter_.Rewritten(old), {old->size()});
    };
    Refs inputs = {vector(cell.gates[0][0].source()),
                   vector(cell.gates[0][1].source())};
    if (cell.c != nullptr) inputs.push_back(vector(cell.c));
    for (const size_t parameter : {1, 2}) {
      for (const int side : {0, 1}) {
        Refs parts;
        for (const Gate& gate : cell.gates) {
          const auto& [dense, start, count] = gate[side];
          parts.push_back(
              parameter < dense->inputs.size()
                  ? p_.Slice(dense->inputs[parameter], 0, start, count)
                  : p_.Expand(p_.Scalar(0), {count}));
        }
        inputs.push_back(p_.Concat(parts, 0));
      }
    }
    return p_.Make({.op = cell.c != nullptr ? Op::kLstm : Op::kGru,
                    .shape = inputs[1]->shape,
                    .inputs = inputs});
  }

  Program& p_;
  Rewriter rewriter_;
  std::unordered_map<Ref, Cell> lstms_;  // By their new h and their new c.
};

}  // namespace

Refs FuseCells(Program& program, const Refs& outputs) {
  return CellFuser(program).Run(outputs);
}

}  // namespace reflexd::onnx_import
