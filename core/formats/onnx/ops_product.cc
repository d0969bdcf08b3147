// Operators that are matrix products.

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "core/base/text.h"
#include "core/formats/onnx/call.h"
#include "core/formats/onnx/fuse_attention.h"

namespace reflexd::onnx_import {
namespace {

Ref Gemm(Program& p, Call& call) {
  Ref a = call.Input(0);
  const Ref b = call.Input(1);
  if (a->rank() != 2 || b->rank() != 2) {
    Refuse("it needs two matrices, and has shapes %s and %s",
           ShapeText(a->shape), ShapeText(b->shape));
  }
  if (call.Int("transA", 0) != 0) a = p.SwapLastAxes(a);
  const bool transposed = call.Int("transB", 0) != 0;
  const Ref product = transposed && b->constant()
                          ? p.Dense(a, b)
                          : p.MatMul(a, transposed ? p.SwapLastAxes(b) : b);
  const auto scaled = [&](Ref x, float by) {
    return by == 1 ? x : p.Mul(x, by);
  };
  const Ref result = scaled(product, call.Float("alpha", 1));
  const float beta = call.Float("beta", 1);
  const Ref c = call.OptionalInput(2);
  return c == nullptr || beta == 0 ? result : p.Add(result, scaled(c, beta));
}

// An operand of Einsum, with a character for each axis.
struct Labelled {
  Ref term;
  std::string labels;

