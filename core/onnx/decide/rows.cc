#include "core/onnx/decide/rows.h"

#include <algorithm>
#include <optional>
#include <unordered_map>

namespace reflexd::onnx_import {
namespace {

// Entry i of `axis` belongs to row i / step % rows. A reshape can merge the
// batch with other axes, such as attention's heads.
struct Place {
  int64_t axis = 0;
  int64_t step = 1;
  bool operator==(const Place&) const = default;
};

class RowFollower {
 public:
  RowFollower(Program& program, int64_t rows) : p_(program), rows_(rows) {}

  Ref Start(Ref input, int64_t axis) {
    Recipe recipe = *input;
    recipe.shape[axis] = 1;
    return (batched_[input] = {{axis}, p_.Make(recipe)}).single;
  }

  // False at an obstacle.
  bool Follow(Ref term) {
    if (term->op == Op::kRandom) {
      // Noise may have been drawn for each row. If not, that shows later.
      const int64_t axis =
          std::ranges::find(term->shape, rows_) - term->shape.begin();
      p_.set_origin(term->origin);
      if (axis < term->rank() && Product(term->shape, 0, axis) == 1)
        Start(term, axis);
      return true;
    }
    if (term->op == Op::kCarried) return FollowCarried(term);
    if (term->op == Op::kLoop) return FollowLoop(term);
    if (term->op == Op::kLoopResult) return FollowResult(term);
    std::optional<Place> place;
    for (size_t i = 0; i < term->inputs.size(); ++i) {
      if (!batched_.contains(term->inputs[i])) continue;
      const std::optional<Place> next = Through(term, i);
      if (!next || (place && place != next)) return false;
      place = next;
    }
    if (!place) return true;
    p_.set_origin(term->origin);
    Recipe recipe = *term;
    recipe.shape[place->axis] /= rows_;
    for (size_t i = 0; i < recipe.inputs.size(); ++i) {
      recipe.inputs[i] = Operand(term, i, *place);
      if (recipe.inputs[i] == nullptr) return false;
    }
    const Ref x = recipe.inputs[0];
    batched_[term] = {
        *place, term->op == Op::kReshape     ? p_.Reshape(x, recipe.shape)
                : term->op == Op::kTranspose ? p_.Transpose(x, recipe.axes)
                                             : p_.Make(recipe)};
    return true;
  }

  // Null for an output whose rows differ without depending on the inputs.
  Ref Output(Ref term) {
    if (batched_.contains(term)) return batched_.at(term).single;
    const bool repeated = term->rank() > 0 && term->shape[0] == rows_;
    return repeated ? FirstOfEqualRows(term, {}) : term;
  }

 private:
  struct Batched {
    Place place;
    Ref single = nullptr;
  };

  // Of the first value of one that a loop carries. A constant, such as zeros,
  // may have an entry for each row. If not, that shows at the loop's end.
  std::optional<Batched> RowsOfFirst(Ref first) {
    if (batched_.contains(first)) return batched_.at(first);
    const Place place{std::ranges::find(first->shape, rows_) -
                      first->shape.begin()};
    const Ref single =
        place.axis < first->rank() ? FirstOfEqualRows(first, place) : nullptr;
    if (single == nullptr) return std::nullopt;
    return Batched{place, single};
  }

  bool FollowCarried(Ref term) {
    const std::optional<Batched> first = RowsOfFirst(term->inputs[1]);
    if (!first) return true;
    p_.set_origin(term->origin);
    Recipe recipe = *term;
    recipe.inputs[1] = first->single;
    recipe.shape = first->single->shape;
    batched_[term] = {first->place, p_.Make(recipe)};
    return true;
  }

  // A carried value must have its rows in the same place in every turn.
  bool FollowLoop(Ref loop) {
    Recipe recipe = *loop;
    for (Ref& input : recipe.inputs) {
      if (batched_.contains(input)) input = batched_.at(input).single;
    }
    const int64_t carried = loop->numbers[0];
    for (int64_t i = 1; i <= carried; ++i) {
      const std::optional<Batched> first = RowsOfFirst(loop->inputs[i]);
      const auto next = batched_.find(loop->inputs[carried + i]);
      if (first.has_value() != (next != batched_.end())) return false;
      if (!first) continue;
      if (first->place != next->second.place) return false;
      recipe.inputs[i] = first->single;
    }
    p_.set_origin(loop->origin);
    loops_[loop] = p_.Make(recipe);
    return true;
  }

