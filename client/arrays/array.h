#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"

namespace reflexd::arrays {

// The limit on a file, and on the arrays that are unpacked from it.
inline constexpr int64_t kMaxBytes = int64_t{4} << 30;

// As NumPy writes it: 'f', 'i', 'u' or 'b', or 'U' for text, and a size in
// bytes.
struct ElementType {
  char kind = 'f';
  int size = sizeof(double);

  bool IsSupported() const;  // Whether it is a number that Read can widen.
  bool IsText() const { return kind == 'U'; }
};

// Numbers in the type that they were saved in, so that images stay small.
struct Array {
  std::vector<int64_t> shape;
  ElementType type;
  std::string bytes;  // Row-major and little-endian.

  int64_t size() const { return std::ssize(bytes) / type.size; }
  // Fills `out` with the elements from number `first` on.
  void Read(int64_t first, absl::Span<double> out) const;
  // The elements of an array of text, in UTF-8.
  absl::StatusOr<std::vector<std::string>> Texts() const;
};

}  // namespace reflexd::arrays
