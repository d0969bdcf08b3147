#include "core/plan/input_values.h"

#include <array>
#include <cstring>

#include "core/graph/tensor.h"

namespace reflexd {

float* InputValues::Widen(float* to) const {
  // The compiler vectorizes a loop of a fixed length over a local array.
  constexpr size_t kBlock = 16;
  const uint8_t* const from = bytes().data();
  const size_t size = size_;
  size_t at = 0;
  for (; at + kBlock <= size; at += kBlock) {
    std::array<uint8_t, kBlock> block;
    std::memcpy(block.data(), from + at, kBlock);
    for (size_t i = 0; i < kBlock; ++i) to[at + i] = block[i];
  }
  return std::copy(from + at, from + size, to + at);
}

bool InputValues::CopyAsBytesTo(uint8_t* to) const {
  if (are_bytes_) {
    std::ranges::copy(bytes(), to);
    return true;
  }
  for (const float value : floats()) {
    if (!(value >= 0 && value <= UINT8_MAX)) return false;
    *to = static_cast<uint8_t>(value);
    if (static_cast<float>(*to++) != value) return false;
  }
  return true;
}

std::vector<float> InputValues::ToVector() const {
  std::vector<float> copy(size_);
  CopyTo(copy.data());
  return copy;
}

absl::Span<const float> InputValues::AsFloats(
    std::vector<float>& storage) const {
  if (!are_bytes_) return floats();
  storage.resize(size_);
  Widen(storage.data());
  return storage;
}

std::optional<int64_t> InputValues::FindNonFinite() const {
  return are_bytes_ ? std::nullopt : reflexd::FindNonFinite(floats());
}

}  // namespace reflexd
