#include "core/onnx/decide/cells.h"

#include <algorithm>
#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "core/onnx/terms/rewriter.h"

namespace reflexd::onnx_import {
namespace {

// A cell with layer norms has about a hundred terms. The limit keeps a search
// from every activation linear in the size of the file.
constexpr size_t kMaxCellTerms = 256;
constexpr int kMaxUpdateDepth = 4;

// Whether `term` has one number for each row, computed from the inputs alone,
// as 1 - done has.
bool IsEpisodeMask(Ref term) {
  if (term->constant() || term->learned) return false;
  while (term->op == Op::kReshape || term->op == Op::kExpand ||
         term->op == Op::kCast) {
    if (term->rank() > 0 && term->shape.back() == 1) return true;
    term = term->inputs[0];
  }
  return term->rank() == 0 || term->shape.back() == 1;
}

// Gates may be activated together, and then cut apart.
Ref Uncut(Ref term) {
  while (term->op == Op::kReshape || term->op == Op::kSlice) {
    term = term->inputs[0];
  }
  return term;
}

bool AppliesWeights(Ref term) {
  return term->op == Op::kDense || term->op == Op::kConvolution;
}

bool IsGate(Ref term) {
  term = Uncut(term);
  return term->learned && (term->is(Op::kUnary, "sigmoid") ||
                           term->is(Op::kUnary, "hard_sigmoid"));
}

bool IsCandidate(Ref term) {
  return Uncut(term)->op == Op::kUnary && term->learned && !IsGate(term);
}

// The operand that `term` multiplies by an episode mask, or null. What a gate
// multiplies is a state, even if that is one number.
Ref MaskedFactor(Ref term) {
  return EitherOrder(term, "multiply", [](Ref x, Ref mask) {
    return IsEpisodeMask(mask) && !IsEpisodeMask(x) && !IsGate(x) ? x : nullptr;
  });
}

// The leaves of a sum of products, such as f * c + i * g.
void AddLeaves(Ref term, int depth, std::vector<Operand>& leaves) {
  for (size_t i = 0; i < term->inputs.size(); ++i) {
    const Ref x = Unreshaped(term->inputs[i]);
    const bool opens =
        x->is(Op::kBinary, "multiply") || x->is(Op::kBinary, "subtract");
    if (opens && x->learned && depth < kMaxUpdateDepth && !MaskedFactor(x)) {
      AddLeaves(x, depth + 1, leaves);
    } else if (!IsNumber(x, 1)) {
      leaves.push_back({term, i});
    }
  }
}

// Walks back from a cell's activations as far as its weights.
class WeightSearch {
 public:
  explicit WeightSearch(RecurrentCell& cell) : cell_(cell) {}

  // Returns whether it met a gate that it had not seen before.
  bool From(Ref term) {
    if (!term->learned || term == cell_.previous || !IsNew(term)) return false;
    if (AppliesWeights(term)) {
      cell_.weights.push_back(term->inputs[1]);
      return AddWeighted({term, 0});
    }
    bool gated = IsGate(term);
    for (const Ref input : term->inputs) gated |= From(input);
    return gated;
  }

 private:
  bool IsNew(Ref term) {
    return seen_.size() < kMaxCellTerms && seen_.insert(term).second;
  }

  bool AddWeighted(Operand operand) {
    const Ref x = operand.term();
    if (x->op == Op::kReshape || x->op == Op::kTranspose ||
        x->op == Op::kConcat) {
      bool gated = false;
      if (!IsNew(x)) return false;
      for (size_t i = 0; i < x->inputs.size(); ++i) {
        gated |= AddWeighted({x, i});
      }
      return gated;
    }
    // Some GRUs apply their reset gate before the weights.
    for (const size_t side : {0, 1}) {
      if (x->is(Op::kBinary, "multiply") && IsGate(x->inputs[1 - side]) &&
          x->inputs[side] == cell_.previous) {
        cell_.weighted.push_back({x, side});
        From(x->inputs[1 - side]);
        return true;
      }
    }
    cell_.weighted.push_back(operand);
    return false;
  }

