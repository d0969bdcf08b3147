#include "client/arrays/moments.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "absl/strings/str_join.h"
#include "core/base/status.h"

namespace reflexd::arrays {
namespace {

absl::Status CheckShape(const Array& samples, int64_t features) {
  const std::vector<int64_t>& shape = samples.shape;
  const std::string text = absl::StrJoin(shape, ", ");
  if (samples.size() == 0)
    return Invalid("it has no samples: its shape is [%s]", text);
  const int64_t width =
      shape.empty() || (shape.size() == 1 && features == 1) ? 1 : shape.back();
  if (width == features) return absl::OkStatus();
  const char* remedy = "each row must be one whole observation";
  if (shape.size() == 2 && shape[0] == features) {
    remedy = "if each column is an observation, transpose it";
  } else if (width > features) {
    remedy = "leave out the others, in a CSV by choosing --columns";
  }
  return Invalid(
      "its rows have %d values (shape [%s]) but the layer takes %d; %s", width,
      text, features, remedy);
}

// One entry for each equal part of the samples.
absl::StatusOr<std::vector<double>> ReadMask(const Array* mask,
                                             const Array& samples,
                                             int64_t features) {
  if (mask == nullptr) return std::vector<double>{1};
  std::vector<int64_t> axes = mask->shape;
  if (axes.size() > 1 && axes.back() == 1) axes.pop_back();
  if (axes.size() > samples.shape.size() ||
      !std::equal(axes.begin(), axes.end(), samples.shape.begin()) ||
      samples.size() / mask->size() % features != 0) {
    return Invalid(
        "its mask has shape [%s], which is not the leading axes of the "
        "samples' [%s]; save one value for each row, or no mask",
        absl::StrJoin(mask->shape, ", "), absl::StrJoin(samples.shape, ", "));
  }
  std::vector<double> values(mask->size());
  mask->Read(0, absl::MakeSpan(values));
  for (const double value : values) {
    if (value != 0 && value != 1)
      return Invalid("its mask holds %g; it must hold 0 or 1", value);
  }
  if (std::ranges::count(values, 1) > 0) return values;
  return Invalid("its mask leaves no rows");
}

// "[4, 0, 2]".
std::string IndexText(std::vector<int64_t> shape, int64_t element) {
  for (size_t axis = shape.size(); axis-- > 0;) {
    const int64_t extent = shape[axis];
    shape[axis] = element % extent;
    element /= extent;
  }
  return "[" + absl::StrJoin(shape, ", ") + "]";
}

}  // namespace

absl::StatusOr<Moments> ComputeMoments(const Array& samples, int64_t features,
                                       const Array* mask) {
  RETURN_IF_ERROR(CheckShape(samples, features));
  ASSIGN_OR_RETURN(const auto counts, ReadMask(mask, samples, features));
  const int64_t part = samples.size() / std::ssize(counts);
  // Welford's method on the distance from the first row, which keeps the digits
  // of a small spread at a large offset, and gives a constant no variance.
  std::vector<double> origin(features), row(features), mean(features),
      squares(features);
  double count = 0;
  for (int64_t first = 0; first < samples.size(); first += features) {
    if (counts[first / part] == 0) continue;
    samples.Read(first, absl::MakeSpan(row));
    if (++count == 1) origin = row;
    for (int64_t i = 0; i < features; ++i) {
      if (!(std::abs(row[i]) <= std::numeric_limits<float>::max())) {
        return Invalid(
            "the value at index %s is %g, not a finite 32-bit number; remove "
            "that row",
            IndexText(samples.shape, first + i), row[i]);
      }
      const double value = row[i] - origin[i];
      const double surprise = value - mean[i];
      mean[i] += surprise / count;
      squares[i] += surprise * (value - mean[i]);
    }
  }
  for (int64_t i = 0; i < features; ++i) {
    mean[i] += origin[i];
    if (count > 1) squares[i] /= count - 1;
  }
  return Moments{count, std::move(mean), std::move(squares)};
}

}  // namespace reflexd::arrays
