// Operators that draw random numbers. Each becomes arithmetic on standard
// normal or uniform noise, which is fresh each time that its node runs.

#include "core/onnx/trace/node_reader.h"

namespace reflexd::onnx_import {
namespace {

Ref Draw(Program& p, NodeReader& node, Distribution distribution, Shape shape) {
  node.Ignore({"seed"});  // A step's key takes its place.
  return p.Random(node.op(), distribution, std::move(shape));
}

Ref RandomFloats(Program& p, NodeReader& node) {
  const bool like = node.op().ends_with("Like");
  if (node.TypeNamed("dtype", like ? node.Input(0)->type : Type::kFloat) !=
      Type::kFloat) {
    Refuse("it can only draw floats");
  }
  const bool normal = node.op().starts_with("RandomNormal");
  const float offset = node.Float(normal ? "mean" : "low", 0);
  const float scale =
      normal ? node.Float("scale", 1) : node.Float("high", 1) - offset;
  Ref x = Draw(p, node, normal ? Distribution::kNormal : Distribution::kUniform,
               like ? node.Input(0)->shape : node.List("shape", {}));
  if (scale != 1) x = p.Mul(x, scale);
  return offset == 0 ? x : p.Add(x, offset);
}

Ref Bernoulli(Program& p, NodeReader& node) {
  const Ref chances = node.Input(0);
  const Ref noise = Draw(p, node, Distribution::kUniform, chances->shape);
  return p.Cast(p.Binary("less", noise, chances),
                node.TypeNamed("dtype", chances->type));
}

// The largest of the logits plus Gumbel's noise is a sample of them.
Ref Multinomial(Program& p, NodeReader& node) {
  const Ref logits = node.Input(0);
  const int64_t count = node.Int("sample_size", 1);
  if (logits->rank() != 2 || count < 1)
    Refuse("it needs logits [batch, classes], and a sample_size of 1 or more");
  const int64_t rows = logits->shape[0];
  const int64_t classes = logits->shape[1];
  const Ref noise =
      Draw(p, node, Distribution::kUniform, {rows, count, classes});
  const Ref scores =
      p.Sub(p.Reshape(logits, {rows, 1, classes}),
            p.Unary("log", p.Unary("negate", p.Unary("log", noise))));
  return p.Cast(p.Reshape(p.Reduce("argmax", scores, {2}), {rows, count}),
                node.TypeNamed("dtype", Type::kInt32));
}

Ref Dropout(Program& p, NodeReader& node) {
  node.Ignore({"ratio", "seed"});
  const Ref x = node.Input(0);
  const Ref ratio = node.OptionalInput(1);
  const bool training =
      node.OptionalInput(2) != nullptr && node.KnownInt(2) != 0;
  if (training && !(ratio != nullptr && ratio->constant() &&
                    ratio->size() == 1 && ratio->at(0) == 0)) {
    const Ref dropped = Draw(p, node, Distribution::kOfDropout, x->shape);
    node.further_outputs = {p.Cast(dropped, Type::kBool)};
    return p.Cast(dropped, x->type);
  }
  if (node.output_count() > 1) {
    node.further_outputs = {p.Expand(p.Scalar(1, Type::kBool), x->shape)};
  }
  return x;
}

}  // namespace

void AddRandomOperators(Operators& operators) {
  operators.insert({{"Bernoulli", Bernoulli},
                    {"Dropout", Dropout},
                    {"Multinomial", Multinomial},
                    {"RandomNormal", RandomFloats},
                    {"RandomNormalLike", RandomFloats},
                    {"RandomUniform", RandomFloats},
                    {"RandomUniformLike", RandomFloats}});
}

}  // namespace reflexd::onnx_import
