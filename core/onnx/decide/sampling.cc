#include "core/onnx/decide/sampling.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "core/base/text.h"
#include "core/onnx/decide/cells.h"
#include "core/onnx/decide/noise_roles.h"
#include "core/onnx/terms/rewriter.h"

namespace reflexd::onnx_import {
namespace {

// A Sample layer has an op for each.
constexpr size_t kMaxChoices = 256;

// (hard - soft) + soft, which only gives a choice the gradient of its softmax.
Refs WithoutStraightThrough(Program& p, const Refs& outputs) {
  return Rewriter(p).Run(outputs, [](Ref, Ref term) {
    return EitherOrder(term, "add", [](Ref difference, Ref soft) -> Ref {
      const bool cancels = soft->random != nullptr &&
                           soft->op == Op::kSoftmax &&
                           difference->is(Op::kBinary, "subtract") &&
                           difference->inputs[1] == soft;
      return cancels ? difference->inputs[0] : nullptr;
    });
  });
}

// Whether it seems to tell of an action, as a log-probability or a value does.
bool IsAside(const std::string& name, Ref term) {
  const std::string lower = absl::AsciiStrToLower(name);
  return absl::StrContains(lower, "prob") || absl::StrContains(lower, "logp") ||
         (term->size() == 1 && !absl::StrContains(lower, "act"));
}

// Makes kSamples, where noise has no other reader that would lose it.
class SampleFinder {
 public:
  SampleFinder(Program& program, const NoiseRoles& roles)
      : p_(program), roles_(roles), rewriter_(program) {}

  Refs Run(const Refs& outputs) {
    return rewriter_.Run(outputs, [&](Ref old, Ref) -> Ref {
      if (old->random == nullptr) return nullptr;
      if (old->is(Op::kUnary, "tanh")) return Squashed(old);
      if (old->is(Op::kReduce, "argmax")) return Categorical(old);
      if (old->op == Op::kConcat) return JoinedChoices(old);
      return Gaussian(old);
    });
  }

  bool limits_stddev() const { return limits_stddev_; }

 private:
  Ref Flat(Ref x, const Shape& shape) {
    return p_.Reshape(p_.Expand(x, shape), {ElementCount(shape)});
  }

  Ref Sample(const char* distribution, Ref draw, Refs inputs,
             Ints choices = {}) {
    const Shape shape =
        choices.empty() ? inputs[0]->shape : Shape{std::ssize(choices)};
    return p_.Make({.op = Op::kSample,
                    .type = choices.empty() ? Type::kFloat : Type::kInt64,
                    .shape = shape,
                    .inputs = std::move(inputs),
                    .function = distribution,
                    .axes = std::move(choices),
                    .numbers = draw->numbers});
  }

  // The kSample that `old` has become, if nothing else reads it. Or null.
  Ref OwnSample(Ref old) const {
    for (; old->random != nullptr && roles_.HasOneReader(old);
         old = old->inputs[0]) {
      if (old->op == Op::kReshape ||
          (old->op == Op::kCast && BitsOf(old->type) >= 32 &&
           old->inputs[0]->type != Type::kFloat))
        continue;
      const Ref sample = Unreshaped(rewriter_.Rewritten(old));
      return sample->op == Op::kSample ? sample : nullptr;
    }
    return nullptr;
  }

  // What one normal draw is multiplied by to give `noise`, each flat.
  std::optional<Refs> FactorsOf(Ref noise) {
    Refs factors;
    while (roles_.HasOneReader(noise)) {
      if (noise->op == Op::kRandom) {
        if (DistributionOf(noise) != Distribution::kNormal) break;
        return factors;
      }
      const bool swapped = noise->inputs[0]->random == nullptr;
      const Ref inner = noise->inputs[swapped ? noise->inputs.size() - 1 : 0];
      if (inner->size() != noise->size()) break;
      if (noise->op == Op::kBinary) {
        const Ref other = noise->inputs[swapped ? 0 : 1];
        const bool adds = noise->function == "add";
        if (other->random != nullptr ||
            (!adds && noise->function != "multiply"))
          break;
        if (!IsFilled(p_, other) || other->at(0) != (adds ? 0.0F : 1.0F)) {
          if (adds) break;
          factors.push_back(Flat(other, noise->shape));
        }
      } else if (noise->op != Op::kReshape) {
        break;
      }
      noise = inner;
    }
    return std::nullopt;
  }

