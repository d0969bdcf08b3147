#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "absl/strings/string_view.h"

namespace reflexd {

class Stepper;

// Where a replica looks for the sessions that it lacks, before it takes one for
// new or lost. Thread-safe.
class SessionSource {
 public:
  struct Wish {
    std::shared_ptr<Stepper> stepper;
    // These last until `then`.
    absl::string_view owner;
    std::vector<absl::string_view> ids;
    bool lacks_weights =
        false;  // A token is for a version that it may not have heard of yet.
    std::function<void()> then;
  };

  // Restores what it finds into the stepper. Calls `then` once, on another
  // thread.
  virtual void Fetch(Wish wish) = 0;

 protected:
  ~SessionSource() = default;
};

}  // namespace reflexd
