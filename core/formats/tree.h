#pragma once

// What HDF5 and RLtools' tar layout have in common.

#include <map>
#include <memory>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "core/graph/tensor.h"

namespace reflexd {

struct Group {
  std::map<std::string, std::string> attributes;  // Those that are strings.
  std::set<std::string> children;
};

// Groups and datasets by path: "" is the root, then "/actor/layers/0". It reads
// nothing but its own bytes, and errors name the path. For one thread.
class Tree {
 public:
  virtual ~Tree() = default;
  virtual absl::StatusOr<Group> ReadGroup(const std::string& path) = 0;
  // Converts to float32. A dataset that the file is too small for is refused.
  virtual absl::StatusOr<Tensor> ReadDataset(const std::string& path) = 0;
};

// `bytes` must outlive the tree. The HDF5 library may crash on a damaged file:
// see isolated.h.
absl::StatusOr<std::unique_ptr<Tree>> OpenHdf5(absl::string_view bytes);
absl::StatusOr<std::unique_ptr<Tree>> OpenTar(absl::string_view bytes);

}  // namespace reflexd
