#include "core/onnx/terms/term.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <unordered_set>

#include "absl/strings/str_cat.h"
#include "core/base/text.h"
#include "core/graph/element_type.h"

namespace reflexd::onnx_import {
namespace {

// Weights are held as they were read, rearranged, and in the graph.
constexpr int64_t kBaseBytes = int64_t{512} << 20;
constexpr int64_t kBytesPerFileByte = 6;
constexpr int64_t kBaseWork = int64_t{1} << 31;
constexpr int64_t kWorkPerFileByte = 16;
// Above a layer's limit, since axes of length one are dropped on the way.
constexpr size_t kMaxAxes = 12;

bool IsSigned(Type type) {
  using enum Type;
  return type == kInt2 || type == kInt4 || type == kInt8 || type == kInt16 ||
         type == kInt32 || type == kInt64;
}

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

int BitsOf(Type type) {
  switch (type) {
    case Type::kBool:
      return 1;
    case Type::kUint2:
    case Type::kInt2:
      return 2;
    case Type::kUint4:
    case Type::kInt4:
      return 4;
    case Type::kUint8:
    case Type::kInt8:
      return 8;
    case Type::kUint16:
    case Type::kInt16:
      return 16;
    case Type::kUint64:
    case Type::kInt64:
      return 64;
    default:
      return 32;
  }
}

Interval RangeOf(Type type) {
  if (type == Type::kFloat) return {-INFINITY, INFINITY};
  const double count = std::ldexp(1.0, BitsOf(type));
  const double lowest = IsSigned(type) ? -count / 2 : 0;
  return {lowest, lowest + count - 1};
}

int64_t Wrapped(int64_t number, Type type) {
  const int spare = 64 - BitsOf(type);
  const uint64_t high = static_cast<uint64_t>(number) << spare;
  return IsSigned(type) ? static_cast<int64_t>(high) >> spare
                        : static_cast<int64_t>(high >> spare);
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

bool IsOneOf(Ref term, Op op, std::initializer_list<const char*> functions) {
  return std::ranges::any_of(
      functions, [&](const char* name) { return term->is(op, name); });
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

bool IsBeyondFloat(Ref constant, int64_t index) {
  if (constant->type == Type::kFloat) return false;
  constexpr auto kMost = static_cast<int64_t>(kLargestWhole);
  const int64_t number = constant->values->ints[index];
  return number > kMost || number < (IsSigned(constant->type) ? -kMost : 0);
}

void CheckFitsFloat(Ref constant, const std::string& reader) {
  const Ints& numbers = constant->values->ints;
  for (int64_t i = 0; i < std::ssize(numbers); ++i) {
    if (!IsBeyondFloat(constant, i)) continue;
    Refuse(
        "%s has the whole number %s, and the limit is 2^24 in size; use "
        "smaller numbers, or floats if they may be rounded",
        reader,
        IsSigned(constant->type)
            ? absl::StrCat(numbers[i])
            : absl::StrCat(static_cast<uint64_t>(numbers[i])));
  }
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
