#include <hdf5.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "core/base/mutex.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/formats/tree.h"
#include "core/graph/builder.h"

namespace reflexd {
namespace {

// Compression and repeated links let a file yield more than its size. All that
// is read may take this much, plus a multiple of the file's size.
constexpr int64_t kBaseBudgetBytes = int64_t{64} << 20;
constexpr int64_t kBudgetPerFileByte = 4;

// The library is not thread-safe in every build. Guards all calls into it.
Mutex library_mutex;

// Holds the library, silenced and without its plugins.
class LibraryLock {
 public:
  LibraryLock() {
    H5dont_atexit();  // After a damaged file its clean-up prints, or hangs.
    H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
    H5PLset_loading_state(0);
  }

 private:
  MutexLock lock_{library_mutex};
};

// Owns an identifier of any kind, which is negative after a failed call.
class Handle {
 public:
  explicit Handle(hid_t id) : id_(id) {}
  Handle(Handle&& other) noexcept : id_(std::exchange(other.id_, -1)) {}
  ~Handle() {
    if (ok()) H5Idec_ref(id_);
  }

  bool ok() const { return id_ >= 0; }
  hid_t operator*() const { return id_; }

 private:
  hid_t id_;
};

// The error of the call that just failed.
absl::Status Damaged() {
  std::string cause = "unreadable";
  const auto innermost = [](unsigned depth, const H5E_error2_t* error,
                            void* text) -> herr_t {
    if (depth == 0 && error->desc != nullptr) {
      *static_cast<std::string*>(text) = error->desc;
    }
    return 0;
  };
  H5Ewalk2(H5E_DEFAULT, H5E_WALK_UPWARD, innermost, &cause);
  return Invalid("the HDF5 file is truncated or damaged (%s); copy it again",
                 Printable(cause.substr(0, 200)));
}

absl::Status RefuseLink(absl::string_view name, H5L_type_t type) {
  return Invalid(
      "%s is %s link, which is never followed; store the data itself",
      Quote(name), type == H5L_TYPE_SOFT ? "a soft" : "an external");
}

// Lets the library read the caller's bytes in place instead of copying them.
H5FD_file_image_callbacks_t BorrowImage(const char* image) {
  using Op = H5FD_file_image_op_t;
  return {.image_malloc = [](size_t, Op, void* bytes) { return bytes; },
          .image_memcpy = [](void* to, const void*, size_t, Op,
                             void*) { return to; },
          .image_realloc = [](void*, size_t, Op, void*) -> void* {
            return nullptr;
          },
          .image_free = [](void*, Op, void*) -> herr_t { return 0; },
          .udata_copy = [](void* bytes) { return bytes; },
          .udata_free = [](void*) -> herr_t { return 0; },
          .udata = const_cast<char*>(image)};
}

// Refuses storage that would make the library open a file or load code.
absl::Status CheckSelfContained(hid_t properties) {
  if (H5Pget_layout(properties) == H5D_VIRTUAL) {
    return Invalid(
        "it is a virtual dataset; store the data in the file itself");
  }
  if (H5Pget_external_count(properties) != 0) {
    return Invalid(
        "it uses external storage; store the data in the file itself");
  }
  for (int i = 0; i < H5Pget_nfilters(properties); ++i) {
    const H5Z_filter_t filter = H5Pget_filter2(properties, i, nullptr, nullptr,
                                               nullptr, 0, nullptr, nullptr);
    if (filter != H5Z_FILTER_DEFLATE && filter != H5Z_FILTER_SHUFFLE &&
        filter != H5Z_FILTER_FLETCHER32) {
      return Invalid(
          "it needs HDF5 filter %d; save it uncompressed or with gzip", filter);
    }
  }
  return absl::OkStatus();
}

Shape ToShape(const hsize_t* dimensions, int rank) {
  Shape shape;
  for (int i = 0; i < rank; ++i) {
    shape.push_back(
        static_cast<int64_t>(std::min<hsize_t>(dimensions[i], INT64_MAX)));
  }
  return shape;
}

class Hdf5Tree final : public Tree {
 public:
  Hdf5Tree(hid_t file, int64_t size)
      : file_(file), budget_(kBaseBudgetBytes + kBudgetPerFileByte * size) {}

