// The operations that walk blocks with strides: Map and Rearrange.

#include <algorithm>
#include <array>

#include "core/cpu/operations.h"

namespace reflexd::cpu {
namespace {

// A block's axes with the rows in front, and a stride along each for a result
// and up to three inputs. Axes that all of them walk as one are merged.
class Walk {
 public:
  using Offsets = std::array<int64_t, 4>;
  struct Axis {
    int64_t extent;
    Offsets strides;
  };

  // Outermost first.
  void Add(const Axis& axis) {
    if (axis.extent == 1) return;
    bool merges = rank_ > 0;
    for (int i = 0; merges && i < 4; ++i) {
      merges = axes_[rank_ - 1].strides[i] == axis.strides[i] * axis.extent;
    }
    if (merges) {
      axes_[rank_ - 1] = {axes_[rank_ - 1].extent * axis.extent, axis.strides};
    } else {
      axes_[rank_++] = axis;
    }
  }

  // Removes the innermost axis, for a kernel to walk.
  Axis Take() { return rank_ > 0 ? axes_[--rank_] : Axis{1, {1, 1, 1, 1}}; }

  int64_t count() const {
    int64_t count = 1;
    for (int i = 0; i < rank_; ++i) count *= axes_[i].extent;
    return count;
  }

  // Calls visit(offsets) for the places [first, end), in row-major order.
  template <typename Visit>
  void ForEach(int64_t first, int64_t end, Visit visit) const {
    std::array<int64_t, kMaxAxes> index;
    Offsets at = {};
    const auto advance = [&](int axis, int64_t steps) {
      for (int i = 0; i < 4; ++i) at[i] += steps * axes_[axis].strides[i];
    };
    int64_t rest = first;
    for (int axis = rank_ - 1; axis >= 0; --axis) {
      index[axis] = rest % axes_[axis].extent;
      rest /= axes_[axis].extent;
      advance(axis, index[axis]);
    }
    for (int64_t place = first; place < end; ++place) {
      visit(at);
      for (int axis = rank_ - 1; axis >= 0; --axis) {
        advance(axis, 1);
        if (++index[axis] < axes_[axis].extent) break;
        advance(axis, -std::exchange(index[axis], 0));
      }
    }
  }

 private:
  // Layers and gradients add a few axes to a value's own.
  static constexpr int kMaxAxes = 2 * kMaxRank;

