#pragma once

#include "gtest/gtest.h"

// For a test that learns a whole task or runs many trials: it would take
// minutes.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define SKIP_UNDER_A_SANITIZER() \
  GTEST_SKIP() << "too much arithmetic for a sanitizer"
#else
#define SKIP_UNDER_A_SANITIZER() static_cast<void>(0)
#endif
