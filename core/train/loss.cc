#include "core/train/loss.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/ops/terms.h"

namespace reflexd {
namespace {

using ops::Term;

Term Squared(const Term& x) { return x * x; }

Term Logits(const Term& y) {
  for (const ops::Op& op : y.emitter->program().ops) {
    const auto* softmax = op.As<ops::Softmax>();
    if (softmax != nullptr && op.outputs[0] == y.buffer &&
        softmax->width == y.width()) {
      return y.emitter->View(op.inputs[0], y.shape);
    }
  }
  return y;
}

// Both are [lines, width]. The result has a value for each element or line.
Term Unreduced(const Loss& loss, const Term& y, const Term& target) {
  using enum ops::Reduce::Method;
  switch (loss.kind) {
    case Loss::Kind::kMse:
      return Squared(y - target);
    case Loss::Kind::kHuber: {
      const Term error = y - target;
      const auto delta = static_cast<float>(loss.huber_delta);
      const Term near = Clamp(error, -delta, delta);
      return near * (error - near * 0.5);
    }
    case Loss::Kind::kCrossEntropy: {
      const Term logits = Logits(y);
      const Term shifted = logits - ReduceAxis(kMax, logits, 1);
      const Term sum =
          ReduceAxis(kSum, ops::Apply(Function::kExp, {shifted}), 1);
      return ReduceAxis(
          kSum, target * (ops::Apply(Function::kLog, {sum}) - shifted), 1);
    }
    case Loss::Kind::kGaussianNll:
      break;
  }
  const Term log_deviation = Slice(y, 1, target.width(), target.width());
  const Term distance = (Slice(y, 1, 0, target.width()) - target) *
                        ops::Apply(Function::kExp, {-log_deviation});
  return Squared(distance) * 0.5 + log_deviation;
}

}  // namespace

absl::StatusOr<std::vector<Loss::Target>> Loss::TargetsOf(
    const Graph& graph) const {
  if (!(huber_delta > 0 && huber_delta <= 1e30)) {
    return Invalid("Huber's delta must be above 0, not %g", huber_delta);
  }
  for (const std::string& name : outputs) {
    if (std::ranges::count(graph.outputs(), name, &Port::name) > 0) continue;
    return Invalid("the model has no output %s to train", Quote(name));
  }
  std::vector<Target> targets;
  for (size_t i = 0; i < graph.outputs().size(); ++i) {
    const Port& port = graph.outputs()[i];
    if (!outputs.empty() && !outputs.contains(port.name)) continue;
    Shape shape = graph.shape(port.value);
    const int64_t width = shape.empty() ? 1 : shape.back();
    if (kind == Kind::kCrossEntropy && width < 2) {
      return Invalid(
          "output %s has shape %s, but a cross-entropy needs two classes or "
          "more",
          Quote(port.name), ShapeText(shape));
    }
    if (kind == Kind::kGaussianNll) {
      if (width % 2 != 0) {
        return Invalid(
            "output %s has shape %s, but a Gaussian needs means and as many "
            "logs of standard deviations",
            Quote(port.name), ShapeText(shape));
      }
      shape.back() /= 2;
    }
    targets.push_back({i, port.name, std::move(shape)});
  }
  return targets;
}

Objective Loss::ObjectiveFor(std::vector<Target> targets) const {
  return [loss = *this, targets = std::move(targets)](
             const std::vector<Term>& ys, const auto& new_input) {
    const auto as_lines = [](const Term& x) {
      return Reshape(x, {x.lines(), x.width()});
    };
    std::optional<Term> sum;
    for (const Target& target : targets) {
      const Term each =
          Unreduced(loss, as_lines(ys[target.port]),
                    as_lines(new_input(target.name, target.shape)));
      const Term mean = ReduceAxis(ops::Reduce::Method::kMean,
                                   Reshape(each, {each.size()}), 0);
      sum = sum ? *sum + mean : mean;
    }
    return *sum;
  };
}

}  // namespace reflexd