  std::array<Axis, kMaxAxes> axes_;
  int rank_ = 0;
};

// Moves [lines, columns], where strides[0] is y's and strides[1] is x's.
void MoveBlock(const Kernels& kernels, const Walk::Axis& lines,
               const Walk::Axis& columns, const float* x, float* y) {
  const int64_t to = columns.strides[0];
  const int64_t from = columns.strides[1];
  if (to == 1 && from == 1) {
    kernels.map({}, {y,
                     lines.strides[0],
                     lines.extent,
                     columns.extent,
                     {{x, lines.strides[1]}}});
  } else if (to == 1 && lines.strides[1] == 1) {
    kernels.transpose(x, from, columns.extent, lines.extent, y,
                      lines.strides[0]);
  } else if (from == 1 && lines.strides[0] == 1) {
    kernels.transpose(x, lines.strides[1], lines.extent, columns.extent, y, to);
  } else {
    for (int64_t i = 0; i < lines.extent; ++i) {
      for (int64_t j = 0; j < columns.extent; ++j) {
        y[i * lines.strides[0] + j * to] = x[i * lines.strides[1] + j * from];
      }
    }
  }
}

// Lines narrower than a vector, such as pixels that are scaled by channel, run
// as fewer and wider ones, beside arguments that are repeated to match.
void MapNarrowLines(const Kernels& kernels, Nonlinearity f, size_t arity,
                    MapTile tile) {
  constexpr int64_t kJoined = 64;
  const bool joins =
      tile.width < kWidestVector && tile.lines >= 4 * kJoined &&
      std::all_of(tile.x, tile.x + arity, [&](const MapTile::Source& x) {
        return x.line_stride == 0 ||
               (x.step == 1 && x.line_stride == tile.width);
      });
  if (!joins) return kernels.map(f, tile);
  float repeated[3][kJoined * kWidestVector];
  MapTile wide{tile.y, kJoined * tile.width, tile.lines / kJoined,
               kJoined * tile.width};
  for (size_t i = 0; i < arity; ++i) {
    MapTile::Source& x = tile.x[i];
    wide.x[i] = {x.line_stride == 0 ? repeated[i] : x.data,
                 kJoined * x.line_stride};
    for (int64_t j = 0; x.line_stride == 0 && j < wide.width; ++j)
      repeated[i][j] = x.data[j % tile.width * x.step];
    x.data += wide.lines * wide.x[i].line_stride;
  }
  kernels.map(f, wide);
  tile.y += wide.lines * wide.width;
  tile.lines %= kJoined;
  kernels.map(f, tile);
}

}  // namespace

void Run(const ops::Map& op, const ops::Invocation& call,
         const Context& context) {
  const size_t arity = call.inputs.size();
  Walk walk;
  int64_t inner = call.outputs[0].size;
  Walk::Axis axis{call.rows, {inner}};
  for (size_t i = 0; i < arity; ++i) {
    axis.strides[i + 1] = call.inputs[i].row_stride();
  }
  walk.Add(axis);
  for (size_t a = 0; a < op.extents.size(); ++a) {
    axis.extent = op.extents[a];
    axis.strides[0] = a + 1 == op.extents.size() ? 1 : inner /= axis.extent;
    for (size_t i = 0; i < arity; ++i) axis.strides[i + 1] = op.strides[i][a];
    walk.Add(axis);
  }

  const Walk::Axis columns = walk.Take();
  const Walk::Axis lines = walk.Take();
  const auto run = [&](const Walk::Offsets& at, int64_t height, int64_t width) {
    MapTile tile{call.outputs[0].data + at[0], lines.strides[0], height, width};
    for (size_t i = 0; i < arity; ++i) {
      tile.x[i] = {call.inputs[i].data + at[i + 1], lines.strides[i + 1],
                   columns.strides[i + 1]};
    }
    MapNarrowLines(context.kernels, op.f, arity, tile);
  };
  const int64_t line_work = columns.extent * kWorkPerElement;
  if (const int64_t tiles = walk.count(); tiles > 1) {
    return context.Split(
        tiles, lines.extent * line_work, [&](int64_t first, int64_t end) {
          walk.ForEach(first, end, [&](const Walk::Offsets& at) {
            run(at, lines.extent, columns.extent);
          });
        });
  }
  const bool tall = lines.extent > 1;
  const Walk::Axis& cut = tall ? lines : columns;
  context.Split(cut.extent, tall ? line_work : kWorkPerElement,
                [&](int64_t first, int64_t end) {
                  Walk::Offsets at = cut.strides;
                  for (int64_t& offset : at) offset *= first;
                  run(at, tall ? end - first : 1,
                      tall ? columns.extent : end - first);
                });
}

void Run(const ops::Rearrange& op, const ops::Invocation& call,
         const Context& context) {
  const ops::Argument& y = call.outputs[0];
  if (op.fill) std::fill_n(y.data, call.rows * y.size, *op.fill);
  for (size_t i = 0; i < op.pieces.size(); ++i) {
    const ops::Rearrange::Piece& piece = op.pieces[i];
    const ops::Argument& x = call.inputs[i];
    Walk walk;
    walk.Add({call.rows, {y.size, x.row_stride()}});
    for (size_t a = 0; a < piece.extents.size(); ++a) {
      walk.Add(
          {piece.extents[a], {piece.to.strides[a], piece.from.strides[a]}});
    }
    const Walk::Axis columns = walk.Take();
    const Walk::Axis lines = walk.Take();
    context.Split(walk.count(), lines.extent * columns.extent * kWorkPerElement,
                  [&](int64_t first, int64_t end) {
                    walk.ForEach(first, end, [&](const Walk::Offsets& at) {
                      MoveBlock(context.kernels, lines, columns,
                                x.data + piece.from.offset + at[1],
                                y.data + piece.to.offset + at[0]);
                    });
                  });
  }
}

}  // namespace reflexd::cpu
