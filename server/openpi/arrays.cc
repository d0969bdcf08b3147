#include "server/openpi/arrays.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "core/base/status.h"
#include "core/base/text.h"
#include "server/models/packed_elements.h"

namespace reflexd::openpi {
namespace {

using Kind = msgpack::type::object_type;

constexpr size_t kMaxAxes = 32;

// NumPy's dtype.str, after its first character, which is the byte order.
constexpr struct Dtype {
  absl::string_view code;
  ElementType type;

  size_t bytes() const { return code[1] - '0'; }
  bool is_integer() const { return code[0] == 'i' || code[0] == 'u'; }
} kDtypes[] = {{"f2", ElementType::kFloat16}, {"f4", ElementType::kFloat32},
               {"f8", ElementType::kFloat64}, {"b1", ElementType::kBool},
               {"i1", ElementType::kInt8},    {"i2", ElementType::kInt16},
               {"i4", ElementType::kInt32},   {"i8", ElementType::kInt64},
               {"u1", ElementType::kUint8},   {"u2", ElementType::kUint16},
               {"u4", ElementType::kUint32},  {"u8", ElementType::kUint64}};

absl::StatusOr<Dtype> FindDtype(absl::string_view text) {
  if (text.find_first_of("<>|=") == 0) {
    const Dtype* found =
        std::ranges::find(kDtypes, text.substr(1), &Dtype::code);
    if (found != std::end(kDtypes)) return *found;
  }
  return Invalid(
      "its dtype is %s; send floats, integers or booleans of up to 64 bits",
      Quote(text));
}

absl::Span<const int64_t> WithoutLeadingOnes(absl::Span<const int64_t> shape) {
  while (!shape.empty() && shape.front() == 1) shape.remove_prefix(1);
  return shape;
}

absl::Status CheckShape(const Shape& given, const Shape& wanted) {
  if (WithoutLeadingOnes(given) == WithoutLeadingOnes(wanted))
    return absl::OkStatus();
  return Invalid("its shape is %s; send %s", ShapeText(given),
                 ShapeText(wanted));
}

absl::Span<const msgpack::object> ItemsOf(const msgpack::object& list) {
  return {list.via.array.ptr, list.via.array.size};
}

absl::StatusOr<Shape> ReadShape(const msgpack::object& list) {
  if (list.type != Kind::ARRAY || list.via.array.size > kMaxAxes)
    return Invalid("its shape must be a list of at most %d sizes", kMaxAxes);
  Shape shape;
  for (const msgpack::object& size : ItemsOf(list)) {
    if (size.type != Kind::POSITIVE_INTEGER || size.via.u64 > INT32_MAX)
      return Invalid("its shape holds something that is not a size");
    shape.push_back(static_cast<int64_t>(size.via.u64));
  }
  return shape;
}

absl::StatusOr<InputTensor> ReadPacked(const msgpack::object& array,
                                       const Shape& wanted,
                                       std::vector<float>& unpacked) {
  const msgpack::object* data = MemberOf(array, "data");
  const msgpack::object* code = MemberOf(array, "dtype");
  const msgpack::object* sizes = MemberOf(array, "shape");
  if (data == nullptr || data->type != Kind::BIN || code == nullptr ||
      sizes == nullptr) {
    return Invalid("an array needs binary 'data', a 'dtype' and a 'shape'");
  }
  ASSIGN_OR_RETURN(const Dtype dtype, FindDtype(TextOf(*code)));
  ASSIGN_OR_RETURN(const Shape shape, ReadShape(*sizes));
  RETURN_IF_ERROR(CheckShape(shape, wanted));
  absl::string_view bytes = TextOf(*data);
  const size_t needed = ElementCount(wanted) * dtype.bytes();
  if (bytes.size() != needed) {
    return Invalid("it has %d bytes, but its shape and dtype need %d",
                   bytes.size(), needed);
  }
  std::string swapped;
  if (TextOf(*code)[0] == '>' && dtype.bytes() > 1) {
    swapped = std::string(bytes);
    for (size_t at = 0; at < needed; at += dtype.bytes())
      std::reverse(&swapped[at], &swapped[at] + dtype.bytes());
    bytes = swapped;
  }
  ASSIGN_OR_RETURN(const InputValues values,
                   UnpackElements(dtype.type, bytes, unpacked));
  return InputTensor{{}, wanted, values, dtype.is_integer()};
}

// Reads numbers that msgpack has packed one by one.
class PlainReader {
 public:
  explicit PlainReader(std::vector<float>& values) : values_(values) {
    values_.clear();
  }

