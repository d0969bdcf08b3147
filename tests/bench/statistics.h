#pragma once

#include <algorithm>
#include <vector>

namespace reflexd {

inline double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

// Ours and a peer's, measured in turn so that both meet the same noise.
struct Comparison {
  std::vector<double> ours;
  std::vector<double> peer;

  // The median of each round's ours / peer.
  double Ratio() const {
    std::vector<double> ratios(ours.size());
    std::ranges::transform(ours, peer, ratios.begin(), std::divides());
    return Median(ratios);
  }
};

inline const char* Verdict(bool met) { return met ? "met" : "MISSED"; }

}  // namespace reflexd
