#include "core/learn/numbers.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "absl/strings/str_format.h"
#include "core/graph/tensor.h"

namespace reflexd::learn {

// A float holds 16 bits exactly.
void NumberWriter::Whole(uint64_t value) {
  for (int shift = 48; shift >= 0; shift -= 16)
    numbers.push_back(static_cast<float>((value >> shift) & 0xffff));
}

void NumberWriter::Real(double value) { Whole(std::bit_cast<uint64_t>(value)); }

void NumberWriter::Sums(const Moments& moments) {
  Real(moments.count);
  for (const double mean : moments.mean) Real(mean);
  for (const double squares : moments.squares) Real(squares);
}

absl::Span<float> NumberWriter::Floats(int64_t count) {
  numbers.resize(numbers.size() + count);
  return absl::MakeSpan(numbers).last(count);
}

absl::Status NumberReader::ExpectFormat(uint64_t format) {
  constexpr uint64_t kVersions = 1 << 16;
  const uint64_t found = Whole();
  if (found > format && found / kVersions == format / kVersions) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the learner's saved state has format version %d, and this server "
        "reads up to %d; upgrade it, or start a new job",
        found % kVersions, format % kVersions));
  }
  failed_ |= found != format;
  return status();
}

uint64_t NumberReader::Whole() {
  uint64_t value = 0;
  for (const float part : Floats(4)) {
    failed_ |= part < 0 || part > 0xffff;
    if (failed_) return 0;
    value = (value << 16) | static_cast<uint64_t>(part);
  }
  return value;
}

double NumberReader::Real() {
  const auto value = std::bit_cast<double>(Whole());
  failed_ |= !std::isfinite(value);
  return failed_ ? 0 : value;
}

void NumberReader::Sums(Moments& moments) {
  moments.count = std::max(Real(), 0.0);
  for (double& mean : moments.mean) mean = Real();
  for (double& squares : moments.squares) squares = std::max(Real(), 0.0);
}

absl::Span<const float> NumberReader::Floats(int64_t count) {
  failed_ |= count < 0 || count > std::ssize(rest_) ||
             FindNonFinite(rest_.first(count)).has_value();
  if (failed_) return {};
  const absl::Span<const float> floats = rest_.first(count);
  rest_.remove_prefix(count);
  return floats;
}

absl::Status NumberReader::status() const {
  if (!failed_) return absl::OkStatus();
  return absl::DataLossError(
      "the learner's saved state does not fit the model");
}

absl::Status NumberReader::Finish() {
  failed_ |= !rest_.empty();
  return status();
}

}  // namespace reflexd::learn
