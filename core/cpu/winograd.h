#pragma once

// Winograd's way to convolve with fewer products. The taps and a stretch of
// cells are each turned into values at some points, which are multiplied point
// by point, and the sums of those products give four neighbouring outputs.
//
// The points are 0, then p and -p for each p of a scheme, then infinity.

#include <array>
#include <cstddef>

namespace reflexd::cpu {

inline constexpr int kWinogradOutputs = 4;

template <size_t kPairCount>
struct WinogradScheme {
  static constexpr int kPairs = kPairCount;
  static constexpr int kPoints = 2 * kPairs + 2;  // And so many cells.
  static constexpr int kTaps = kPoints - kWinogradOutputs + 1;

  // The coefficient of t^power in the product of (t - p^2) over all pairs but
  // `skipped`, which may be -1.
  constexpr double Coefficient(int skipped, int power) const {
    std::array<double, kPairs + 1> product = {1};
    for (int pair = 0; pair < kPairs; ++pair) {
      for (int i = kPairs; i >= 0 && pair != skipped; --i)
        product[i] = (i > 0 ? product[i - 1] : 0) - product[i] * Power(pair, 2);
    }
    return product[power];
  }

  constexpr double Power(int pair, int exponent) const {
    return exponent == 0 ? 1 : p[pair] * Power(pair, exponent - 1);
  }

  // What the products at p add to an output. At -p, odd outputs change sign.
  constexpr double Share(int pair, int output) const {
    double divisor = 2 * Power(pair, 2);
    for (int other = 0; other < kPairs; ++other) {
      if (other != pair) divisor *= Power(pair, 2) - Power(other, 2);
    }
    return Power(pair, output) / divisor;
  }

  std::array<double, kPairs> p;
};

// Points near 1 round about three times less than the usual 1 and 2, and these
// and their squares are exact in a float.
inline constexpr WinogradScheme<2> kThreeTaps = {{0.625, 1.5}};
inline constexpr WinogradScheme<3> kFiveTaps = {{1, 2, 0.5}};

}  // namespace reflexd::cpu
