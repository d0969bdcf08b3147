#pragma once

#include <cstdint>

namespace reflexd {

// Multiply-adds on registers alone, in the widest vectors that there are.
struct FmaPeak {
  static int64_t MultiplyAddsPerStep();
  static void Step();
};

}  // namespace reflexd
