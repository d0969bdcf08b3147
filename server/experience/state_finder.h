#pragma once

#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "server/experience/used_steps.h"
#include "server/lifecycle/catalog.h"

namespace reflexd {

// Computes the states in the middle of a model's runs, from the states that the
// runs begin with. Not thread-safe, and slow.
class StateFinder {
 public:
  // Both must outlive it.
  StateFinder(const ModelState& model, Store& store)
      : model_(model), store_(store) {}

  // The last step of its run, up to `step`, whose state the log has.
  static LoggedStep LastWithKnownState(LoggedStep step);

  // The state that `step` ran from. There is none if its version or its
  // statistics are gone, or if the steps do not give the logged actions again,
  // as may happen on another processor or in another batch on a GPU.
  std::optional<std::vector<float>> StateBefore(const LoggedStep& step);

 private:
  // Null if they are gone.
  const Normalizers* NormalizersOf(const KeptVersion& kept, uint64_t revision);

  const ModelState& model_;
  Store& store_;
  // By version and revision.
  std::map<std::pair<uint64_t, uint64_t>, std::optional<Normalizers>> known_;
};

}  // namespace reflexd
