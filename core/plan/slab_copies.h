#pragma once

#include <map>
#include <type_traits>
#include <vector>

#include "core/base/status.h"
#include "core/plan/slab.h"

namespace reflexd {

// Collects rows of any slabs, to copy them with one call to each slab. The
// slabs and the rows' places on the host must last until Run.
template <typename Float>
class SlabCopies {
 public:
  void Add(Slab& slab, Slot slot, Float* row) {
    Copies& copies = by_slab_[&slab];
    copies.slots.push_back(slot);
    copies.rows.push_back(row);
  }

  absl::Status Run() const {
    for (const auto& [slab, copies] : by_slab_) {
      if constexpr (std::is_const_v<Float>) {
        RETURN_IF_ERROR(slab->WriteRows(copies.slots, copies.rows));
      } else {
        RETURN_IF_ERROR(slab->ReadRows(copies.slots, copies.rows));
      }
    }
    return absl::OkStatus();
  }

 private:
  struct Copies {
    std::vector<Slot> slots;
    std::vector<Float*> rows;
  };

  std::map<Slab*, Copies> by_slab_;
};

using SlabReads = SlabCopies<float>;
using SlabWrites = SlabCopies<const float>;

}  // namespace reflexd
