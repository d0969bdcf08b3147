// Operators that are matrix products.

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "core/base/text.h"
#include "core/onnx/fuse/fuse_attention.h"
#include "core/onnx/trace/attention.h"

namespace reflexd::onnx_import {
namespace {

Ref Gemm(Program& p, NodeReader& node) {
  Ref a = node.Input(0);
  const Ref b = node.Input(1);
  if (a->rank() == 0 || b->rank() != 2) {
    Refuse("it needs vectors and a matrix, and has shapes %s and %s",
           ShapeText(a->shape), ShapeText(b->shape));
  }
  if (node.Int("transA", 0) != 0 && a->rank() > 1) a = p.SwapLastAxes(a);
  const bool transposed = node.Int("transB", 0) != 0;
  const Ref product = transposed && b->constant()
                          ? p.Dense(a, b)
                          : p.MatMul(a, transposed ? p.SwapLastAxes(b) : b);
  const auto scaled = [&](Ref x, float by) {
    return by == 1 ? x : p.Mul(x, by);
  };
  const Ref result = scaled(product, node.Float("alpha", 1));
  const float beta = node.Float("beta", 1);
  const Ref c = node.OptionalInput(2);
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

Ref Einsum(Program& p, NodeReader& node) {
  const std::string equation =
      absl::StrReplaceAll(node.Text("equation", ""), {{" ", ""}});
  const std::vector<std::string> sides = absl::StrSplit(equation, "->");
  const std::vector<std::string> written = absl::StrSplit(sides[0], ',');
  const Refs inputs = node.AllInputs();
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

// The keys or the values, after those of the cache if the node has one.
Ref WithPast(Program& p, NodeReader& node, size_t input, size_t past_input) {
  const Ref x = Heads(p, node.Input(input), node.Int("kv_num_heads", 0));
  const Ref past = node.OptionalInput(past_input);
  return past != nullptr ? p.Concat({past, x}, 2) : x;
}

// Hides keys by the node's mask, and by their places.
Ref Masked(Program& p, NodeReader& node, Ref scores, const Attendable& all) {
  const int64_t queries = scores->shape[2];
  const int64_t keys = scores->shape[3];
  const Ref hidden = p.Scalar(-INFINITY);
  if (Ref mask = node.OptionalInput(3)) {
    const bool chooses = mask->type == Type::kBool;
    // A short mask hides the last keys, unless it broadcasts.
    const int64_t covered = mask->rank() > 0 ? mask->shape.back() : 1;
    if (node.opset() >= 24 && covered != 1 && covered < keys) {
      Ints after(mask->rank());
      after.back() = keys - covered;
      mask = p.Pad(mask, Ints(after.size()), after,
                   chooses ? p.Scalar(0) : hidden);
    }
    scores = chooses ? p.Select(mask, scores, hidden) : p.Add(scores, mask);
    if (scores->rank() != 4) Refuse("its mask has more than four axes");
  }
  const auto keep = [&](const char* comparison, Ref a, Ref b) {
    scores = p.Select(p.Binary(comparison, a, b), scores, hidden);
  };
  const Ref key = p.Integers({keys}, std::identity());
  if (all.used != nullptr) keep("less", key, all.used);
  Ref first = all.cached;
  if (Ref real_keys = node.OptionalInput(6)) {
    real_keys = p.Reshape(real_keys, {real_keys->size(), 1, 1, 1});
    keep("less", key, real_keys);
    first = p.Sub(real_keys, static_cast<double>(queries));
  }
  const Ref query = p.Add(
      first, p.Reshape(p.Integers({queries}, std::identity()), {queries, 1}));
  if (node.Int("is_causal", 0) != 0) keep("less_equal", key, query);
  if (const int64_t left = node.Int("left_window_size", -1); left >= 0) {
    keep("less_equal", p.Sub(query, key), p.List({left}));
  }
  if (const int64_t right = node.Int("right_window_size", -1); right >= 0) {
    keep("less_equal", p.Sub(key, query), p.List({right}));
  }
  return scores;
}

Ref Attention(Program& p, NodeReader& node) {
  const Ref past = node.OptionalInput(4);
  const int64_t cached = past ? past->shape[Axis(2, past->rank())] : 0;
  return AttendTo(
      p, node,
      {WithPast(p, node, 1, 4), WithPast(p, node, 2, 5), p.List({cached})});
}

}  // namespace

Ref Heads(Program& p, Ref x, int64_t heads) {
  if (x->rank() == 4 && x->size() > 0) return x;
  if (x->rank() != 3 || heads < 1 || x->size() == 0) {
    Refuse("shape %s does not make %d heads", ShapeText(x->shape), heads);
  }
  const Shape& s = x->shape;
  return p.Transpose(p.Reshape(x, {s[0], s[1], heads, s[2] / heads}),
                     {0, 2, 1, 3});
}

Ref AttendTo(Program& p, NodeReader& node, const Attendable& all) {
  node.Ignore({"softmax_precision"});
  const Ref q = Heads(p, node.Input(0), node.Int("q_num_heads", 0));
  const Refs present = {all.keys, all.values};
  const auto per_query_head = [&](size_t input) {
    const Ref x = present[input - 1];
    const int64_t group = q->shape[1] / x->shape[1];
    if (group * x->shape[1] != q->shape[1]) Refuse("its heads do not group");
    return p.Gather(
        x, p.Integers({q->shape[1]}, [&](int64_t i) { return i / group; }), 1);
  };
  const float scale =
      node.Float("scale", 1 / std::sqrt(static_cast<float>(q->shape[3])));
  const Ref products =
      p.Mul(p.MatMul(q, p.SwapLastAxes(per_query_head(1))), scale);
  const float cap = node.Float("softcap", 0);
  const Ref capped =
      cap > 0 ? p.Mul(p.Unary("tanh", p.Div(products, cap)), cap) : products;
  const Ref scores = Masked(p, node, capped, all);
  const Ref weights = AttentionWeights(p, scores);
  const Ref y = p.MatMul(weights, per_query_head(2));
  const Refs stages = {products, capped, scores, weights};
  const int64_t shown = node.Int("qk_matmul_output_mode", 0);
  if (shown < 0 || shown >= std::ssize(stages)) {
    Refuse("qk_matmul_output_mode must be from 0 to 3");
  }
  node.further_outputs = {present[0], present[1], stages[shown]};
  if (node.Input(0)->rank() == 4) return y;
  const Ref merged = p.Transpose(y, {0, 2, 1, 3});
  return p.Reshape(merged,
                   {y->shape[0], y->shape[2], y->shape[1] * y->shape[3]});
}

void AddProductOperators(Operators& operators) {
  operators.insert({{"Attention", Attention},
                    {"Einsum", Einsum},
                    {"Gemm", Gemm},
                    {"MatMul", [](Program& p, NodeReader& c) {
                       return p.MatMul(c.Input(0), c.Input(1));
                     }}});
}

}  // namespace reflexd::onnx_import
