// Operators that work on each element, and those that draw random numbers.

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "core/base/text.h"
#include "core/formats/onnx/call.h"

namespace reflexd::onnx_import {
namespace {

// For operators whose name, in lower case, is that of an activation.
Ref Activation(Program& p, Call& call) {
  return p.Unary(absl::AsciiStrToLower(call.op()), call.Input(0));
}

Ref Clamp(Program& p, Ref x, double lower, double upper) {
  return p.Binary("minimum", p.Binary("maximum", x, lower), upper);
}

Ref Selu(Program& p, Call& call) {
  constexpr float kAlpha = 1.67326319F;
  constexpr float kGamma = 1.05070102F;
  const float alpha = call.Float("alpha", kAlpha);
  const float gamma = call.Float("gamma", kGamma);
  if (alpha == kAlpha && gamma == kGamma) return p.Unary("selu", call.Input(0));
  return p.Mul(p.Unary("elu", call.Input(0), alpha), gamma);
}

Ref Celu(Program& p, Call& call) {
  const float alpha = call.Float("alpha", 1);
  if (alpha <= 0) Refuse("an alpha of %g is not supported", alpha);
  return p.Mul(p.Unary("elu", p.Div(call.Input(0), alpha), 1), alpha);
}

Ref HardSigmoid(Program& p, Call& call) {
  const float alpha = call.Float("alpha", 0.2F);
  const float beta = call.Float("beta", 0.5F);
  const Ref x = call.Input(0);
  if (alpha == 1.0F / 6 && beta == 0.5F) return p.Unary("hard_sigmoid", x);
  return Clamp(p, p.Add(p.Mul(x, alpha), beta), 0, 1);
}

Ref Gelu(Program& p, Call& call) {
  const std::string form = call.Text("approximate", "none");
  if (form != "none" && form != "tanh") {
    Refuse("the approximation %s is not supported", Quote(form));
  }
  return p.Unary(form == "tanh" ? "gelu_tanh" : "gelu", call.Input(0));
}

Ref Swish(Program& p, Call& call) {
  const Ref x = call.Input(0);
  return p.Mul(x, p.Unary("sigmoid", p.Mul(x, call.Float("alpha", 1))));
}

Ref PRelu(Program& p, Call& call) {
  const Ref x = call.Input(0);
  const Ref slope = call.Input(1);
  if (x->type == Type::kFloat && slope->constant() && slope->size() == 1 &&
      std::isfinite(slope->at(0))) {
    return p.Unary("leaky_relu", x, slope->at(0));
  }
  return p.Select(p.Binary("less", x, 0.0), p.Mul(x, slope), x);
}

Ref ThresholdedRelu(Program& p, Call& call) {
  const Ref x = call.Input(0);
  return p.Select(p.Binary("less_equal", x, call.Float("alpha", 1)),
                  p.Scalar(0, x->type), x);
}

Ref Shrink(Program& p, Call& call) {
  const Ref x = p.CastExactly(call.Input(0), Type::kFloat);
  const Ref shrunk = p.Select(
      p.Binary("less_equal", p.Unary("abs", x), call.Float("lambd", 0.5F)),
      p.Scalar(0), p.Sub(x, p.Mul(p.Unary("sign", x), call.Float("bias", 0))));
  return p.CastExactly(shrunk, call.Input(0)->type);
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

Ref Asinh(Program& p, Call& call) {
  const Ref x = call.Input(0);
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

Ref Acosh(Program& p, Call& call) {
  const Ref x = call.Input(0);
  const Ref above = p.Sub(p.Binary("minimum", x, kLogarithmicFrom), 1.0);
  const Ref root =
      p.Mul(p.Unary("sqrt", above), p.Unary("sqrt", p.Add(above, 2.0)));
  return p.Add(LogOfOnePlus(p, p.Add(above, root)), LogOfRest(p, x));
}

Ref Atanh(Program& p, Call& call) {
  const Ref x = call.Input(0);
  return p.Mul(p.Sub(LogOfOnePlus(p, x), LogOfOnePlus(p, p.Unary("negate", x))),
               0.5);
}

Ref SinhOrCosh(Program& p, Call& call) {
  const Ref x = call.Input(0);
  const Ref cosh = p.Mul(
      p.Add(p.Unary("exp", x), p.Unary("exp", p.Unary("negate", x))), 0.5);
  // The difference of the exponentials would cancel near zero.
  return call.op() == "Cosh" ? cosh : p.Mul(cosh, p.Unary("tanh", x));
}

Ref Pow(Program& p, Call& call) {
  const Ref base = call.Input(0);
  const Ref exponent = call.Input(1);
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

Ref IsInf(Program& p, Call& call) {
  const Ref x = call.Input(0);
  const auto equals = [&](const char* wanted, double infinity) {
    return p.Mul(p.Binary("equal", x, infinity),
                 call.Int(wanted, 1) != 0 ? 1.0 : 0.0);
  };
  const Ref positive = equals("detect_positive", INFINITY);
  return p.Binary("maximum", positive, equals("detect_negative", -INFINITY));
}

Ref Clip(Program& p, Call& call) {
  Ref x = call.Input(0);
  if (call.opset() < 11) {
    return Clamp(p, x, call.Float("min", -INFINITY),
                 call.Float("max", INFINITY));
  }
  if (const Ref lower = call.OptionalInput(1))
    x = p.Binary("maximum", x, lower);
  if (const Ref upper = call.OptionalInput(2))
    x = p.Binary("minimum", x, upper);
  return x;
}

constexpr std::pair<const char*, const char*> kOperations[] = {
    {"Add", "add"},      {"Sum", "add"},     {"Sub", "subtract"},
    {"Mul", "multiply"}, {"Div", "divide"},  {"Min", "minimum"},
    {"Max", "maximum"},  {"And", "minimum"}, {"Or", "maximum"},
    {"Equal", "equal"},  {"Less", "less"},   {"LessOrEqual", "less_equal"},
    {"Mean", "add"}};

Ref Arithmetic(Program& p, Call& call) {
  const std::string& op = call.op();
  const bool any_count =
      op == "Sum" || op == "Mean" || op == "Min" || op == "Max";
  const Refs inputs =
      any_count ? call.AllInputs() : Refs{call.Input(0), call.Input(1)};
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

Ref Greater(Program& p, Call& call) {
  return p.Binary(call.op() == "Greater" ? "less" : "less_equal", call.Input(1),
                  call.Input(0));
}

Ref Random(Program& p, Call& call, Type type, Shape shape) {
  call.Ignore({"seed", "mean", "scale", "low", "high"});
  return p.Make({Op::kRandom,
                 call.TypeNamed("dtype", type),
                 std::move(shape),
                 {},
                 call.op()});
}

Ref RandomOfShape(Program& p, Call& call) {
  return Random(p, call, Type::kFloat, call.List("shape", {}));
}

Ref RandomLike(Program& p, Call& call) {
  return Random(p, call, call.Input(0)->type, call.Input(0)->shape);
}

Ref Multinomial(Program& p, Call& call) {
  const Ref x = call.Input(0);
  return Random(p, call, Type::kInt32,
                {x->shape[Axis(0, x->rank())], call.Int("sample_size", 1)});
}

Ref Dropout(Program& p, Call& call) {
  call.Ignore({"ratio", "seed"});
  const Ref x = call.Input(0);
  const Ref ratio = call.OptionalInput(1);
  const bool training =
      call.OptionalInput(2) != nullptr && call.KnownInt(2) != 0;
  if (training && !(ratio != nullptr && ratio->constant() &&
                    ratio->size() == 1 && ratio->at(0) == 0)) {
    call.further_outputs = {Random(p, call, Type::kBool, x->shape)};
    return Random(p, call, x->type, x->shape);
  }
  if (call.output_count() > 1) {
    call.further_outputs = {p.Expand(p.Scalar(1, Type::kBool), x->shape)};
  }
  return x;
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
      {"Bernoulli", RandomLike},
      {"Cast",
       [](Program& p, Call& c) {
         c.Ignore({"saturate", "round_mode"});
         return p.Cast(c.Input(0), c.TypeNamed("to"));
       }},
      {"CastLike",
       [](Program& p, Call& c) {
         c.Ignore({"saturate", "round_mode"});
         return p.Cast(c.Input(0), c.Input(1)->type);
       }},
      {"Celu", Celu},
      {"Clip", Clip},
      {"Cosh", SinhOrCosh},
      {"Dropout", Dropout},
      {"Elu",
       [](Program& p, Call& c) {
         return p.Unary("elu", c.Input(0), c.Float("alpha", 1));
       }},
      {"Gelu", Gelu},
      {"Greater", Greater},
      {"GreaterOrEqual", Greater},
      {"HardSigmoid", HardSigmoid},
      {"HardSwish",
       [](Program& p, Call& c) { return p.Unary("hard_swish", c.Input(0)); }},
      {"Identity", [](Program&, Call& c) { return c.TensorOrSequence(0); }},
      {"IsInf", IsInf},
      {"IsNaN",
       [](Program& p, Call& c) {
         return p.Not(p.Binary("equal", c.Input(0), c.Input(0)));
       }},
      {"LeakyRelu",
       [](Program& p, Call& c) {
         return p.Unary("leaky_relu", c.Input(0), c.Float("alpha", 0.01F));
       }},
      {"Mod",
       [](Program& p, Call& c) {
         return p.Binary(c.Int("fmod", 0) != 0 ? "fmod" : "remainder",
                         c.Input(0), c.Input(1));
       }},
      {"Multinomial", Multinomial},
      {"Neg",
       [](Program& p, Call& c) { return p.Unary("negate", c.Input(0)); }},
      {"Not", [](Program& p, Call& c) { return p.Not(c.Input(0)); }},
      {"PRelu", PRelu},
      {"Pow", Pow},
      {"RandomNormal", RandomOfShape},
      {"RandomNormalLike", RandomLike},
      {"RandomUniform", RandomOfShape},
      {"RandomUniformLike", RandomLike},
      {"Reciprocal",
       [](Program& p, Call& c) { return p.Div(p.Scalar(1), c.Input(0)); }},
      {"Selu", Selu},
      {"Shrink", Shrink},
      {"Sinh", SinhOrCosh},
      {"Swish", Swish},
      {"ThresholdedRelu", ThresholdedRelu},
      {"Where",
       [](Program& p, Call& c) {
         return p.Select(c.Input(0), c.Input(1), c.Input(2));
       }},
      {"Xor",
       [](Program& p, Call& c) {
         return p.Not(p.Binary("equal", c.Input(0), c.Input(1)));
       }},
  });
}

}  // namespace reflexd::onnx_import