  ~Hdf5Tree() override {
    const LibraryLock lock;
    H5Fclose(file_);
  }

  absl::StatusOr<Group> ReadGroup(const std::string& path) override {
    const LibraryLock lock;
    return Within(Quote(path.empty() ? "/" : path), ReadGroupLocked(path));
  }

  absl::StatusOr<Tensor> ReadDataset(const std::string& path) override {
    const LibraryLock lock;
    return Within(Quote(path), ReadDatasetLocked(path));
  }

 private:
  absl::Status Spend(int64_t bytes) {
    if (bytes > budget_) {
      return Invalid(
          "it declares %s, far more than the file holds; the file is damaged, "
          "or should be saved uncompressed",
          FormatBytes(bytes));
    }
    budget_ -= bytes;
    return absl::OkStatus();
  }

  // Looks at each link of the path before anything follows it.
  absl::StatusOr<Handle> Open(const std::string& path, H5I_type_t kind) const {
    for (size_t end = 0; end < path.size();) {
      end = std::min(path.find('/', end + 1), path.size());
      const std::string prefix = path.substr(0, end);
      const htri_t exists = H5Lexists(file_, prefix.c_str(), H5P_DEFAULT);
      if (exists == 0) return Invalid("it is missing");
      H5L_info_t link;
      if (exists < 0 ||
          H5Lget_info(file_, prefix.c_str(), &link, H5P_DEFAULT) < 0) {
        return Damaged();
      }
      if (link.type != H5L_TYPE_HARD) return RefuseLink(prefix, link.type);
    }
    Handle object(
        H5Oopen(file_, path.empty() ? "/" : path.c_str(), H5P_DEFAULT));
    if (!object.ok()) return Damaged();
    if (H5Iget_type(*object) != kind) {
      return Invalid("it must be a %s",
                     kind == H5I_GROUP ? "group" : "dataset");
    }
    return object;
  }

  absl::StatusOr<Group> ReadGroupLocked(const std::string& path) {
    ASSIGN_OR_RETURN(const Handle object, Open(path, H5I_GROUP));
    using Links = std::map<std::string, H5L_type_t>;
    Links links;
    const auto add_link = [](hid_t, const char* name, const H5L_info_t* link,
                             void* found) -> herr_t {
      static_cast<Links*>(found)->emplace(name, link->type);
      return 0;
    };
    std::set<std::string> attributes;
    const auto add_attribute = [](hid_t, const char* name, const H5A_info_t*,
                                  void* found) -> herr_t {
      static_cast<std::set<std::string>*>(found)->emplace(name);
      return 0;
    };
    if (H5Literate(*object, H5_INDEX_NAME, H5_ITER_NATIVE, nullptr, add_link,
                   &links) < 0 ||
        H5Aiterate2(*object, H5_INDEX_NAME, H5_ITER_NATIVE, nullptr,
                    add_attribute, &attributes) < 0) {
      return Damaged();
    }
    Group group;
    for (const auto& [name, type] : links) {
      if (type != H5L_TYPE_HARD) return RefuseLink(name, type);
      group.children.insert(name);
    }
    for (const std::string& name : attributes) {
      RETURN_IF_ERROR(ReadAttribute(*object, name, group));
    }
    return group;
  }

