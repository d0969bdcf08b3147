#pragma once

#include <algorithm>
#include <string>
#include <string_view>

namespace reflexd {

// Whether an array is one that a recording holds besides its ports, and so is
// no mistake in a dataset. `arrays` maps the names of all of the dataset's.
template <typename Arrays>
bool IsRecordedArray(const std::string& name, const Arrays& arrays) {
  constexpr std::string_view kInEveryRecording[] = {
      "session", "session_names", "started", "step", "version"};
  // Other data has these names too, and its owner should learn they are
  // ignored.
  constexpr std::string_view kBesideFinalIndex[] = {
      "clamped", "executed",    "gap",         "reported", "revision",
      "reward",  "state_index", "state_sizes", "states",   "terminated",
      "time",    "truncated",   "explored",    "step_key"};
  // An array has a suffix if a port has its name.
  const std::string stem = name.substr(0, name.find_last_not_of('_') + 1);
  return std::ranges::count(kInEveryRecording, stem) > 0 ||
         (arrays.contains("final_index") &&
          (stem.starts_with("final_") ||
           std::ranges::count(kBesideFinalIndex, stem) > 0));
}

}  // namespace reflexd