  // Null unless it is known to be positive.
  Ref LogOf(Ref stddev) {
    if (stddev->constant()) {
      const Ref log = p_.Unary("log", stddev);
      return FindNonFinite(log->values->floats) ? nullptr : log;
    }
    const Ref head = Unreshaped(stddev);
    if (const Ref log = Argument(head, "exp"))
      return p_.Reshape(log, stddev->shape);
    const Ref floored = EitherOrder(head, "add", [](Ref x, Ref floor) {
      return Number(floor).value_or(-1) >= 0 ? x : nullptr;
    });
    return IsOneOf(floored ? floored : head, Op::kUnary,
                   {"softplus", "sigmoid"})
               ? p_.Unary("log", stddev)
               : nullptr;
  }

  Ref Gaussian(Ref old) {
    return EitherOrder(old, "add", [&](Ref mean, Ref noise) -> Ref {
      if (!IsComputed(mean) || noise->random == nullptr ||
          noise->size() != old->size())
        return nullptr;
      const std::optional<Refs> factors = FactorsOf(noise);
      if (!factors) return nullptr;
      Ref stddev =
          factors->empty() ? Flat(p_.Scalar(1), old->shape) : factors->front();
      for (size_t i = 1; i < factors->size(); ++i)
        stddev = p_.Mul(stddev, (*factors)[i]);
      const Ref log = LogOf(stddev);
      if (log == nullptr) return nullptr;
      limits_stddev_ |= !log->constant();
      return Sample("gaussian", noise->random, {Flat(mean, old->shape), log});
    });
  }

  Ref Squashed(Ref old) {
    const Ref sample = OwnSample(old->inputs[0]);
    if (sample == nullptr || sample->function != "gaussian") return nullptr;
    Recipe recipe = *sample;
    recipe.function = "squashed_gaussian";
    return p_.Make(std::move(recipe));
  }

  // Whether `noise`, or its logarithm, times `sign` is Gumbel's.
  bool IsGumbel(Ref noise, bool logs, double sign) const {
    const Curve* curve = roles_.CurveOf(noise);
    if (curve == nullptr || !roles_.IsUsedOnce(curve->draw) ||
        DistributionOf(curve->draw) != Distribution::kUniform) {
      return false;
    }
    const auto fits = [&](bool mirrored) {  // U and 1 - U are alike.
      for (int i = 0; i < 3; ++i) {
        const double value = curve->values->at(mirrored ? 2 - i : i);
        const double error = sign * (logs ? std::log(value) : value) +
                             std::log(-std::log(double{kUniformProbes[i]}));
        if (!(std::abs(error) < 1e-3)) return false;
      }
      return true;
    };
    return fits(false) || fits(true);
  }

  // The logarithm of a softmax has no gradient once a class is very unlikely.
  // So it takes off what changes no probability among the values of `x`.
  static std::pair<Ref, bool> Unnormalized(Ref x, bool is_log) {
    for (;;) {
      const auto spans_all = [&](const char* function) {
        return x->is(Op::kSoftmax, function) &&
               x->shape[x->axes[0]] == x->size();
      };
      if (is_log ? x->is(Op::kUnary, "log") : spans_all("softmax")) {
        is_log = !is_log;
      } else if (x->op != Op::kReshape &&
                 !(is_log && spans_all("log_softmax")) &&
                 !(x->is(Op::kBinary, is_log ? "subtract" : "divide") &&
                   x->inputs[1]->size() == 1 &&
                   (is_log || x->inputs[1]->is(Op::kReduce, "sum")))) {
        return {x, is_log};
      }
      x = x->inputs[0];
    }
  }

  Ref Categorical(Ref old) {
    Ref scores = old->inputs[0];
    const int64_t classes = scores->shape[old->axes[0]];
    const auto choices = static_cast<size_t>(old->size());
    if (Product(scores->shape, old->axes[0], scores->rank()) != classes ||
        choices > kMaxChoices) {
      return nullptr;
    }
    // Neither a softmax nor a temperature changes which is the largest.
    while (roles_.HasOneReader(scores)) {
      const auto [cooled, factor] = Scaled(scores);
      if (cooled != scores && factor > 0) {
        scores = cooled;
      } else if (scores->op == Op::kSoftmax &&
                 scores->shape == old->inputs[0]->shape &&
                 scores->axes == old->axes) {
        scores = scores->inputs[0];
      } else {
        return scores->op == Op::kBinary
                   ? OfScores(scores, Ints(choices, classes))
                   : nullptr;
      }
    }
    return nullptr;
  }