  RecurrentCell& cell_;
  std::unordered_set<Ref> seen_;
};

// A sum of products of one or two gates, a candidate and the old state, such
// as (h - n) * z + n, (1 - z) * n + z * h or f * c + i * g.
std::optional<RecurrentCell> GatedCell(Ref term) {
  if (!term->is(Op::kBinary, "add")) return std::nullopt;
  std::vector<Operand> leaves;
  AddLeaves(term, 0, leaves);
  RecurrentCell cell{.next = term};
  Refs gates;
  Ref candidate = nullptr;
  for (const Operand& leaf : leaves) {
    const Ref x = leaf.term();
    if (IsGate(x)) {
      if (std::ranges::count(gates, x) == 0) gates.push_back(x);
      continue;
    }
    Ref& role = IsCandidate(x) ? candidate : cell.previous;
    if (role != nullptr && role != x) return std::nullopt;
    role = x;
    if (x == cell.previous) cell.kept.push_back(leaf);
  }
  const auto is_gated = [&](Operand kept) { return kept.reader != term; };
  if (leaves.size() < 4 || gates.empty() || gates.size() > 2 ||
      candidate == nullptr || std::ranges::none_of(cell.kept, is_gated) ||
      cell.previous->size() != term->size()) {
    return std::nullopt;
  }
  const bool lstm = gates.size() == 2;
  cell.kind = lstm ? RecurrentCell::Kind::kLstm : RecurrentCell::Kind::kGru;
  if (!lstm) cell.hidden = term;
  WeightSearch search(cell);
  cell.has_reset_gate = search.From(candidate);
  for (const Ref gate : gates) search.From(gate);
  return cell;
}

// The first of `wanted` on the way back from `term` to any weights, or null.
Ref NearestAmong(const std::unordered_map<Ref, size_t>& wanted, Ref term) {
  Refs way = {term};
  for (size_t i = 0; i < way.size() && way.size() < kMaxCellTerms; ++i) {
    const Ref x = way[i];
    if (wanted.contains(x)) return x;
    if (AppliesWeights(x)) continue;
    for (const Ref input : x->inputs) {
      if (input->learned && std::ranges::count(way, input) == 0)
        way.push_back(input);
    }
  }
  return nullptr;
}

std::optional<RecurrentCell> ElmanCell(Ref term) {
  if (!term->is(Op::kUnary, "tanh") && !term->is(Op::kUnary, "relu")) {
    return std::nullopt;
  }
  RecurrentCell cell{.next = term, .hidden = term};
  // A gate on the way shows that this is a part of a gated cell.
  if (WeightSearch(cell).From(term) || cell.weighted.size() < 2) {
    return std::nullopt;
  }
  return cell;
}

}  // namespace

Ref Unreshaped(Ref term) {
  return term->op == Op::kReshape ? term->inputs[0] : term;
}

Refs MovedOperands(Ref term) {
  const Refs& in = term->inputs;
  switch (term->op) {
    case Op::kCast:
    case Op::kReshape:
    case Op::kTranspose:
    case Op::kSlice:
    case Op::kConcat:
    case Op::kExpand:
      return in;
    case Op::kGather:
      return in[1]->constant() ? Refs{in[0]} : Refs();
    case Op::kSelect:
      return IsEpisodeMask(in[0]) || std::ranges::any_of(in, &Term::constant)
                 ? Refs{in[1], in[2]}
                 : Refs();
    default:
      break;
  }
  if (const Ref x = MaskedFactor(term)) return {x};
  // (1 - done) * h + done * first_h.
  const bool restarts = EitherOrder(term, "add", [](Ref kept, Ref start) {
    const Ref first = MaskedFactor(start);
    return MaskedFactor(kept) && first != nullptr && first->constant();
  });
  return restarts ? in : Refs();
}

Refs StateSources(Ref term) {
  Refs sources;
  Refs waiting = {term};
  std::unordered_set<Ref> seen;
  while (!waiting.empty()) {
    const Ref next = waiting.back();
    waiting.pop_back();
    if (next->constant() || !seen.insert(next).second) continue;
    const Refs operands = MovedOperands(next);
    waiting.insert(waiting.end(), operands.begin(), operands.end());
    if (operands.empty()) sources.push_back(next);
  }
  return sources;
}

std::vector<RecurrentCell> FindCells(const Refs& outputs) {
  std::vector<RecurrentCell> cells;
  std::unordered_map<Ref, size_t> gated;  // By their `next`.
  std::unordered_set<Ref> candidates;
  for (const Ref term : Reachable(outputs)) {
    if (auto elman = ElmanCell(term)) cells.push_back(*std::move(elman));
    if (auto cell = GatedCell(term)) {
      gated[term] = cells.size();
      cells.push_back(*std::move(cell));
      std::vector<Operand> leaves;
      AddLeaves(term, 0, leaves);
      for (const Operand& leaf : leaves) candidates.insert(Uncut(leaf.term()));
    }
    // An LSTM's h is o * tanh(c), perhaps with a layer norm on c.
    EitherOrder(term, "multiply", [&](Ref gate, Ref shown) {
      if (!IsGate(gate) || !IsCandidate(shown)) return false;
      const auto found = gated.find(NearestAmong(gated, shown));
      if (found == gated.end() || cells[found->second].hidden != nullptr) {
        return false;
      }
      cells[found->second].hidden = term;
      WeightSearch(cells[found->second]).From(gate);
      return true;
    });
  }
  std::erase_if(cells, [&](const RecurrentCell& cell) {
    return cell.kind == RecurrentCell::Kind::kElman &&
           candidates.contains(cell.next);
  });
  return cells;
}

}  // namespace reflexd::onnx_import
