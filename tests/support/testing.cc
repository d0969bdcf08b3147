#include "tests/support/testing.h"

#include <bit>
#include <cmath>
#include <cstdlib>
#include <filesystem>

#include "absl/strings/match.h"
#include "core/base/file.h"

namespace reflexd {
namespace {

template <typename Same>
testing::AssertionResult Compare(absl::Span<const float> actual,
                                 absl::Span<const float> expected, Same same) {
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure()
           << actual.size() << " values, expected " << expected.size();
  }
  for (size_t i = 0; i < actual.size(); ++i) {
    if (!same(actual[i], expected[i])) {
      return testing::AssertionFailure() << absl::StrFormat(
                 "value %d is %.9g, expected %.9g", i, actual[i], expected[i]);
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace

testing::AssertionResult IsError(const absl::Status& status,
                                 absl::StatusCode code,
                                 std::initializer_list<std::string> words) {
  if (status.code() != code) {
    return testing::AssertionFailure() << "expected " << code << ": " << status;
  }
  for (const std::string& word : words) {
    if (!absl::StrContains(status.message(), word)) {
      return testing::AssertionFailure()
             << "no \"" << word << "\" in " << status;
    }
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult AllNear(absl::Span<const float> actual,
                                 absl::Span<const float> expected,
                                 double absolute, double relative) {
  return Compare(actual, expected, [&](double a, double e) {
    return std::abs(a - e) <= absolute + relative * std::abs(e);
  });
}

testing::AssertionResult SameBits(absl::Span<const float> actual,
                                  absl::Span<const float> expected) {
  return Compare(actual, expected, [](float a, float e) {
    return std::bit_cast<uint32_t>(a) == std::bit_cast<uint32_t>(e);
  });
}

std::string SourcePath(const std::string& relative) {
  // Set when the tests run away from the checkout that built them.
  const char* root = std::getenv("REFLEXD_SOURCE_DIR");
  return std::string(root != nullptr ? root : REFLEXD_SOURCE_DIR) + "/" +
         relative;
}

TempDir::TempDir() : path_(testing::TempDir() + "reflexd-XXXXXX") {
  if (mkdtemp(path_.data()) == nullptr) {
    throw std::runtime_error("cannot create " + path_);
  }
}

TempDir::~TempDir() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::string TempDir::Write(const std::string& name,
                           absl::string_view contents) const {
  std::string file = path_ + "/" + name;
  Must(WriteFile(file, contents));
  return file;
}

}  // namespace reflexd
