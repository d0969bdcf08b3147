#include <algorithm>
#include <cstring>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "client/arrays/readers.h"
#include "core/base/status.h"
#include "core/base/text.h"

// The file is the magic, a major and a minor version, the length of the header,
// the header (a Python dictionary) and the elements.

namespace reflexd::arrays {
namespace {

constexpr int kNewestVersion = 3;
constexpr size_t kMaxRank = 64;
constexpr int kMaxTextLength = 1 << 20;

absl::Status Damaged() {
  return Invalid("its .npy header is cut short or damaged; save it again");
}

// The header from the start of `key`'s value on. Empty if there is none.
absl::string_view ValueOf(absl::string_view header, const std::string& key) {
  const size_t at =
      std::min(header.find("'" + key + "'"), header.find('"' + key + '"'));
  const size_t colon = header.find(':', at);
  if (colon == header.npos) return {};
  return absl::StripLeadingAsciiWhitespace(header.substr(colon + 1));
}

// `value` starts like '<f4'.
absl::StatusOr<ElementType> ParseType(absl::string_view value,
                                      bool allows_text) {
  if (absl::StartsWith(value, "[")) {
    return Invalid("it is a structured array; save a plain array of numbers");
  }
  if (value.size() < 4) return Damaged();
  const absl::string_view code = value.substr(1, value.find(value[0], 1) - 1);
  if (code.size() < 2 || !absl::StrContains("<>|=", code[0])) return Damaged();
  ElementType type{.kind = code[1]};
  if (type.kind == 'O') {
    return Invalid(
        "it holds pickled Python objects, which are never loaded; save an "
        "array of numbers whose rows have one length");
  }
  if (allows_text && type.IsText() && code[0] == '<' &&
      absl::SimpleAtoi(code.substr(2), &type.size) && type.size > 0 &&
      type.size <= kMaxTextLength) {
    type.size *= sizeof(char32_t);
    return type;
  }
  if (!absl::SimpleAtoi(code.substr(2), &type.size) || !type.IsSupported()) {
    return Invalid("its dtype is %s; save it as float32, float64 or integers",
                   Quote(code));
  }
  return type;
}

absl::StatusOr<std::vector<int64_t>> ParseShape(absl::string_view value) {
  const size_t end = value.find(')');
  if (!absl::StartsWith(value, "(") || end == value.npos) return Damaged();
  std::vector<int64_t> shape;
  for (const absl::string_view word :
       absl::StrSplit(value.substr(1, end - 1), ',', absl::SkipWhitespace())) {
    // Python 2 wrote "3L".
    if (!absl::SimpleAtoi(absl::StripSuffix(word, "L"),
                          &shape.emplace_back()) ||
        shape.back() < 0 || shape.size() > kMaxRank) {
      return Damaged();
    }
  }
  return shape;
}

absl::Status CheckSize(const Array& array) {
  double needed = array.type.size;  // Exact up to far above kMaxBytes.
  for (const int64_t extent : array.shape)
    needed *= static_cast<double>(extent);
  if (needed == static_cast<double>(array.bytes.size()))
    return absl::OkStatus();
  return Invalid("it has %d bytes of data where its shape needs %.15g; %s",
                 array.bytes.size(), needed,
                 needed > static_cast<double>(array.bytes.size())
                     ? "it is cut short, so copy it again"
                     : "save one array in each .npy file");
}

std::string FortranToRowMajor(const Array& array) {
  const std::vector<int64_t>& shape = array.shape;
  const int64_t width = array.type.size;
  std::vector<int64_t> strides(shape.size(), width);
  for (size_t axis = 1; axis < shape.size(); ++axis) {
    strides[axis] = strides[axis - 1] * shape[axis - 1];
  }
  std::string result(array.bytes.size(), '\0');
  std::vector<int64_t> index(shape.size());
  int64_t from = 0;
  for (size_t to = 0; to < result.size(); to += width) {
    std::memcpy(&result[to], &array.bytes[from], width);
    for (size_t axis = shape.size(); axis-- > 0;) {
      from += strides[axis];
      if (++index[axis] < shape[axis]) break;
      from -= strides[axis] * shape[axis];
      index[axis] = 0;
    }
  }
  return result;
}

}  // namespace

absl::StatusOr<Array> ReadNpy(std::string bytes, bool allows_text) {
  absl::string_view rest = bytes;
  if (!absl::ConsumePrefix(&rest, kNpyMagic) || rest.size() < 6)
    return Damaged();
  const int version = static_cast<uint8_t>(rest[0]);
  if (version < 1 || version > kNewestVersion) {
    return Invalid("its .npy version is %d, and only 1 to %d can be read",
                   version, kNewestVersion);
  }
  const size_t length_bytes = version == 1 ? 2 : 4;
  uint32_t length = 0;
  std::memcpy(&length, &rest[2], length_bytes);
  rest.remove_prefix(2 + length_bytes);
  if (length > rest.size()) return Damaged();
  const absl::string_view header = rest.substr(0, length);

  Array array;
  const absl::string_view type = ValueOf(header, "descr");
  ASSIGN_OR_RETURN(array.type, ParseType(type, allows_text));
  ASSIGN_OR_RETURN(array.shape, ParseShape(ValueOf(header, "shape")));
  const bool big_endian = type[1] == '>';
  const absl::string_view order = ValueOf(header, "fortran_order");
  const bool fortran = absl::StartsWith(order, "True");
  if (!fortran && !absl::StartsWith(order, "False")) return Damaged();

  bytes.erase(0, bytes.size() - rest.size() + length);
  array.bytes = std::move(bytes);
  RETURN_IF_ERROR(CheckSize(array));
  if (big_endian) {
    for (auto at = array.bytes.begin(); at != array.bytes.end();
         at += array.type.size) {
      std::reverse(at, at + array.type.size);
    }
  }
  if (fortran && array.size() > 0) array.bytes = FortranToRowMajor(array);
  return array;
}

}  // namespace reflexd::arrays
