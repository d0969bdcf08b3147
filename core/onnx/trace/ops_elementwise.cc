// Operators that work on each element.

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "core/base/text.h"
#include "core/onnx/trace/node_reader.h"

namespace reflexd::onnx_import {
namespace {

// For operators whose name, in lower case, is that of an activation.
Ref Activation(Program& p, NodeReader& node) {
  return p.Unary(absl::AsciiStrToLower(node.op()), node.Input(0));
}

Ref Clamp(Program& p, Ref x, double lower, double upper) {
  return p.Binary("minimum", p.Binary("maximum", x, lower), upper);
}

Ref Selu(Program& p, NodeReader& node) {
  constexpr float kAlpha = 1.67326319F;
  constexpr float kGamma = 1.05070102F;
  const float alpha = node.Float("alpha", kAlpha);
  const float gamma = node.Float("gamma", kGamma);
  if (alpha == kAlpha && gamma == kGamma) return p.Unary("selu", node.Input(0));
  return p.Mul(p.Unary("elu", node.Input(0), alpha), gamma);
}

Ref Celu(Program& p, NodeReader& node) {
  const float alpha = node.Float("alpha", 1);
  if (alpha <= 0) Refuse("an alpha of %g is not supported", alpha);
  return p.Mul(p.Unary("elu", p.Div(node.Input(0), alpha), 1), alpha);
}

Ref HardSigmoid(Program& p, NodeReader& node) {
  const float alpha = node.Float("alpha", 0.2F);
  const float beta = node.Float("beta", 0.5F);
  const Ref x = node.Input(0);
  if (alpha == 1.0F / 6 && beta == 0.5F) return p.Unary("hard_sigmoid", x);
  return Clamp(p, p.Add(p.Mul(x, alpha), beta), 0, 1);
}

Ref Gelu(Program& p, NodeReader& node) {
  const std::string form = node.Text("approximate", "none");
  if (form != "none" && form != "tanh") {
    Refuse("the approximation %s is not supported", Quote(form));
  }
  return p.Unary(form == "tanh" ? "gelu_tanh" : "gelu", node.Input(0));
}

Ref Swish(Program& p, NodeReader& node) {
  const Ref x = node.Input(0);
  return p.Mul(x, p.Unary("sigmoid", p.Mul(x, node.Float("alpha", 1))));
}

Ref PRelu(Program& p, NodeReader& node) {
  const Ref x = node.Input(0);
  const Ref slope = node.Input(1);
  if (x->type == Type::kFloat && slope->constant() && slope->size() == 1 &&
      std::isfinite(slope->at(0))) {
    return p.Unary("leaky_relu", x, slope->at(0));
  }
  return p.Select(p.Binary("less", x, 0.0), p.Mul(x, slope), x);
}

Ref ThresholdedRelu(Program& p, NodeReader& node) {
  const Ref x = node.Input(0);
  return p.Select(p.Binary("less_equal", x, node.Float("alpha", 1)),
                  p.Scalar(0, x->type), x);
}

Ref Shrink(Program& p, NodeReader& node) {
  const Ref x = p.CastExactly(node.Input(0), Type::kFloat);
  const Ref shrunk = p.Select(
      p.Binary("less_equal", p.Unary("abs", x), node.Float("lambd", 0.5F)),
      p.Scalar(0), p.Sub(x, p.Mul(p.Unary("sign", x), node.Float("bias", 0))));
  return p.CastExactly(shrunk, node.Input(0)->type);
}

// log(1 + x). The second part takes back what rounding the sum has added, which
// near zero is a large share of x.
Ref LogOfOnePlus(Program& p, Ref x) {
  const Ref sum = p.Add(x, 1.0);
  const Ref excess = p.Sub(p.Sub(sum, 1.0), x);
  return p.Sub(p.Unary("log", sum),
               p.Div(excess, p.Binary("maximum", sum, 1e-30)));
}

// From here on, asinh and acosh grow as the logarithm does, and their formulas
// would soon overflow.
constexpr double kLogarithmicFrom = 1e9;

Ref LogOfRest(Program& p, Ref x) {
  return p.Unary("log", p.Binary("maximum", p.Div(x, kLogarithmicFrom), 1.0));
}

Ref Asinh(Program& p, NodeReader& node) {
  const Ref x = node.Input(0);
  // Unlike Sign and Abs, this has a gradient at zero.
  const Ref side =
      p.Select(p.Binary("less", x, 0.0), p.Scalar(-1), p.Scalar(1));
  const Ref size = p.Mul(x, side);
  const Ref near = p.Binary("minimum", size, kLogarithmicFrom);
  const Ref square = p.Mul(near, near);
  const Ref root = p.Unary("sqrt", p.Add(square, 1.0));
  const Ref log = LogOfOnePlus(p, p.Add(near, p.Div(square, p.Add(root, 1.0))));
  return p.Mul(p.Add(log, LogOfRest(p, size)), side);
}

Ref Acosh(Program& p, NodeReader& node) {
  const Ref x = node.Input(0);
  const Ref above = p.Sub(p.Binary("minimum", x, kLogarithmicFrom), 1.0);
  const Ref root =
      p.Mul(p.Unary("sqrt", above), p.Unary("sqrt", p.Add(above, 2.0)));
  return p.Add(LogOfOnePlus(p, p.Add(above, root)), LogOfRest(p, x));
}

Ref Atanh(Program& p, NodeReader& node) {
  const Ref x = node.Input(0);
  return p.Mul(p.Sub(LogOfOnePlus(p, x), LogOfOnePlus(p, p.Unary("negate", x))),
               0.5);
}

Ref SinhOrCosh(Program& p, NodeReader& node) {
  const Ref x = node.Input(0);
  const Ref cosh = p.Mul(
      p.Add(p.Unary("exp", x), p.Unary("exp", p.Unary("negate", x))), 0.5);
  // The difference of the exponentials would cancel near zero.
  return node.op() == "Cosh" ? cosh : p.Mul(cosh, p.Unary("tanh", x));
}

Ref Pow(Program& p, NodeReader& node) {
  const Ref base = node.Input(0);
  const Ref exponent = node.Input(1);
  if (base->type == Type::kFloat || exponent->type != Type::kFloat) {
    return p.Binary("power", base, exponent);
  }
  const auto is_count = [](float x) { return x >= 0 && x == std::trunc(x); };
  if (exponent->constant() &&
      std::ranges::all_of(exponent->values->floats, is_count)) {
    return p.Binary("power", base, p.CastExactly(exponent, Type::kInt64));
  }
  return p.CastExactly(
      p.Binary("power", p.CastExactly(base, Type::kFloat), exponent),
      base->type);
}

Ref IsInf(Program& p, NodeReader& node) {
  const Ref x = node.Input(0);
  const auto equals = [&](const char* wanted, double infinity) {
    return p.Mul(p.Binary("equal", x, infinity),
                 node.Int(wanted, 1) != 0 ? 1.0 : 0.0);
  };
  const Ref positive = equals("detect_positive", INFINITY);
  return p.Binary("maximum", positive, equals("detect_negative", -INFINITY));
}

Ref Clip(Program& p, NodeReader& node) {
  Ref x = node.Input(0);
  if (node.opset() < 11) {
    return Clamp(p, x, node.Float("min", -INFINITY),
                 node.Float("max", INFINITY));
  }
  if (const Ref lower = node.OptionalInput(1))
    x = p.Binary("maximum", x, lower);
  if (const Ref upper = node.OptionalInput(2))
    x = p.Binary("minimum", x, upper);
  return x;
}

constexpr std::pair<const char*, const char*> kOperations[] = {
    {"Add", "add"},      {"Sum", "add"},     {"Sub", "subtract"},
    {"Mul", "multiply"}, {"Div", "divide"},  {"Min", "minimum"},
    {"Max", "maximum"},  {"And", "minimum"}, {"Or", "maximum"},
    {"Equal", "equal"},  {"Less", "less"},   {"LessOrEqual", "less_equal"},
    {"Mean", "add"}};

Ref Arithmetic(Program& p, NodeReader& node) {
  const std::string& op = node.op();
  const bool any_count =
      op == "Sum" || op == "Mean" || op == "Min" || op == "Max";
  const Refs inputs =
      any_count ? node.AllInputs() : Refs{node.Input(0), node.Input(1)};
  Ref result = inputs[0];
  for (const auto& [name, operation] : kOperations) {
    if (op != name) continue;
    for (size_t i = 1; i < inputs.size(); ++i) {
      result = p.Binary(operation, result, inputs[i]);
    }
  }
  return op == "Mean" ? p.Div(result, static_cast<double>(inputs.size()))
                      : result;
}

Ref Greater(Program& p, NodeReader& node) {
  return p.Binary(node.op() == "Greater" ? "less" : "less_equal", node.Input(1),
                  node.Input(0));
}

}  // namespace

void AddElementwiseOperators(Operators& operators) {
  for (const char* name :
       {"Abs",  "Acos",  "Asin",     "Atan",     "Ceil", "Cos",   "Erf",
        "Exp",  "Floor", "Log",      "Mish",     "Relu", "Round", "Sigmoid",
        "Sign", "Sin",   "Softplus", "Softsign", "Sqrt", "Tan",   "Tanh"}) {
    operators[name] = Activation;
  }
  for (const auto& [name, operation] : kOperations)
    operators[name] = Arithmetic;
  operators.insert({
      {"Acosh", Acosh},
      {"Asinh", Asinh},
      {"Atanh", Atanh},
      {"Cast",
       [](Program& p, NodeReader& c) {
         c.Ignore({"saturate", "round_mode"});
         return p.Cast(c.Input(0), c.TypeNamed("to"));
       }},
      {"CastLike",
       [](Program& p, NodeReader& c) {
         c.Ignore({"saturate", "round_mode"});
         return p.Cast(c.Input(0), c.Input(1)->type);
       }},
      {"Celu", Celu},
      {"Clip", Clip},
      {"Cosh", SinhOrCosh},
      {"Elu",
       [](Program& p, NodeReader& c) {
         return p.Unary("elu", c.Input(0), c.Float("alpha", 1));
       }},
      {"Gelu", Gelu},
      {"Greater", Greater},
      {"GreaterOrEqual", Greater},
      {"HardSigmoid", HardSigmoid},
      {"HardSwish",
       [](Program& p, NodeReader& c) {
         return p.Unary("hard_swish", c.Input(0));
       }},
      {"Identity",
       [](Program&, NodeReader& c) { return c.TensorOrSequence(0); }},
      {"IsInf", IsInf},
      {"IsNaN",
       [](Program& p, NodeReader& c) {
         return p.Not(p.Binary("equal", c.Input(0), c.Input(0)));
       }},
      {"LeakyRelu",
       [](Program& p, NodeReader& c) {
         return p.Unary("leaky_relu", c.Input(0), c.Float("alpha", 0.01F));
       }},
      {"Mod",
       [](Program& p, NodeReader& c) {
         return p.Binary(c.Int("fmod", 0) != 0 ? "fmod" : "remainder",
                         c.Input(0), c.Input(1));
       }},
      {"Neg",
       [](Program& p, NodeReader& c) { return p.Unary("negate", c.Input(0)); }},
      {"Not", [](Program& p, NodeReader& c) { return p.Not(c.Input(0)); }},
      {"PRelu", PRelu},
      {"Pow", Pow},
      {"Reciprocal",
       [](Program& p, NodeReader& c) {
         return p.Div(p.Scalar(1), c.Input(0));
       }},
      {"Selu", Selu},
      {"Shrink", Shrink},
      {"Sinh", SinhOrCosh},
      {"Swish", Swish},
      {"ThresholdedRelu", ThresholdedRelu},
      {"Where",
       [](Program& p, NodeReader& c) {
         return p.Select(c.Input(0), c.Input(1), c.Input(2));
       }},
      {"Xor",
       [](Program& p, NodeReader& c) {
         return p.Not(p.Binary("equal", c.Input(0), c.Input(1)));
       }},
  });
}

}  // namespace reflexd::onnx_import
