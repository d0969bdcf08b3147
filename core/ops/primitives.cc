#include "core/ops/primitives.h"

#include <algorithm>

namespace reflexd::ops {

Shape DenseStrides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (int64_t axis = std::ssize(shape) - 2; axis >= 0; --axis) {
    strides[axis] = strides[axis + 1] * shape[axis + 1];
  }
  return strides;
}

void Coalesce(Shape& extents, absl::Span<Shape* const> strides) {
  size_t rank = 0;
  for (size_t axis = 0; axis < extents.size(); ++axis) {
    const int64_t extent = extents[axis];
    if (extent == 1) continue;
    const bool merges =
        rank > 0 && std::ranges::all_of(strides, [&](const Shape* list) {
          return (*list)[rank - 1] == (*list)[axis] * extent;
        });
    if (!merges) extents[rank++] = 1;
    extents[rank - 1] *= extent;
    for (Shape* list : strides) (*list)[rank - 1] = (*list)[axis];
  }
  extents.resize(rank);
  for (Shape* list : strides) {
    list->resize(rank);
    if (rank == 0) list->push_back(1);
  }
  if (rank == 0) extents.push_back(1);
}

}  // namespace reflexd::ops
