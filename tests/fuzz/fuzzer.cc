// libFuzzer's entry to the target that $REFLEXD_FUZZ_TARGET names.

#include <cstdint>
#include <cstdlib>

#include "tests/fuzz/targets.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const reflexd::fuzz::Target kTarget = reflexd::fuzz::FindTarget(
      absl::NullSafeStringView(std::getenv("REFLEXD_FUZZ_TARGET")));
  reflexd::fuzz::Require(kTarget != nullptr,
                         "REFLEXD_FUZZ_TARGET names a target");
  kTarget({reinterpret_cast<const char*>(data), size});
  return 0;
}
