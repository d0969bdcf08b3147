#include "server/replay/uploaded_arrays.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/graph/builder.h"

namespace reflexd {
namespace {

// Each port may also have an array of final observations.
constexpr size_t kMaxUploadedArrays = 4 * kMaxPorts + 64;
constexpr size_t kMaxArrayNameBytes = 2 * kMaxNameBytes;
constexpr int kMaxUploadedAxes = 32;
constexpr int64_t kMaxUploadedValues = int64_t{1} << 40;

// Calls `function` with a zero of the type's elements.
auto WithElementType(api::DataType dtype, const auto& function) {
  switch (dtype) {
    case api::DATA_TYPE_FLOAT64:
      return function(double{});
    case api::DATA_TYPE_INT32:
      return function(int32_t{});
    case api::DATA_TYPE_INT64:
      return function(int64_t{});
    case api::DATA_TYPE_UINT8:
    case api::DATA_TYPE_BOOL:
      return function(uint8_t{});
    default:
      return function(float{});
  }
}

template <typename T>
T ElementAt(const std::string& bytes, int64_t index) {
  T element;
  std::memcpy(&element, bytes.data() + index * sizeof(T), sizeof(T));
  return element;
}

size_t WholeSize(const UploadedArray& array) {
  return ElementCount(array.shape) *
         WithElementType(array.dtype, [](auto zero) { return sizeof zero; });
}

api::DataType TypeOfPiece(const api::Tensor& piece) {
  return piece.dtype() == api::DATA_TYPE_UNSPECIFIED || !piece.values().empty()
             ? api::DATA_TYPE_FLOAT32
             : piece.dtype();
}

}  // namespace

double UploadedArray::Real(int64_t index) const {
  return WithElementType(dtype, [&]<typename T>(T /*zero*/) {
    return static_cast<double>(ElementAt<T>(bytes, index));
  });
}

int64_t UploadedArray::Integer(int64_t index) const {
  if (dtype == api::DATA_TYPE_INT64) return ElementAt<int64_t>(bytes, index);
  const double value = Real(index);
  return std::abs(value) <= 0x1p53 && value == std::trunc(value)
             ? static_cast<int64_t>(value)
             : -1;
}

void UploadedArray::Read(int64_t first, absl::Span<float> values) const {
  WithElementType(dtype, [&]<typename T>(T /*zero*/) {
    for (float& value : values)
      value = static_cast<float>(ElementAt<T>(bytes, first++));
  });
}

absl::Status TakeReplayMemory(MemoryBudget::Share& share, int64_t bytes) {
  if (share.Grow(bytes).ok()) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the replay needs more than the %s that transfers have left; select "
      "fewer sessions or a shorter time, or try again when others are done",
      FormatBytes(share.bytes() + share.room())));
}

absl::StatusOr<UploadedArray> UploadedArrays::Start(const api::Tensor& piece) {
  if (arrays_.size() == kMaxUploadedArrays)
    return Invalid("a recording has at most %d arrays", kMaxUploadedArrays);
  if (piece.name().empty() || piece.name().size() > kMaxArrayNameBytes)
    return Invalid("it needs a name of up to %d bytes", kMaxArrayNameBytes);
  if (piece.shape().empty() || piece.shape_size() > kMaxUploadedAxes)
    return Invalid("it needs a shape of up to %d axes", kMaxUploadedAxes);
  if (!api::DataType_IsValid(piece.dtype()))
    return Invalid("this server does not know dtype %d", piece.dtype());
  UploadedArray array{{piece.shape().begin(), piece.shape().end()},
                      TypeOfPiece(piece)};
  int64_t values = 1;
  for (const int64_t length : array.shape) {
    if (length < 1 || length > kMaxUploadedValues / values) {
      return Invalid("its shape %s is empty or too large",
                     ShapeText(array.shape));
    }
    values *= length;
  }
  const size_t bytes = WholeSize(array);
  RETURN_IF_ERROR(TakeReplayMemory(share_, static_cast<int64_t>(bytes)));
  array.bytes.reserve(bytes);
  return array;
}

absl::Status UploadedArrays::Add(const api::Tensor& piece) {
  const std::string what = "array " + Quote(piece.name());
  auto found = arrays_.find(piece.name());
  if (found == arrays_.end()) {
    ASSIGN_OR_RETURN(UploadedArray array, Within(what, Start(piece)));
    found = arrays_.emplace(piece.name(), std::move(array)).first;
  } else if (!piece.shape().empty()) {
    return Invalid("%s is given twice; only its first piece has a shape", what);
  }
  UploadedArray& array = found->second;
  if (TypeOfPiece(piece) != array.dtype ||
      (!piece.raw().empty() && !piece.values().empty()))
    return Invalid("%s has pieces of several types; send one type", what);
  const absl::string_view bytes =
      piece.values().empty()
          ? absl::string_view(piece.raw())
          : absl::string_view(
                reinterpret_cast<const char*>(piece.values().data()),
                piece.values_size() * sizeof(float));
  if (array.bytes.size() + bytes.size() > WholeSize(array)) {
    return Invalid("%s has more values than its shape %s holds", what,
                   ShapeText(array.shape));
  }
  array.bytes.append(bytes.data(), bytes.size());
  return absl::OkStatus();
}

absl::Status UploadedArrays::CheckWhole() const {
  for (const auto& [name, array] : arrays_) {
    if (array.bytes.size() == WholeSize(array)) continue;
    return Invalid("array %s has too few values for its shape %s", Quote(name),
                   ShapeText(array.shape));
  }
  return absl::OkStatus();
}

const UploadedArray* UploadedArrays::Find(const std::string& name) const {
  const auto found = arrays_.find(name);
  return found == arrays_.end() ? nullptr : &found->second;
}

}  // namespace reflexd
