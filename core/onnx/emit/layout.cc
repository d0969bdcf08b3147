#include "core/onnx/emit/layout.h"

#include <algorithm>
#include <functional>
#include <set>

namespace reflexd::onnx_import {
namespace {

using Cuts = std::set<int64_t, std::greater<>>;

// Cuts each run at those of `cuts` that fall within it.
std::optional<Layout> CutAt(const Layout& layout, const Cuts& cuts) {
  Layout pieces;
  for (const Run& run : layout) {
    int64_t top = run.size * run.stride;
    for (const int64_t cut : cuts) {
      if (cut >= top || cut <= run.stride) continue;
      if (top % cut != 0 || cut % run.stride != 0) return std::nullopt;
      pieces.push_back({top / cut, cut});
      top = cut;
    }
    pieces.push_back({top / run.stride, run.stride});
  }
  return pieces;
}

}  // namespace

Layout Tidy(const Layout& runs) {
  Layout layout;
  for (const Run& run : runs) {
    if (run.size == 1) continue;
    if (!layout.empty() && layout.back().stride == run.size * run.stride) {
      layout.back() = {layout.back().size * run.size, run.stride};
    } else {
      layout.push_back(run);
    }
  }
  return layout;
}

Layout RowMajor(int64_t size) { return Tidy({{size, 1}}); }

Layout LayoutOf(const Shape& shape, const Ints& order) {
  const Ints strides = Strides(shape);
  Layout runs;
  for (const int64_t axis : order) runs.push_back({shape[axis], strides[axis]});
  return Tidy(runs);
}

std::optional<Ints> OrderOf(const Layout& layout, const Shape& shape) {
  if (layout.size() <= 1) return Iota(std::ssize(shape));
  const Ints strides = Strides(shape);
  const std::optional<Layout> pieces =
      CutAt(layout, {strides.begin(), strides.end()});
  if (!pieces) return std::nullopt;
  Ints order;
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis] == 1) order.push_back(axis);
  }
  for (const Run& piece : *pieces) {
    for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
      if (piece == Run{shape[axis], strides[axis]}) order.push_back(axis);
    }
  }
  return order.size() == shape.size() ? std::optional(order) : std::nullopt;
}

std::optional<RowsAndColumns> SplitRows(const Layout& layout, int64_t columns) {
  const std::optional<Layout> pieces = CutAt(layout, {columns});
  if (!pieces) return std::nullopt;
  RowsAndColumns split;
  for (const Run& piece : *pieces) {
    if (piece.stride < columns) {
      split.columns.push_back(piece);
    } else if (split.columns.empty()) {
      split.rows.push_back({piece.size, piece.stride / columns});
    } else {
      return std::nullopt;
    }
  }
  return split;
}

std::optional<Move> MoveBetween(const Layout& from, const Layout& to) {
  Cuts cuts;
  for (const Run& run : from) cuts.insert(run.stride);
  for (const Run& run : to) cuts.insert(run.stride);
  const std::optional<Layout> before = CutAt(from, cuts);
  const std::optional<Layout> after = CutAt(to, cuts);
  const bool both_moved = from.size() > 1 && to.size() > 1;
  if (!before || !after || (both_moved && before->size() > kMaxRank)) {
    return std::nullopt;
  }
  Move move;
  for (const Run& piece : *before) move.shape.push_back(piece.size);
  for (const Run& piece : *after) {
    move.axes.push_back(std::ranges::find(*before, piece) - before->begin());
  }
  return move;
}

}  // namespace reflexd::onnx_import
