#pragma once

#include <hdf5.h>

#include <functional>
#include <map>
#include <string>

#include "core/formats/checkpoint.h"
#include "tests/support/graphs.h"

namespace reflexd {

// The contents of an RLtools checkpoint, to be edited and then written.
struct RltoolsFile {
  // Lays out a Chain of RLtools' layers as today's RLtools does, with the
  // reference backend's results as its example. A Bound becomes a TD3 head.
  explicit RltoolsFile(const Graph& graph);
  RltoolsFile() = default;

  // These two also cover everything below the path.
  void Remove(const std::string& path) { Move(path, ""); }
  void Move(const std::string& from, const std::string& to);

  // `edit` gets the open file, after the rest has been written.
  std::string Hdf5(const std::function<void(hid_t)>& edit = {}) const;
  // With `symlink`, an entry of that name is added.
  std::string Tar(const std::string& prefix = "",
                  const char* symlink = nullptr) const;

  std::map<std::string, std::map<std::string, std::string>> groups;
  std::map<std::string, Tensor> datasets;
  bool float64 = false;
  bool fixed_ascii_attributes = false;
};

// Damages a few bytes, or cuts the end off.
std::string Mutate(std::string bytes, Random& random);

}  // namespace reflexd