  bool Has(char label) const { return labels.find(label) != labels.npos; }
  Ints AxesOf(const std::string& wanted) const {
    Ints axes;
    for (const char label : wanted) {
      axes.push_back(static_cast<int64_t>(labels.find(label)));
    }
    return axes;
  }
  Shape ShapeOf(const std::string& wanted) const {
    return Take(term->shape, AxesOf(wanted));
  }
};

// Replaces "..." with `count` labels that no equation has, aligned at the end.
std::string SpellOut(const std::string& labels, int64_t count) {
  std::string spelled;
  for (int64_t i = count; i > 0; --i) spelled += static_cast<char>(i);
  return absl::StrReplaceAll(labels, {{"...", spelled}});
}

// Sums over the labels that are not among `needed`.
Labelled SumOthers(Program& p, const Labelled& x, const std::string& needed) {
  std::string kept;
  std::string summed;
  for (const char label : x.labels) {
    (needed.find(label) != needed.npos ? kept : summed) += label;
  }
  return {p.Reshape(p.Reduce("sum", x.term, x.AxesOf(summed)), x.ShapeOf(kept)),
          kept};
}

Labelled Contract(Program& p, Labelled a, Labelled b,
                  const std::string& needed) {
  a = SumOthers(p, a, needed + b.labels);
  b = SumOthers(p, b, needed + a.labels);
  std::string shared, rows, summed, columns;
  for (const char label : a.labels) {
    const bool kept = needed.find(label) != needed.npos;
    (!b.Has(label) ? rows : kept ? shared : summed) += label;
  }
  for (const char label : b.labels) {
    if (!a.Has(label)) columns += label;
  }
  const auto matrices = [&](const Labelled& x, const std::string& first,
                            const std::string& second) {
    Shape shape = x.ShapeOf(shared);
    shape.push_back(ElementCount(x.ShapeOf(first)));
    shape.push_back(ElementCount(x.ShapeOf(second)));
    return p.Reshape(p.Transpose(x.term, x.AxesOf(shared + first + second)),
                     shape);
  };
  if (a.ShapeOf(summed) != b.ShapeOf(summed)) {
    Refuse("the axes that it sums over differ in length");
  }
  Shape shape = Broadcast(a.ShapeOf(shared), b.ShapeOf(shared));
  for (const Shape& part : {a.ShapeOf(rows), b.ShapeOf(columns)}) {
    shape.insert(shape.end(), part.begin(), part.end());
  }
  const Ref left = matrices(a, rows, summed);
  return {p.Reshape(p.MatMul(left, matrices(b, summed, columns)), shape),
          shared + rows + columns};
}

Ref Einsum(Program& p, Call& call) {
  const std::string equation =
      absl::StrReplaceAll(call.Text("equation", ""), {{" ", ""}});
  const std::vector<std::string> sides = absl::StrSplit(equation, "->");
  const std::vector<std::string> written = absl::StrSplit(sides[0], ',');
  const Refs inputs = call.AllInputs();
  const auto check = [&](bool holds) {
    if (holds) return;
    Refuse("the equation %s does not fit its inputs, or repeats a label in one",
           Quote(equation));
  };
  check(sides.size() <= 2 && written.size() == inputs.size() &&
        equation.size() <= 256);
  std::vector<Labelled> operands;
  std::string all;
  int64_t most_hidden = 0;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const int64_t hidden =
        inputs[i]->rank() - std::ssize(SpellOut(written[i], 0));
    const std::string labels = SpellOut(written[i], hidden);
    check(std::ssize(labels) == inputs[i]->rank() &&
          std::set(labels.begin(), labels.end()).size() == labels.size());
    operands.push_back({inputs[i], labels});
    most_hidden = std::max(most_hidden, hidden);
    all += labels;
  }
  std::string output = sides.size() == 2 ? sides[1] : "...";
  for (char label = 'A'; label <= 'z' && sides.size() == 1; ++label) {
    if (std::ranges::count(all, label) == 1) output += label;
  }
  output = SpellOut(output, most_hidden);
  Labelled result = operands[0];
  for (size_t i = 1; i < operands.size(); ++i) {
    std::string needed = output;
    for (size_t later = i + 1; later < operands.size(); ++later) {
      needed += operands[later].labels;
    }
    result = Contract(p, result, operands[i], needed);
  }
  result = SumOthers(p, result, output);
  return p.Transpose(result.term, result.AxesOf(output));
}

// [B, T, heads * D] as [B, heads, T, D]. The latter passes through.
Ref Heads(Program& p, Ref x, int64_t heads) {
  if (x->rank() == 4 && x->size() > 0) return x;
  if (x->rank() != 3 || heads < 1 || x->size() == 0) {
    Refuse("shape %s does not make %d heads", ShapeText(x->shape), heads);
  }
  const Shape& s = x->shape;
  return p.Transpose(p.Reshape(x, {s[0], s[1], heads, s[2] / heads}),
                     {0, 2, 1, 3});
}

Ref Attention(Program& p, Call& call) {
  call.Ignore({"qk_matmul_output_mode", "softmax_precision"});
  if (call.Float("softcap", 0) != 0) Refuse("softcap is not supported");
  const Ref q = Heads(p, call.Input(0), call.Int("q_num_heads", 0));
  const auto per_query_head = [&](size_t input) {
    const Ref x = Heads(p, call.Input(input), call.Int("kv_num_heads", 0));
    const int64_t group = q->shape[1] / x->shape[1];
    if (group * x->shape[1] != q->shape[1]) Refuse("its heads do not group");
    return p.Gather(
        x, p.Integers({q->shape[1]}, [&](int64_t i) { return i / group; }), 1);
  };
  const float scale =
      call.Float("scale", 1 / std::sqrt(static_cast<float>(q->shape[3])));
  Ref scores = p.Mul(p.MatMul(q, p.SwapLastAxes(per_query_head(1))), scale);
  const Ref hidden = p.Scalar(-INFINITY);
  if (const Ref mask = call.OptionalInput(3)) {
    scores = mask->type == Type::kBool ? p.Select(mask, scores, hidden)
                                       : p.Add(scores, mask);
  }
  if (call.Int("is_causal", 0) != 0) {
    const int64_t keys = scores->shape.back();
    const Ref seen = p.Integers(
        {q->shape[2], keys}, [&](int64_t i) { return i % keys <= i / keys; },
        Type::kBool);
    scores = p.Select(seen, scores, hidden);
  }
  const Ref weights = AttentionWeights(p, scores);
  const Ref y = p.MatMul(weights, per_query_head(2));
  if (call.Input(0)->rank() == 4) return y;
  const Ref merged = p.Transpose(y, {0, 2, 1, 3});
  return p.Reshape(merged,
                   {y->shape[0], y->shape[2], y->shape[1] * y->shape[3]});
}

}  // namespace

void AddProductOperators(Operators& operators) {
  operators.insert({{"Attention", Attention},
                    {"Einsum", Einsum},
                    {"Gemm", Gemm},
                    {"MatMul", [](Program& p, Call& c) {
                       return p.MatMul(c.Input(0), c.Input(1));
                     }}});
}

}  // namespace reflexd::onnx_import
