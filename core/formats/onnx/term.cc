#include "core/formats/onnx/term.h"

#include <algorithm>
#include <numeric>
#include <unordered_set>

#include "core/base/text.h"

namespace reflexd::onnx_import {
namespace {

// Weights are held as they were read, rearranged, and in the graph.
constexpr int64_t kBaseBytes = int64_t{512} << 20;
constexpr int64_t kBytesPerFileByte = 6;
constexpr int64_t kBaseWork = int64_t{1} << 31;
constexpr int64_t kWorkPerFileByte = 16;
// Above a layer's limit, since axes of length one are dropped on the way.
constexpr size_t kMaxAxes = 12;

}  // namespace

Budget::Budget(int64_t file_bytes)
    : byte_limit_(kBaseBytes + kBytesPerFileByte * file_bytes),
      work_limit_(kBaseWork + kWorkPerFileByte * file_bytes) {}

void Budget::SpendBytes(int64_t bytes) {
  if (bytes > byte_limit_ - bytes_) {
    Refuse(
        "its constants need more than the limit of %s of memory for a file of "
        "this size",
        FormatBytes(byte_limit_));
  }
  bytes_ += bytes;
}

void Budget::SpendWork(int64_t operations) {
  if (operations > work_limit_ - work_) {
    Refuse(
        "computing its constants takes more than the limit of %d operations; "
        "export it with constant folding",
        work_limit_);
  }
  work_ += operations;
}

int64_t CheckedSize(const Shape& shape, int64_t limit) {
  if (shape.size() > kMaxAxes) {
    Refuse("a shape has %d axes, and the limit is %d", shape.size(), kMaxAxes);
  }
  int64_t size = 1;
  for (const int64_t length : shape) {
    if (length < 0) Refuse("shape %s is negative", ShapeText(shape));
    if (length > limit / size) {
      Refuse("shape %s has more than the limit of %d values", ShapeText(shape),
             limit);
    }
    size *= std::max<int64_t>(length, 1);
  }
  return Contains(shape, 0) ? 0 : size;
}

Ints Iota(int64_t count) {
  Ints list(count);
  std::iota(list.begin(), list.end(), 0);
  return list;
}

Ints Take(const Ints& list, const Ints& indices) {
  Ints taken;
  for (const int64_t index : indices) taken.push_back(list[index]);
  return taken;
}

int64_t Product(const Shape& shape, int64_t begin, int64_t end) {
  int64_t product = 1;
  for (int64_t axis = begin; axis < end; ++axis) product *= shape[axis];
  return product;
}

Ints Strides(const Shape& shape) {
  Ints strides(shape.size(), 1);
  for (int64_t axis = std::ssize(shape) - 1; axis > 0; --axis) {
    strides[axis - 1] = strides[axis] * shape[axis];
  }
  return strides;
}

Shape WithRank(Shape shape, int64_t rank) {
  shape.insert(shape.begin(), std::max<int64_t>(0, rank - std::ssize(shape)),
               1);
  return shape;
}

Shape Broadcast(const Shape& a, const Shape& b) {
  Shape result = WithRank(a, std::ssize(b));
  const Shape other = WithRank(b, std::ssize(a));
  for (size_t axis = 0; axis < result.size(); ++axis) {
    if (result[axis] == 1) result[axis] = other[axis];
    if (other[axis] != 1 && other[axis] != result[axis]) {
      Refuse("shapes %s and %s do not broadcast", ShapeText(a), ShapeText(b));
    }
  }
  return result;
}

bool Contains(const Ints& list, int64_t value) {
  return std::ranges::find(list, value) != list.end();
}

Refs Reachable(const Refs& roots) {
  std::unordered_set<Ref> seen;
  Refs found;
  const auto visit = [&](const Refs& terms) {
    for (const Ref term : terms) {
      if (seen.insert(term).second) found.push_back(term);
    }
  };
  visit(roots);
  for (size_t next = 0; next < found.size(); ++next) visit(found[next]->inputs);
  std::ranges::sort(found, {}, &Term::id);
  return found;
}

}  // namespace reflexd::onnx_import
