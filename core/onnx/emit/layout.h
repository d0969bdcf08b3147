#pragma once

// How a term's elements lie in a layer's value. A transpose or a reshape only
// changes this description, and elements move when some layer needs them to.

#include <optional>
#include <vector>

#include "core/onnx/terms/term.h"

namespace reflexd::onnx_import {

// `size` entries that are `stride` apart in the term's own row-major order.
struct Run {
  int64_t size = 1;
  int64_t stride = 1;
  auto operator<=>(const Run&) const = default;
};

// Nested runs, the outermost in memory first. None has one entry, and none
// continues its neighbour, so equal arrangements are equal. It does not mention
// the shape, and holds for any reshape of the term.
using Layout = std::vector<Run>;

Layout Tidy(const Layout& runs);
Layout RowMajor(int64_t size);
// With the axes of `shape` in `order`, the outermost first.
Layout LayoutOf(const Shape& shape, const Ints& order);
// The reverse. Unset if some axis is not in one piece.
std::optional<Ints> OrderOf(const Layout& layout, const Shape& shape);

// The rows of a layout and the elements within one, if no row is interleaved
// with another. The strides of `rows` count rows.
struct RowsAndColumns {
  Layout rows;
  Layout columns;
};
std::optional<RowsAndColumns> SplitRows(const Layout& layout, int64_t columns);

// A value seen as `shape`, and transposed by `axes`.
struct Move {
  Shape shape;
  Ints axes;
};
// Never unset if either is row-major.
std::optional<Move> MoveBetween(const Layout& from, const Layout& to);

}  // namespace reflexd::onnx_import
