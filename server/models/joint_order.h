#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "server/models/version.h"

namespace reflexd {

// Translates between a caller's order of joints and a version's. It applies to
// each port that has any of those joints among its elements. Reusing one for
// the same ports and joints allocates nothing.
class JointOrder {
 public:
  // Refuses a joint that is unknown, missing or doubled. Without joints, every
  // port keeps its order.
  absl::Status Prepare(const Version& version,
                       absl::Span<const absl::string_view> joints);

  // Whether the caller's order differs from the version's in any port.
  bool reorders() const { return reorders_; }

  // These take whole rows of one port, and `to` is as large as `from`.
  void InputToModel(size_t port, InputValues from, float* to) const;
  void OutputToModel(size_t port, InputValues from, float* to) const;
  void OutputToCaller(size_t port, absl::Span<const float> from,
                      float* to) const;

  // Points each of `ports` that it reorders to a copy in `storage`.
  void InputsToModel(absl::Span<InputValues> ports,
                     std::vector<float>& storage) const;

 private:
  // Where the version has each of the caller's elements. Empty for the same
  // order.
  using Places = std::vector<uint32_t>;

  static void ToModel(const Places& places, InputValues from, float* to);

  uint64_t ports_id_ = 0;
  std::vector<std::string> joints_;
  std::vector<Places> inputs_;
  std::vector<Places> outputs_;
  bool reorders_ = false;
};

// `names` as a caller with these joints has them.
ElementNames InOrderOf(absl::Span<const absl::string_view> joints,
                       const ElementNames& names);

}  // namespace reflexd
