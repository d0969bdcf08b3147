#include "server/models/packed_elements.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <type_traits>
#include <utility>

#include "core/base/float16.h"
#include "core/base/narrow.h"
#include "core/base/status.h"

namespace reflexd {
namespace {

static_assert(std::endian::native == std::endian::little);

struct Boolean {
  explicit operator float() const { return byte == 0 ? 0 : 1; }
  uint8_t byte;
};

// `bytes` holds packed elements of type T.
template <typename T>
absl::Status Widen(absl::string_view bytes, std::vector<float>& values) {
  if (bytes.size() % sizeof(T) != 0) {
    return Invalid("it has %d bytes, but each element has %d", bytes.size(),
                   sizeof(T));
  }
  values.resize(bytes.size() / sizeof(T));
  for (size_t i = 0; i < values.size(); ++i) {
    T element;
    std::memcpy(&element, &bytes[i * sizeof(T)], sizeof(T));
    if constexpr (std::is_integral_v<T> && sizeof(T) >= sizeof(float)) {
      constexpr auto kLargest = static_cast<int32_t>(kLargestWhole);
      if (std::cmp_greater(element, kLargest) ||
          std::cmp_less(element, -kLargest)) {
        return Invalid("element %d is %d, beyond the limit of +-%d", i, element,
                       kLargest);
      }
    }
    values[i] = static_cast<float>(element);
  }
  return absl::OkStatus();
}

template <typename T>
T ElementOf(float value) {
  if constexpr (std::is_same_v<T, Half>) {
    return {RoundToHalf(value)};
  } else if constexpr (std::is_same_v<T, Bfloat16>) {
    return {RoundToBfloat16(value)};
  } else if constexpr (std::is_floating_point_v<T>) {
    return value;
  } else {
    // The range keeps the conversion defined, whatever a model computes.
    constexpr float kLimit = 0x1p62F;
    return static_cast<T>(
        static_cast<int64_t>(std::clamp(value, -kLimit, kLimit)));
  }
}

// Packs `values` as elements of type T.
template <typename T>
void Narrow(absl::Span<const float> values, std::string& bytes) {
  bytes.resize(values.size() * sizeof(T));
  for (size_t i = 0; i < values.size(); ++i) {
    const T element = ElementOf<T>(values[i]);
    std::memcpy(&bytes[i * sizeof(T)], &element, sizeof(T));
  }
}

constexpr struct Packing {
  ElementType type;
  absl::Status (*unpack)(absl::string_view, std::vector<float>&);
  void (*pack)(absl::Span<const float>, std::string&);
} kPackings[] = {
    {ElementType::kFloat32, Widen<float>, Narrow<float>},
    {ElementType::kUint8, nullptr, Narrow<uint8_t>},
    {ElementType::kFloat64, Widen<double>, Narrow<double>},
    {ElementType::kFloat16, Widen<Half>, Narrow<Half>},
    {ElementType::kBfloat16, Widen<Bfloat16>, Narrow<Bfloat16>},
    {ElementType::kBool, Widen<Boolean>, Narrow<bool>},
    {ElementType::kInt8, Widen<int8_t>, Narrow<int8_t>},
    {ElementType::kInt16, Widen<int16_t>, Narrow<int16_t>},
    {ElementType::kInt32, Widen<int32_t>, Narrow<int32_t>},
    {ElementType::kInt64, Widen<int64_t>, Narrow<int64_t>},
    {ElementType::kUint16, Widen<uint16_t>, Narrow<uint16_t>},
    {ElementType::kUint32, Widen<uint32_t>, Narrow<uint32_t>},
    {ElementType::kUint64, Widen<uint64_t>, Narrow<uint64_t>},
};

const Packing& PackingOf(ElementType type) {
  return *std::ranges::find(kPackings, type, &Packing::type);
}

}  // namespace

absl::StatusOr<InputValues> UnpackElements(ElementType type,
                                           absl::string_view bytes,
                                           std::vector<float>& unpacked) {
  if (type == ElementType::kUint8)
    return InputValues::OfBytes(bytes.data(), bytes.size());
  RETURN_IF_ERROR(PackingOf(type).unpack(bytes, unpacked));
  return InputValues(unpacked);
}

void PackElements(ElementType type, absl::Span<const float> values,
                  std::string& bytes) {
  PackingOf(type).pack(values, bytes);
}

}  // namespace reflexd
