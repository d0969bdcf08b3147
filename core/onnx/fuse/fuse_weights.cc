// Moves constant scales, offsets, slices and borders into a neighbouring layer.

#include <algorithm>
#include <cmath>
#include <map>

#include "core/onnx/fuse/fuse.h"

namespace reflexd::onnx_import {
namespace {

// The axes along which a layer has a weight and a bias for each output.
Ints OutputAxes(Ref layer) {
  if (layer->op == Op::kDense) return {layer->rank() - 1};
  if (layer->op == Op::kConvolution) return {1};
  return layer->op == Op::kLayerNorm ? layer->axes : Ints();
}

// `layer` and then `operation` with `constant`, as one layer. Or null.
Ref Absorb(Rewriter& r, const std::set<Ref>& pinned, Ref layer,
           const std::string& operation, Ref constant, int depth = 0) {
  Program& p = r.p;
  if (!constant->constant() || !r.Alone(layer)) return nullptr;
  Recipe recipe = *layer;
  if ((layer->op == Op::kReshape || layer->op == Op::kTranspose) &&
      constant->size() == 1 && depth < 4) {
    recipe.inputs[0] = Absorb(r, pinned, layer->inputs[0], operation,
                              p.Reshape(constant, {}), depth + 1);
    return recipe.inputs[0] != nullptr ? p.Make(recipe) : nullptr;
  }
  // Keras adds a cell's bias after the sum of its two products.
  if (layer->is(Op::kBinary, "add") && operation == "add" && depth == 0) {
    for (Ref& part : recipe.inputs) {
      if (part->shape != layer->shape) continue;
      if (const Ref biased =
              Absorb(r, pinned, part, operation, constant, depth + 1)) {
        part = biased;
        return p.Make(recipe);
      }
    }
  }
  const Ints axes = OutputAxes(layer);
  if (axes.empty()) return nullptr;
  constant = Along(p, constant, layer->shape, axes);
  if (constant == nullptr) return nullptr;
  Refs& inputs = recipe.inputs;
  const bool scales = operation == "multiply" || operation == "divide";
  // Such a layer still takes its own bias.
  if (inputs.size() > 1 && pinned.contains(inputs[1]) &&
      (scales || inputs.size() > 2))
    return nullptr;
  if (inputs.size() < 2)
    inputs.push_back(p.Expand(p.Scalar(1), constant->shape));
  if (inputs.size() < 3 && (!scales || layer->op == Op::kLayerNorm)) {
    inputs.push_back(p.Expand(p.Scalar(0), constant->shape));
  }
  if (scales) {
    Shape column(inputs[1]->rank(), 1);
    column[0] = constant->size();
    inputs[1] = p.Binary(operation, inputs[1], p.Reshape(constant, column));
    if (!AllFinite(p, inputs[1])) return nullptr;
  }
  if (inputs.size() == 3) {
    inputs[2] = p.Binary(operation, inputs[2], constant);
    if (!AllFinite(p, inputs[2])) return nullptr;
  }
  return p.Make(recipe);
}

Ref AbsorbFollowing(Rewriter& r, Ref term, const std::set<Ref>& pinned) {
  const std::string& operation = term->function;
  const auto absorb = [&](Ref layer, Ref constant) {
    return Absorb(r, pinned, layer, operation, constant);
  };
  if (operation == "add" || operation == "multiply") {
    return EitherOrder(term, operation.c_str(), absorb);
  }
  return operation == "subtract" || operation == "divide"
             ? absorb(term->inputs[0], term->inputs[1])
             : nullptr;
}

// Such as an image's division by 255.
Ref AbsorbInputScale(Rewriter& r, Ref layer) {
  const Ref input = layer->inputs[0];
  const auto [x, scale] = Scaled(input);
  if (x == input || !r.Alone(input)) return nullptr;
  Recipe recipe = *layer;
  recipe.inputs[0] = r.p.Reshape(x, input->shape);
  recipe.inputs[1] = r.p.Mul(layer->inputs[1], scale);
  return AllFinite(r.p, recipe.inputs[1]) ? r.p.Make(recipe) : nullptr;
}

Ref AbsorbBorder(Rewriter& r, Ref convolution) {
  const Ref pad = convolution->inputs[0];
  if (pad->op != Op::kPad || !IsNumber(pad->inputs[1], 0)) return nullptr;
  const Ref x = pad->inputs[0];
  if (x->shape[0] != pad->shape[0] || x->shape[1] != pad->shape[1]) {
    return nullptr;
  }
  Recipe recipe = *convolution;
  recipe.inputs[0] = x;
  for (int64_t axis = 2; axis < x->rank(); ++axis) {
    const int64_t before = pad->numbers[axis];
    recipe.window.before[axis - 2] += before;
    recipe.window.after[axis - 2] += pad->shape[axis] - x->shape[axis] - before;
  }
  return r.p.Make(recipe);
}

// Of a head that gives means and deviations, only the means may be read.
Ref DropUnreadOutputs(Rewriter& r, Ref slice, const std::set<Ref>& pinned) {
  const Ref dense = slice->inputs[0];
  if (dense->op != Op::kDense || !r.Alone(dense) ||
      pinned.contains(dense->inputs[1]) ||
      slice->axes[0] != dense->rank() - 1) {
    return nullptr;
  }
  const auto rows = [&](Ref all) {
    return r.p.Slice(all, 0, slice->numbers[0], slice->shape.back(),
                     slice->numbers[1]);
  };
  return r.p.Dense(dense->inputs[0], rows(dense->inputs[1]),
                   dense->inputs.size() > 2 ? rows(dense->inputs[2]) : nullptr);
}

bool IsLinear(Ref term) {
  return term->op == Op::kDense || term->op == Op::kConvolution;
}

// `term` with only its constant inputs.
Recipe ConstantPart(Ref term) {
  Recipe recipe = *term;
  for (Ref& input : recipe.inputs) {
    if (!input->constant()) input = nullptr;
  }
  if (term->op != Op::kSlice) recipe.shape.clear();
  return recipe;
}

// All that might be moved into the weights of `layer`.
std::vector<Recipe> Surroundings(Ref layer,
                                 const std::unordered_map<Ref, Refs>& readers) {
  constexpr int kReach = 12;
  std::vector<Recipe> found(1);
  const Ref input = layer->inputs[0];
  if (Scaled(input).first != input && readers.at(input).size() == 1)
    found[0] = ConstantPart(input);
  Ref term = layer;
  for (int i = 0; i < kReach && readers.at(term).size() == 1; ++i) {
    term = readers.at(term)[0];
    if (term == nullptr) break;
    if (term->op == Op::kReshape || term->op == Op::kTranspose) continue;
    const bool joins_constant =
        IsOneOf(term, Op::kBinary, {"add", "subtract", "multiply", "divide"}) &&
        std::ranges::any_of(term->inputs, &Term::constant);
    if (!joins_constant && term->op != Op::kSlice) break;
    found.push_back(ConstantPart(term));
  }
  return found;
}

}  // namespace

std::set<Ref> PinnedWeights(const Refs& outputs) {
  const Refs terms = Reachable(outputs);
  std::unordered_map<Ref, Refs> readers;  // Null stands for a port.
  for (const Ref output : outputs) readers[output].push_back(nullptr);
  for (const Ref term : terms) {
    for (const Ref input : term->inputs) readers[input].push_back(term);
  }
  std::set<Ref> pinned;
  std::map<Ref, std::vector<Recipe>> first_uses;
  for (const Ref term : terms) {
    if (!IsLinear(term)) continue;
    const std::vector<Recipe> use = Surroundings(term, readers);
    const Ref weights = term->inputs[1];
    if (first_uses.try_emplace(weights, use).first->second != use)
      pinned.insert(weights);
  }
  return pinned;
}

Ref Along(Program& p, Ref constant, const Shape& shape, const Ints& axes) {
  const Shape given = WithRank(constant->shape, std::ssize(shape));
  if (given.size() != shape.size()) return nullptr;
  Shape wanted(shape.size(), 1);
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    if (Contains(axes, axis)) wanted[axis] = shape[axis];
    if (given[axis] != 1 && given[axis] != wanted[axis]) return nullptr;
  }
  return p.Reshape(p.Expand(constant, wanted), {ElementCount(wanted)});
}

bool AllFinite(Program& program, Ref constant) {
  program.budget().SpendWork(constant->size());
  return !FindNonFinite(constant->values->floats);
}

Ref FuseWeights(Rewriter& rewriter, Ref term, const std::set<Ref>& pinned) {
  if (term->op == Op::kBinary) return AbsorbFollowing(rewriter, term, pinned);
  if (term->op == Op::kSlice) return DropUnreadOutputs(rewriter, term, pinned);
  if (term->op == Op::kConvolution) {
    if (const Ref padded = AbsorbBorder(rewriter, term)) return padded;
  }
  return IsLinear(term) && !pinned.contains(term->inputs[1])
             ? AbsorbInputScale(rewriter, term)
             : nullptr;
}

}  // namespace reflexd::onnx_import
