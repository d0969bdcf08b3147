#include "client/arrays/array.h"

#include <bit>
#include <cstring>

#include "core/base/float16.h"
#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd::arrays {
namespace {

static_assert(std::endian::native == std::endian::little);

template <typename T>
void Widen(const char* bytes, absl::Span<double> out) {
  for (double& value : out) {
    T element;
    std::memcpy(&element, bytes, sizeof element);
    bytes += sizeof element;
    value = static_cast<double>(element);
  }
}

constexpr struct Reader {
  ElementType type;
  void (*widen)(const char*, absl::Span<double>);
} kReaders[] = {
    {{'f', 2}, Widen<Half>},     {{'f', 4}, Widen<float>},
    {{'f', 8}, Widen<double>},   {{'i', 1}, Widen<int8_t>},
    {{'i', 2}, Widen<int16_t>},  {{'i', 4}, Widen<int32_t>},
    {{'i', 8}, Widen<int64_t>},  {{'u', 1}, Widen<uint8_t>},
    {{'u', 2}, Widen<uint16_t>}, {{'u', 4}, Widen<uint32_t>},
    {{'u', 8}, Widen<uint64_t>}, {{'b', 1}, Widen<uint8_t>},
};

const Reader* FindReader(ElementType type) {
  for (const Reader& reader : kReaders) {
    if (reader.type.kind == type.kind && reader.type.size == type.size)
      return &reader;
  }
  return nullptr;
}

}  // namespace

bool ElementType::IsSupported() const { return FindReader(*this) != nullptr; }

void Array::Read(int64_t first, absl::Span<double> out) const {
  FindReader(type)->widen(bytes.data() + first * type.size, out);
}

absl::StatusOr<std::vector<std::string>> Array::Texts() const {
  std::vector<std::string> texts;
  for (size_t at = 0; at < bytes.size(); at += type.size) {
    ASSIGN_OR_RETURN(std::string text,
                     Recode(bytes.substr(at, type.size), "UCS-4LE", "UTF-8"));
    text.erase(text.find_last_not_of('\0') + 1);  // NumPy's padding.
    texts.push_back(std::move(text));
  }
  return texts;
}

}  // namespace reflexd::arrays
