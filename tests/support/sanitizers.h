#pragma once

#include "gtest/gtest.h"

// For a test that would take minutes there, as one that learns a task does.
#define SKIP_UNDER_A_SANITIZER() \
  if (::reflexd::kSanitized)     \
  GTEST_SKIP() << "too much arithmetic for a sanitizer"

namespace reflexd {

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
inline constexpr bool kSanitized = true;
#else
inline constexpr bool kSanitized = false;
#endif

}  // namespace reflexd
