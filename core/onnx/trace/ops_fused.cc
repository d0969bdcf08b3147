// The operators that ONNX Runtime's optimizers write in place of several of
// ONNX's own. Each is taken apart again.

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "core/base/text.h"
#include "core/onnx/trace/node_reader.h"

namespace reflexd::onnx_import {
namespace {

Ref WithBias(Program& p, NodeReader& node, Ref x, size_t index) {
  const Ref bias = node.OptionalInput(index);
  return bias != nullptr ? p.Add(x, bias) : x;
}

// `y` after the operator that the attribute "activation" names.
Ref Activated(Program& p, NodeReader& node, Ref y, const Attributes& settings) {
  const std::string name = node.Text("activation", "");
  if (name.empty()) return y;
  for (const char* known :
       {"Celu", "Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Selu",
        "Sigmoid", "Softplus", "Softsign", "Tanh", "ThresholdedRelu"}) {
    if (name == known) return node.LowerAs(p, name, {y}, settings);
  }
  Refuse("the activation %s is not supported", Quote(name));
}

Ref FusedGemm(Program& p, NodeReader& node) {
  const Ref y = node.LowerAs(
      p, "Gemm", {node.Input(0), node.Input(1), node.OptionalInput(2)});
  return Activated(p, node, y,
                   {{"alpha", node.Find("activation_alpha")},
                    {"beta", node.Find("activation_beta")},
                    {"gamma", node.Find("activation_gamma")}});
}

Ref FusedConv(Program& p, NodeReader& node) {
  Ref y = node.LowerAs(p, "Conv",
                       {node.Input(0), node.Input(1), node.OptionalInput(2)});
  y = WithBias(p, node, y, 3);
  const Attribute* list = node.Find("activation_params");
  const std::vector<float> numbers = list ? list->floats : std::vector<float>();
  if (node.Text("activation", "") == "Clip" && numbers.size() == 2) {
    return p.Binary("minimum", p.Binary("maximum", y, numbers[0]), numbers[1]);
  }
  constexpr std::array kNames = {"alpha", "beta"};
  if (numbers.size() > kNames.size()) {
    Refuse("it has more than two activation_params");
  }
  std::array<Attribute, kNames.size()> values;
  Attributes settings;
  for (size_t i = 0; i < numbers.size(); ++i) {
    values[i].floats = {numbers[i]};
    settings[kNames[i]] = &values[i];
  }
  return Activated(p, node, y, settings);
}

Ref FusedMatMul(Program& p, NodeReader& node) {
  const auto operand = [&](size_t index, const char* letter) {
    Ref x = node.Input(index);
    // The first axis holds the rows, and moves behind those of the batch.
    if (node.Int(absl::StrCat("transBatch", letter), 0) != 0 && x->rank() > 2) {
      Ints axes = Iota(x->rank());
      std::rotate(axes.begin(), axes.begin() + 1, axes.end() - 1);
      x = p.Transpose(x, axes);
    }
    const bool transposed = node.Int(absl::StrCat("trans", letter), 0) != 0;
    return transposed && x->rank() > 1 ? p.SwapLastAxes(x) : x;
  };
  const Ref a = operand(0, "A");
  return p.Mul(p.MatMul(a, operand(1, "B")), node.Float("alpha", 1));
}

Ref QuickGelu(Program& p, NodeReader& node) {
  const Ref x = node.Input(0);
  return p.Mul(x, p.Unary("sigmoid", p.Mul(x, node.Float("alpha", 1.702F))));
}

Ref NhwcMaxPool(Program& p, NodeReader& node) {
  const Ref x = p.Transpose(node.Input(0), {0, 3, 1, 2});
  return p.Transpose(node.LowerAs(p, "MaxPool", {x}), {0, 2, 3, 1});
}

// `op` over the last axis. These nodes have a smaller default epsilon.
Ref NormalizedAs(Program& p, NodeReader& node, const char* op,
                 const Refs& inputs) {
  const Attribute epsilon = {.floats = {node.Float("epsilon", 1e-12F)}};
  return node.LowerAs(p, op, inputs, {{"epsilon", &epsilon}});
}

// Its further outputs are the mean, the inverse deviation and the sum.
Ref SkipLayerNormalization(Program& p, NodeReader& node) {
  const bool simplified = node.op().find("Simplified") != std::string::npos;
  const Ref x = WithBias(p, node, node.Input(0), simplified ? 3 : 4);
  const Ref sum = p.Add(x, node.Input(1));
  const Ref y =
      simplified
          ? NormalizedAs(p, node, "RMSNormalization", {sum, node.Input(2)})
          : NormalizedAs(p, node, "LayerNormalization",
                         {sum, node.Input(2), node.OptionalInput(3)});
  if (node.output_count() > 1) {
    node.further_outputs = {p.Reduce("mean", sum, {sum->rank() - 1}),
                            node.further_outputs.back(), sum};
  }
  return y;
}

// Its further outputs are the number of real tokens and the sum.
Ref EmbedLayerNormalization(Program& p, NodeReader& node) {
  node.Ignore({"mask_index_type"});
  const Ref ids = node.Input(0);
  if (ids->rank() != 2) Refuse("its ids must be [batch, tokens]");
  Ref places = node.OptionalInput(8);
  if (places == nullptr) places = p.Integers({ids->shape[1]}, std::identity());
  Ref sum = p.Gather(node.Input(2), ids, 0);
  sum = p.Add(sum, p.Gather(node.Input(3), places, 0));
  if (const Ref segments = node.OptionalInput(1)) {
    sum = p.Add(sum, p.Gather(node.Input(4), segments, 0));
  }
  const Ref y = NormalizedAs(p, node, "LayerNormalization",
                             {sum, node.Input(5), node.Input(6)});
  Ref mask = node.OptionalInput(7);
  if (mask == nullptr) mask = p.Expand(p.Scalar(0, Type::kInt32), ids->shape);
  const Ref real = p.Cast(p.Binary("equal", mask, 1.0), Type::kInt32);
  node.further_outputs = {
      p.Reshape(p.Reduce("sum", real, {1}), {ids->shape[0]}), sum};
  return y;
}

// Which keys are real, to broadcast against [batch, heads, queries, keys]. A
// mask is the number of keys, or has a 1 for each key or each query and key.
Ref RealKeys(Program& p, Ref mask, int64_t batch, int64_t keys) {
  if (mask->shape == Shape{batch}) {
    return p.Binary("less", p.Integers({keys}, std::identity()),
                    p.Reshape(mask, {batch, 1, 1, 1}));
  }
  if (mask->rank() != 2 && mask->rank() != 3) {
    Refuse("a mask of shape %s is not supported", ShapeText(mask->shape));
  }
  const int64_t queries = mask->rank() == 3 ? mask->shape[1] : 1;
  return p.Binary("less", p.Scalar(0, mask->type),
                  p.Reshape(mask, {batch, 1, queries, keys}));
}

// Of queries, keys and values as [batch, tokens, heads * size]. `offsets` are
// added to the scores. They and `mask` may be null.
Ref Attended(Program& p, NodeReader& node, Refs operands, Ref mask,
             Ref offsets) {
  if (std::ranges::any_of(operands, [](Ref x) { return x->rank() != 3; })) {
    Refuse("its queries, keys and values must be [batch, tokens, features]");
  }
  const Shape& keys = operands[1]->shape;
  if (node.Int("unidirectional", 0) != 0 && keys[1] != operands[0]->shape[1]) {
    Refuse("a unidirectional node needs a key for each query");
  }
  const Ref hidden = p.Scalar(node.Float("mask_filter_value", -10000));
  if (mask != nullptr) {
    const Ref masking =
        p.Select(RealKeys(p, mask, keys[0], keys[1]), p.Scalar(0), hidden);
    offsets = offsets != nullptr ? p.Add(offsets, masking) : masking;
  }
  operands.push_back(offsets);
  const Ref y = node.LowerAs(
      p, "Attention", operands,
      {{"q_num_heads", node.Find("num_heads")},
       {"kv_num_heads", node.Find("num_heads")},
       {"is_causal", node.Find("unidirectional")},
       {"scale", node.Float("scale", 0) != 0 ? node.Find("scale") : nullptr}});
  node.further_outputs.clear();  // The cache has another form here.
  return y;
}

// With the projection that makes the queries, the keys and the values.
Ref ProjectedAttention(Program& p, NodeReader& node) {
  // These say how to use a cache or rotate, and both are refused.
  node.Ignore({"past_present_share_buffer", "rotary_embedding_dim"});
  if (node.Int("do_rotary", 0) != 0) Refuse("do_rotary is not supported");
  const Ref all = WithBias(p, node, p.MatMul(node.Input(0), node.Input(1)), 2);
  const int64_t last = Axis(-1, all->rank());
  const Ints sizes =
      node.List("qkv_hidden_sizes", Ints(3, all->shape[last] / 3));
  if (sizes.size() != 3) Refuse("it needs three qkv_hidden_sizes");
  return Attended(p, node, Cut(p, all, last, sizes), node.OptionalInput(3),
                  node.OptionalInput(5));
}

Ref MultiHeadAttention(Program& p, NodeReader& node) {
  Refs operands = {node.Input(0), node.Input(1), node.Input(2)};
  if (const Ref bias = node.OptionalInput(3)) {
    Ints sizes;
    for (const Ref x : operands) sizes.push_back(x->shape[Axis(-1, x->rank())]);
    const Refs parts = Cut(p, bias, 0, sizes);
    for (size_t i = 0; i < parts.size(); ++i) {
      operands[i] = p.Add(operands[i], parts[i]);
    }
  }
  return Attended(p, node, operands, node.OptionalInput(4),
                  node.OptionalInput(5));
}

// A wrong guess at the size of the blocks would give plausible results.
Ref RefuseBlockedChannels(Program& /*p*/, NodeReader& /*node*/) {
  Refuse(
      "ONNX Runtime has laid its channels out for one processor, and the file "
      "does not say which; save it with ORT_ENABLE_EXTENDED, or use the "
      "original");
}

}  // namespace

void AddFusedOperators(Operators& operators) {
  const std::pair<const char*, Lowering> contributed[] = {
      {"Attention", ProjectedAttention},
      {"BiasGelu",
       [](Program& p, NodeReader& c) {
         return p.Unary("gelu", p.Add(c.Input(0), c.Input(1)));
       }},
      {"EmbedLayerNormalization", EmbedLayerNormalization},
      {"FastGelu",
       [](Program& p, NodeReader& c) {
         return p.Unary("gelu_tanh", WithBias(p, c, c.Input(0), 1));
       }},
      {"FusedConv", FusedConv},
      {"FusedGemm", FusedGemm},
      {"FusedMatMul", FusedMatMul},
      {"Gelu",
       [](Program& p, NodeReader& c) { return p.Unary("gelu", c.Input(0)); }},
      {"MultiHeadAttention", MultiHeadAttention},
      {"NhwcMaxPool", NhwcMaxPool},
      {"QuickGelu", QuickGelu},
      {"SkipLayerNormalization", SkipLayerNormalization},
      {"SkipSimplifiedLayerNormalization", SkipLayerNormalization}};
  for (const auto& [name, lowering] : contributed) {
    operators[absl::StrCat(kContrib, name)] = lowering;
  }
  for (const char* name :
       {"AveragePool", "Conv", "GlobalAveragePool", "GlobalMaxPool", "MaxPool",
        "ReorderInput", "ReorderOutput", "Upsample"}) {
    operators[absl::StrCat(kContrib, "nchwc.", name)] = RefuseBlockedChannels;
  }
}

}  // namespace reflexd::onnx_import
