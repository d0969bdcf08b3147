#pragma once

#include <memory>
#include <utility>

#include "core/base/status.h"
#include "core/plan/backend.h"

namespace reflexd {

// An executable's part in a slab, which lives until its last share is gone.
// Thread-safe.
template <typename S>
class SlabShare {
 public:
  // The slab that `options` say to share, or else the one that `create` makes.
  template <typename Create>
  static absl::StatusOr<std::shared_ptr<S>> Find(const Plan& plan,
                                                 const CompileOptions& options,
                                                 const Create& create) {
    Executable* other = options.shares_slab_with;
    if (other == nullptr) return create();
    auto slab = std::dynamic_pointer_cast<S>(other->slab().shared_from_this());
    // The initial state is a slot of the slab.
    if (slab == nullptr || other->plan().initial_state != plan.initial_state) {
      return Invalid(
          "models can share sessions only if they have the same device and the "
          "same initial state");
    }
    return slab;
  }

  explicit SlabShare(std::shared_ptr<S> slab) : slab_(std::move(slab)) {
    slab_->AddHolder(this);
  }
  SlabShare(const SlabShare&) = delete;
  SlabShare& operator=(const SlabShare&) = delete;
  ~SlabShare() { slab_->RemoveHolder(this); }

  S& operator*() const { return *slab_; }
  S* operator->() const { return slab_.get(); }

  // Only the oldest share counts the slab, so that a sum has it once.
  int64_t bytes() const {
    return slab_->IsOldestHolder(this) ? slab_->held_bytes() : 0;
  }

 private:
  const std::shared_ptr<S> slab_;
};

}  // namespace reflexd
