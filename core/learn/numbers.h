#pragma once

// Algorithm::Numbers is a list of finite floats. These two write and read it.

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "core/layers/statistics.h"

namespace reflexd::learn {

struct NumberWriter {
  void Whole(uint64_t value);
  void Real(double value);
  void Sums(const Moments& moments);
  // The place for `count` floats, until the next call.
  absl::Span<float> Floats(int64_t count);

  std::vector<float> numbers;
};

// Past the end it gives zeros, so that a caller reads all and checks once.
class NumberReader {
 public:
  explicit NumberReader(absl::Span<const float> numbers) : rest_(numbers) {}

  // Reads the Whole that comes first. Its low 16 bits count the versions of an
  // algorithm's format, and a later one is FAILED_PRECONDITION.
  absl::Status ExpectFormat(uint64_t format);

  uint64_t Whole();
  double Real();
  // A Whole that leaves room to count on without overflow.
  int64_t Count() {
    return static_cast<int64_t>(Whole() & (~uint64_t{0} >> 2));
  }
  // `moments` must have its number of features.
  void Sums(Moments& moments);
  // Empty past the end.
  absl::Span<const float> Floats(int64_t count);

  // DATA_LOSS if something was missing or malformed.
  absl::Status status() const;
  // The same, and also if something is left over.
  absl::Status Finish();

 private:
  absl::Span<const float> rest_;
  bool failed_ = false;
};

}  // namespace reflexd::learn