  Ref OfScores(Ref scores, Ints choices) {
    const std::string& operation = scores->function;
    const bool swapped = operation == "add" && IsComputed(scores->inputs[1]);
    Ref x = scores->inputs[swapped ? 1 : 0];
    const Ref noise = scores->inputs[swapped ? 0 : 1];
    bool is_log = operation != "divide";  // Or chances race exponential noise.
    if ((is_log && operation != "add" && operation != "subtract") ||
        !IsComputed(x) || noise->size() != scores->size() ||
        !IsGumbel(noise, !is_log, operation == "add" ? 1 : -1)) {
      return nullptr;
    }
    if (choices.size() == 1 && x->size() == scores->size()) {
      std::tie(x, is_log) = Unnormalized(x, is_log);
      x = p_.Reshape(x, scores->shape);
    }
    return Sample("categorical", noise->random,
                  {Flat(is_log ? x : p_.Unary("log", x), scores->shape)},
                  std::move(choices));
  }

  // The branches of a discrete action, as the one layer that a learner takes.
  Ref JoinedChoices(Ref old) {
    if (Product(old->shape, 0, old->axes[0]) != 1) return nullptr;
    Refs logits;
    Ints choices;
    for (const Ref part : old->inputs) {
      const Ref sample = OwnSample(part);
      if (sample == nullptr || sample->function != "categorical")
        return nullptr;
      logits.push_back(sample->inputs[0]);
      choices.insert(choices.end(), sample->axes.begin(), sample->axes.end());
    }
    if (choices.size() > kMaxChoices) return nullptr;
    return p_.Cast(Sample("categorical", old->random, {p_.Concat(logits, 0)},
                          std::move(choices)),
                   old->type);
  }

  Program& p_;
  const NoiseRoles& roles_;
  Rewriter rewriter_;
  bool limits_stddev_ = false;
};

// A draw that does more than perturb an action, or null.
Ref FindSamplersNoise(const NoiseRoles& roles,
                      const std::vector<NamedTerm>& ports, const Refs& outputs,
                      const States& states) {
  std::set<size_t> unserved;
  for (const StatePair& pair : states.pairs) {
    if (!pair.served) unserved.insert(pair.output);
  }
  Refs actions;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Ref output = outputs[i];
    if (output->random == nullptr || unserved.contains(i)) continue;
    if (roles.Of(output) == Role::kAction) {
      actions.push_back(output);
    } else if (!IsAside(ports[i].name, output)) {
      return output->random;
    }
  }
  const Refs needed = Reachable(actions);
  const std::set<Ref> acting(needed.begin(), needed.end());
  for (const Ref term : Reachable(outputs)) {
    if (term->op == Op::kRandom &&
        (!acting.contains(term) || term->turn != nullptr))
      return term;
  }
  return nullptr;
}

}  // namespace

Sampling DecideOnSampling(Program& program,
                          const std::vector<NamedTerm>& outputs,
                          const States& states) {
  const auto sampled = std::ranges::find_if(
      outputs, [](const NamedTerm& output) { return output.term->random; });
  if (sampled == outputs.end()) return {TermsOf(outputs)};
  const Refs terms = WithoutStraightThrough(program, TermsOf(outputs));
  for (const Ref term : Reachable(terms)) {
    if (term->op == Op::kRandom &&
        DistributionOf(term) == Distribution::kOfDropout)
      Refuse("%s is in training mode; call eval() before exporting",
             term->origin);
  }
  const NoiseRoles roles(program, terms);
  if (const Ref draw = FindSamplersNoise(roles, outputs, terms, states)) {
    return {terms, true,
            absl::StrFormat(
                "Every step draws random numbers, whether it explores or not, "
                "since the noise of %s does more than perturb an action. "
                "That suits a sampler, such as a diffusion policy. Otherwise, "
                "export the deterministic policy.",
                draw->origin)};
  }
  SampleFinder finder(program, roles);
  Sampling sampling{finder.Run(terms)};
  sampling.notice = absl::StrFormat(
      "Output %s is sampled by %s. A plain session gets the mean or the "
      "likeliest choice, and one that explores gets a sample.%s",
      Quote(sampled->name), sampled->term->random->origin,
      finder.limits_stddev()
          ? " The logarithm of its stddev is kept within -20 to 2."
          : "");
  return sampling;
}

}  // namespace reflexd::onnx_import