  absl::Status Read(const msgpack::object& value,
                    absl::Span<const int64_t> shape) {
    if (shape.empty()) return ReadNumber(value);
    if (value.type != Kind::ARRAY || value.via.array.size != shape[0])
      return Invalid("its lists differ in length");
    for (const msgpack::object& item : ItemsOf(value))
      RETURN_IF_ERROR(Read(item, shape.subspan(1)));
    return absl::OkStatus();
  }

  bool integers() const { return integers_; }

 private:
  absl::Status ReadNumber(const msgpack::object& value) {
    const msgpack::object* scalar =
        MemberOf(value, "__npgeneric__") ? MemberOf(value, "data") : nullptr;
    const msgpack::object& number = scalar == nullptr ? value : *scalar;
    switch (number.type) {
      case Kind::POSITIVE_INTEGER:
        return AddInteger(static_cast<double>(number.via.u64));
      case Kind::NEGATIVE_INTEGER:
        return AddInteger(static_cast<double>(number.via.i64));
      case Kind::BOOLEAN:
        return AddInteger(number.via.boolean ? 1 : 0);
      case Kind::FLOAT32:
      case Kind::FLOAT64:
        integers_ = false;
        values_.push_back(static_cast<float>(number.via.f64));
        return absl::OkStatus();
      default:
        return Invalid(
            "it holds something that is not a number; send a NumPy array");
    }
  }

  absl::Status AddInteger(double number) {
    if (std::abs(number) > kLargestWhole) {
      return Invalid("element %d is %.0f, beyond the limit of +-%.0f",
                     values_.size(), number, kLargestWhole);
    }
    values_.push_back(static_cast<float>(number));
    return absl::OkStatus();
  }

  std::vector<float>& values_;
  bool integers_ = true;
};

Shape ShapeOfLists(const msgpack::object& value) {
  Shape shape;
  for (const msgpack::object* list = &value; list->type == Kind::ARRAY;
       list = list->via.array.ptr) {
    shape.push_back(list->via.array.size);
    if (shape.back() == 0) break;
  }
  return shape;
}

}  // namespace

absl::string_view TextOf(const msgpack::object& value) {
  if (value.type == Kind::STR) return {value.via.str.ptr, value.via.str.size};
  if (value.type == Kind::BIN) return {value.via.bin.ptr, value.via.bin.size};
  return "";
}

const msgpack::object* MemberOf(const msgpack::object& map,
                                absl::string_view key) {
  if (map.type != Kind::MAP) return nullptr;
  for (const auto& member :
       absl::MakeConstSpan(map.via.map.ptr, map.via.map.size)) {
    if (TextOf(member.key) == key) return &member.val;
  }
  return nullptr;
}

bool IsNumpy(const msgpack::object& value) {
  return MemberOf(value, "__ndarray__") != nullptr ||
         MemberOf(value, "__npgeneric__") != nullptr;
}

absl::StatusOr<InputTensor> ReadArray(const msgpack::object& value,
                                      const Shape& shape,
                                      std::vector<float>& unpacked) {
  if (MemberOf(value, "__ndarray__") != nullptr)
    return ReadPacked(value, shape, unpacked);
  const Shape given = ShapeOfLists(value);
  PlainReader reader(unpacked);
  RETURN_IF_ERROR(reader.Read(value, given));
  RETURN_IF_ERROR(CheckShape(given, shape));
  return InputTensor{{}, shape, unpacked, reader.integers()};
}

}  // namespace reflexd::openpi