  bool FollowResult(Ref term) {
    const Ref loop = term->inputs[0];
    if (loops_.at(loop) == loop) return true;
    const Ref last = loop->inputs[1 + loop->numbers[0] + term->numbers[0]];
    // One without rows would keep the loop for all rows beside that for one.
    if (!batched_.contains(last)) return false;
    Place place = batched_.at(last).place;
    place.axis += term->rank() - last->rank();
    Recipe recipe = *term;
    recipe.inputs[0] = loops_.at(loop);
    recipe.shape[place.axis] /= rows_;
    batched_[term] = {place, p_.Make(recipe)};
    return true;
  }

  // Where the rows of one of its inputs are in `term`.
  std::optional<Place> Through(Ref term, size_t index) const {
    const Ref input = term->inputs[index];
    Place place = batched_.at(input).place;
    bool apart = true;
    switch (term->op) {
      case Op::kReshape:
        return Locate(term->shape,
                      place.step * Strides(input->shape)[place.axis]);
      case Op::kTranspose:
        place.axis =
            std::ranges::find(term->axes, place.axis) - term->axes.begin();
        return place;
      case Op::kGather:
        if (index == 1) return Place{term->axes[0], place.step};
        [[fallthrough]];
      case Op::kSlice:
      case Op::kConcat:
      case Op::kReduce:
      case Op::kSoftmax:
        apart = !Contains(term->axes, place.axis);
        break;
      case Op::kPad:
        apart = term->shape[place.axis] == input->shape[place.axis];
        break;
      case Op::kDense:
      case Op::kMatMul:
        apart = place.axis != input->rank() - (index == 0 ? 1 : 2);
        break;
      case Op::kConvolution:
      case Op::kPool:
      case Op::kBatchNorm:
        apart = place.axis == 0;
        break;
      default:
        place.axis += term->rank() - input->rank();
    }
    return apart ? std::optional(place) : std::nullopt;
  }

  // For rows that are `stride` apart in the flattened tensor.
  std::optional<Place> Locate(const Shape& shape, int64_t stride) const {
    const Ints strides = Strides(shape);
    for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
      if (stride % strides[axis] == 0 &&
          shape[axis] * strides[axis] % (stride * rows_) == 0) {
        return Place{axis, stride / strides[axis]};
      }
    }
    return std::nullopt;
  }

  // One row's share of an input of `term`, or null.
  Ref Operand(Ref term, size_t index, Place place) {
    const Ref input = term->inputs[index];
    const bool indexed = term->op == Op::kGather && place.axis == term->axes[0];
    if (batched_.contains(input)) return batched_.at(input).single;
    const bool weights = term->op == Op::kDense ||
                         term->op == Op::kConvolution ||
                         term->op == Op::kBatchNorm ||
                         (term->op == Op::kGather && (index == 1 || indexed)) ||
                         (term->op == Op::kMatMul &&
                          place.axis == term->rank() - (index == 0 ? 1 : 2));
    place.axis -= term->rank() - input->rank();
    if (weights || place.axis < 0 || input->shape[place.axis] == 1)
      return input;
    return FirstOfEqualRows(input, place);
  }

  Ref FirstOfEqualRows(Ref x, Place place) {
    if (!x->constant() || x->size() == 0) return nullptr;
    const int64_t stride = place.step * Strides(x->shape)[place.axis];
    const Ref rows =
        p_.Reshape(x, {x->size() / (stride * rows_), rows_, stride});
    const Ref first = p_.Slice(rows, 1, 0, 1);
    if (p_.Reduce("min", p_.Binary("equal", rows, first), {0, 1, 2})->at(0) ==
        0) {
      return nullptr;
    }
    Shape shape = x->shape;
    shape[place.axis] /= rows_;
    return p_.Reshape(first, shape);
  }

  Program& p_;
  int64_t rows_;
  std::unordered_map<Ref, Batched> batched_;
  std::unordered_map<Ref, Ref> loops_;  // Each kLoop, for one row.
};

}  // namespace

OneRow KeepOneRow(Program& program, const Refs& inputs, const Ints& batch_axes,
                  int64_t rows, const Refs& outputs) {
  RowFollower follower(program, rows);
  OneRow result;
  for (size_t i = 0; i < inputs.size(); ++i) {
    result.inputs.push_back(batch_axes[i] < 0
                                ? inputs[i]
                                : follower.Start(inputs[i], batch_axes[i]));
  }
  for (const Ref term : Reachable(outputs)) {
    if (!follower.Follow(term)) return {.obstacle = term};
  }
  for (const Ref output : outputs) {
    result.outputs.push_back(follower.Output(output));
    if (result.outputs.back() == nullptr) return {.obstacle = output};
  }
  return result;
}

}  // namespace reflexd::onnx_import
