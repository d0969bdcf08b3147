#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "absl/types/span.h"

namespace reflexd {

// A view of an input's numbers: floats, or bytes that stand for 0 to 255. Both
// mean the same to any port. Pixels travel as bytes until a lane widens them.
class InputValues {
 public:
  InputValues() = default;
  template <std::convertible_to<absl::Span<const float>> Floats>
  InputValues(const Floats& floats)  // NOLINT(*-explicit-*)
      : InputValues(absl::Span<const float>(floats).data(),
                    absl::Span<const float>(floats).size()) {}
  InputValues(const float* floats, size_t size) : data_(floats), size_(size) {}

  static InputValues OfBytes(const void* bytes, size_t size) {
    InputValues values;
    values.data_ = bytes;
    values.size_ = size;
    values.are_bytes_ = true;
    return values;
  }

  bool are_bytes() const { return are_bytes_; }
  const void* data() const { return data_; }
  size_t size() const { return size_; }
  size_t size_in_bytes() const { return size_ * element_bytes(); }
  bool empty() const { return size_ == 0; }

  // Only the one that `are_bytes` names may be called.
  absl::Span<const float> floats() const {
    return {static_cast<const float*>(data_), size_};
  }
  absl::Span<const uint8_t> bytes() const {
    return {static_cast<const uint8_t*>(data_), size_};
  }

  float operator[](size_t i) const {
    return are_bytes_ ? static_cast<float>(bytes()[i]) : floats()[i];
  }

  // They must lie within it.
  InputValues subspan(size_t first, size_t count) const {
    InputValues part = *this;
    part.data_ = static_cast<const char*>(data_) + first * element_bytes();
    part.size_ = count;
    return part;
  }
  InputValues row(size_t index, size_t size) const {
    return subspan(index * size, size);
  }

  // Returns the end of the copy.
  float* CopyTo(float* to) const {
    return are_bytes_ ? Widen(to) : std::copy_n(floats().data(), size_, to);
  }
  // Returns whether all are whole numbers from 0 to 255. If not, the copy is of
  // no use.
  [[nodiscard]] bool CopyAsBytesTo(uint8_t* to) const;

  std::vector<float> ToVector() const;
  // Its own floats, or else a copy in `storage`.
  absl::Span<const float> AsFloats(std::vector<float>& storage) const;

  // The index of the first NaN or infinity.
  std::optional<int64_t> FindNonFinite() const;

 private:
  size_t element_bytes() const { return are_bytes_ ? 1 : sizeof(float); }
  float* Widen(float* to) const;

  const void* data_ = nullptr;
  size_t size_ = 0;
  bool are_bytes_ = false;
};

}  // namespace reflexd
