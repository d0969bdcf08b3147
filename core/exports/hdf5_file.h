#pragma once

// HDF5 files in memory. The library is not thread-safe.

#include <hdf5.h>

#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace reflexd::hdf5 {

// Owns an identifier, which is negative after a failed call. Calls that are
// given such a one fail in turn.
class Id {
 public:
  explicit Id(hid_t id) : id_(id) {}
  Id(Id&& other) noexcept : id_(std::exchange(other.id_, -1)) {}
  ~Id() {
    if (id_ >= 0) H5Idec_ref(id_);
  }
  hid_t operator*() const { return id_; }

 private:
  hid_t id_;
};

Id TextType();

// Opens a copy of `image`, or with none makes a new file.
Id OpenInMemory(absl::string_view image);

// Makes the groups on the way to a path. The same calls give the same bytes.
class Writer {
 public:
  Writer();

  Id Group(const std::string& path);
  Id Dataset(const std::string& path, hid_t type,
             const std::vector<hsize_t>& shape, const void* data);
  // With the attributes that RLtools gives each of its tensors.
  void Tensor(const std::string& path, hid_t type,
              const std::vector<hsize_t>& shape, const void* data);
  void Attribute(const Id& object, const std::string& name,
                 const std::string& text);

  absl::StatusOr<std::string> Finish();

 private:
  const Id file_ = OpenInMemory("");
  const Id links_{H5Pcreate(H5P_LINK_CREATE)};
  bool ok_ = true;
};

}  // namespace reflexd::hdf5
