#include "core/exports/hdf5_file.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace reflexd::hdf5 {

Id TextType() {
  Id type(H5Tcopy(H5T_C_S1));
  H5Tset_size(*type, H5T_VARIABLE);
  H5Tset_cset(*type, H5T_CSET_UTF8);
  return type;
}

Id OpenInMemory(absl::string_view image) {
  constexpr char kNoFile[] = "/dev/null/memory";
  H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
  const Id access(H5Pcreate(H5P_FILE_ACCESS));
  H5Pset_fapl_core(*access, /*increment=*/1 << 20, /*backing_store=*/false);
  if (image.empty())
    return Id(H5Fcreate(kNoFile, H5F_ACC_TRUNC, H5P_DEFAULT, *access));
  H5Pset_file_image(*access, const_cast<char*>(image.data()), image.size());
  return Id(H5Fopen(kNoFile, H5F_ACC_RDONLY, *access));
}

Writer::Writer() { H5Pset_create_intermediate_group(*links_, 1); }

Id Writer::Group(const std::string& path) {
  Id group(H5Gcreate2(*file_, path.c_str(), *links_, H5P_DEFAULT, H5P_DEFAULT));
  ok_ &= *group >= 0;
  return group;
}

Id Writer::Dataset(const std::string& path, hid_t type,
                   const std::vector<hsize_t>& shape, const void* data) {
  const Id space(
      H5Screate_simple(static_cast<int>(shape.size()), shape.data(), nullptr));
  const Id creation(H5Pcreate(H5P_DATASET_CREATE));
  H5Pset_obj_track_times(*creation, false);
  Id dataset(H5Dcreate2(*file_, path.c_str(), type, *space, *links_, *creation,
                        H5P_DEFAULT));
  ok_ &= H5Dwrite(*dataset, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, data) >= 0;
  return dataset;
}

void Writer::Tensor(const std::string& path, hid_t type,
                    const std::vector<hsize_t>& shape, const void* data) {
  const Id dataset = Dataset(path, type, shape, data);
  Attribute(dataset, "type", "tensor");
  Attribute(dataset, "num_dims", absl::StrCat(shape.size()));
  for (size_t i = 0; i < shape.size(); ++i)
    Attribute(dataset, absl::StrCat("dim_", i), absl::StrCat(shape[i]));
}

void Writer::Attribute(const Id& object, const std::string& name,
                       const std::string& text) {
  const Id type = TextType();
  const Id attribute(H5Acreate2(*object, name.c_str(), *type,
                                *Id(H5Screate(H5S_SCALAR)), H5P_DEFAULT,
                                H5P_DEFAULT));
  const char* value = text.c_str();
  ok_ &= H5Awrite(*attribute, *type, &value) >= 0;
}

absl::StatusOr<std::string> Writer::Finish() {
  H5Fflush(*file_, H5F_SCOPE_GLOBAL);
  std::string bytes(std::max<ssize_t>(H5Fget_file_image(*file_, nullptr, 0), 0),
                    '\0');
  if (ok_ && H5Fget_file_image(*file_, bytes.data(), bytes.size()) > 0)
    return bytes;
  return absl::InternalError("the HDF5 library could not write the file");
}

}  // namespace reflexd::hdf5
