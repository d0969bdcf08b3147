#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <initializer_list>
#include <stdexcept>
#include <string>
#include <utility>

#include "absl/types/span.h"
#include "core/base/status.h"

#define EXPECT_OK(expression) \
  EXPECT_EQ(::reflexd::StatusOf(expression), absl::OkStatus())
#define ASSERT_OK(expression) \
  ASSERT_EQ(::reflexd::StatusOf(expression), absl::OkStatus())

namespace reflexd {

inline absl::Status StatusOf(const absl::Status& status) { return status; }
template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// For set-up that must work: an error fails the test, and ends it.
inline void Must(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}
template <typename T>
T Must(absl::StatusOr<T> result) {
  Must(result.status());
  return *std::move(result);
}

// Whether `status` has `code` and its message holds each of `words`.
testing::AssertionResult IsError(const absl::Status& status,
                                 absl::StatusCode code,
                                 std::initializer_list<std::string> words = {});
template <typename Result>
testing::AssertionResult IsInvalid(const Result& result,
                                   std::initializer_list<std::string> words) {
  return IsError(StatusOf(result), absl::StatusCode::kInvalidArgument, words);
}

// Whether each value is within absolute + relative * |expected|. NaN never is.
testing::AssertionResult AllNear(absl::Span<const float> actual,
                                 absl::Span<const float> expected,
                                 double absolute, double relative = 0);

testing::AssertionResult SameBits(absl::Span<const float> actual,
                                  absl::Span<const float> expected);

// A path in the repository.
std::string SourcePath(const std::string& relative);

// A fresh directory that is removed with everything in it.
class TempDir {
 public:
  TempDir();
  ~TempDir();
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;

  const std::string& path() const { return path_; }
  // Returns the new file's path.
  std::string Write(const std::string& name, absl::string_view contents) const;

 private:
  std::string path_;
};

}  // namespace reflexd
