#pragma once

// The tests that every backend must pass. Run them on one with
//   INSTANTIATE_TEST_SUITE_P(Prefix, BackendTest, testing::Values(...),
//                            BackendTest::Name);

#include <functional>
#include <memory>
#include <string>

#include "core/plan/backend.h"
#include "tests/support/testing.h"

namespace reflexd {

struct BackendUnderTest {
  std::string name;
  // UNAVAILABLE skips the tests; any other error fails them.
  std::function<absl::StatusOr<std::unique_ptr<Backend>>()> make;
};

class BackendTest : public testing::TestWithParam<BackendUnderTest> {
 public:
  static std::string Name(const testing::TestParamInfo<ParamType>& info) {
    return info.param.name;
  }

 protected:
  void SetUp() override;

  std::unique_ptr<Backend> backend_;
};

}  // namespace reflexd