  absl::Status ReadAttribute(hid_t object, const std::string& name,
                             Group& group) {
    const Handle attribute(H5Aopen(object, name.c_str(), H5P_DEFAULT));
    if (!attribute.ok()) return Damaged();
    const Handle type(H5Aget_type(*attribute));
    const Handle space(H5Aget_space(*attribute));
    if (H5Tget_class(*type) != H5T_STRING ||
        H5Sget_simple_extent_npoints(*space) != 1) {
      return absl::OkStatus();
    }
    std::string& text = group.attributes[name];
    if (H5Tis_variable_str(*type) > 0) {
      char* value = nullptr;
      if (H5Aread(*attribute, *type, &value) < 0) return Damaged();
      if (value != nullptr) text = value;
      H5free_memory(value);
      return Spend(std::ssize(text));
    }
    const size_t size = H5Tget_size(*type);
    RETURN_IF_ERROR(Spend(static_cast<int64_t>(size)));
    text.resize(size);
    if (H5Aread(*attribute, *type, text.data()) < 0) return Damaged();
    text.resize(std::strlen(text.c_str()));
    return absl::OkStatus();
  }

  absl::StatusOr<Tensor> ReadDatasetLocked(const std::string& path) {
    ASSIGN_OR_RETURN(const Handle dataset, Open(path, H5I_DATASET));
    const Handle properties(H5Dget_create_plist(*dataset));
    if (!properties.ok()) return Damaged();
    // First, because asking a virtual dataset for its shape opens its sources.
    RETURN_IF_ERROR(CheckSelfContained(*properties));

    const Handle type(H5Dget_type(*dataset));
    const H5T_class_t kind = H5Tget_class(*type);
    const size_t width = H5Tget_size(*type);
    if ((kind != H5T_FLOAT && kind != H5T_INTEGER) || width > sizeof(double)) {
      return Invalid("it must hold numbers, as float32 or float64");
    }
    const Handle space(H5Dget_space(*dataset));
    std::array<hsize_t, H5S_MAX_RANK> dimensions{};
    const int rank =
        H5Sget_simple_extent_dims(*space, dimensions.data(), nullptr);
    if (rank < 0) return Damaged();
    Shape shape = ToShape(dimensions.data(), rank);
    ASSIGN_OR_RETURN(const int64_t count,
                     CheckedElementCount(shape, kMaxParameterCount));
    RETURN_IF_ERROR(Spend(count * int64_t{sizeof(float)}));
    if (H5Pget_layout(*properties) == H5D_CHUNKED) {  // Unpacked whole.
      const int axes =
          H5Pget_chunk(*properties, H5S_MAX_RANK, dimensions.data());
      RETURN_IF_ERROR(Within(
          "its chunks", CheckedElementCount(ToShape(dimensions.data(), axes),
                                            count + kBaseBudgetBytes / 8)
                            .status()));
    }
    // The library would make up zeros for what was never written.
    const hsize_t least = H5Pget_nfilters(*properties) > 0 ? 1 : count * width;
    if (H5Dget_storage_size(*dataset) < least) {
      return Invalid(
          "its values were never written; save the checkpoint again");
    }
    Tensor tensor = Tensor::Filled(std::move(shape), 0);
    if (H5Dread(*dataset, H5T_NATIVE_FLOAT, H5S_ALL, H5S_ALL, H5P_DEFAULT,
                tensor.values.data()) < 0) {
      return Damaged();
    }
    return tensor;
  }

  const hid_t file_;
  int64_t budget_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Tree>> OpenHdf5(absl::string_view bytes) {
  const LibraryLock lock;
  const Handle access(H5Pcreate(H5P_FILE_ACCESS));
  H5FD_file_image_callbacks_t callbacks = BorrowImage(bytes.data());
  if (H5Pset_fapl_core(*access, /*increment=*/1, /*backing_store=*/false) < 0 ||
      H5Pset_file_image_callbacks(*access, &callbacks) < 0 ||
      H5Pset_file_image(*access, callbacks.udata, bytes.size()) < 0) {
    return Damaged();
  }
  // The name must be of no file on disk, and of no other open image.
  static uint64_t images = 0;
  const std::string name = absl::StrFormat("/dev/null/%d", ++images);
  const hid_t file = H5Fopen(name.c_str(), H5F_ACC_RDONLY, *access);
  if (file < 0) return Damaged();
  return std::make_unique<Hdf5Tree>(file, std::ssize(bytes));
}

}  // namespace reflexd
