#include <archive.h>
#include <archive_entry.h>

#include <cstring>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/base/float16.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/formats/tree.h"
#include "core/graph/builder.h"

namespace reflexd {
namespace {

constexpr int64_t kBlockBytes = 512;
constexpr size_t kMaxEntries = 200'000;
constexpr size_t kMaxMetaBytes = size_t{1} << 20;

// From a path that starts with a slash to that file's part of the archive.
// RLtools adds a group's 'meta' each time that it writes the attributes, so
// that name can repeat.
using Files = std::multimap<std::string, absl::string_view>;

template <typename T>
absl::StatusOr<Tensor> Convert(absl::string_view data, Shape shape) {
  ASSIGN_OR_RETURN(const size_t count,
                   CheckedElementCount(shape, kMaxParameterCount));
  if (data.size() != count * sizeof(T)) {
    return Invalid("it has %d bytes where shape %s needs %d", data.size(),
                   ShapeText(shape), count * sizeof(T));
  }
  Tensor tensor = Tensor::Filled(std::move(shape), 0);
  for (size_t i = 0; i < count; ++i) {
    T value;
    std::memcpy(&value, data.data() + i * sizeof(T), sizeof(T));
    tensor.values[i] = static_cast<float>(value);
  }
  return tensor;
}

class TarTree final : public Tree {
 public:
  explicit TarTree(Files files) : files_(std::move(files)) {}

  absl::StatusOr<Group> ReadGroup(const std::string& path) override {
    Group group;
    ASSIGN_OR_RETURN(group.attributes, Within(Quote(path), ReadMeta(path)));
    const std::string prefix = path + "/";
    for (auto file = files_.lower_bound(prefix);
         file != files_.end() && absl::StartsWith(file->first, prefix);
         ++file) {
      const size_t end = file->first.find('/', prefix.size());
      if (end == std::string::npos) continue;  // Children are folders.
      group.children.insert(
          file->first.substr(prefix.size(), end - prefix.size()));
    }
    if (!path.empty() && group.children.empty() &&
        !files_.contains(path + "/meta")) {
      return Invalid("%s: it is missing", Quote(path));
    }
    return group;
  }

  absl::StatusOr<Tensor> ReadDataset(const std::string& path) override {
    return Within(Quote(path), ReadTensor(path));
  }

 private:
  using Meta = std::map<std::string, std::string>;

  absl::StatusOr<Meta> ReadMeta(const std::string& path) const {
    Meta meta;
    size_t bytes = 0;
    const auto [first, last] = files_.equal_range(path + "/meta");
    for (auto file = first; file != last; ++file) {
      if ((bytes += file->second.size()) > kMaxMetaBytes) {
        return Invalid("its 'meta' is larger than the limit of %s",
                       FormatBytes(kMaxMetaBytes));
      }
      for (const absl::string_view line : absl::StrSplit(file->second, '\n')) {
        const size_t colon = line.find(": ");
        if (colon == line.npos) continue;
        const absl::string_view value = line.substr(colon + 2);
        const auto entry = meta.emplace(line.substr(0, colon), value).first;
        if (file != first && entry->second != value) {
          return Invalid(
              "the archive holds its 'meta' twice, with different values for "
              "%s; make the archive anew",
              Quote(entry->first));
        }
      }
    }
    return meta;
  }

  absl::StatusOr<Tensor> ReadTensor(const std::string& path) const {
    const auto file = files_.find(path + "/data");
    if (file == files_.end()) return Invalid("it is missing");
    ASSIGN_OR_RETURN(Meta meta, ReadMeta(path));
    // Early tars describe a matrix in words of its own.
    if (meta["type"] == "matrix") {
      meta.insert({{"num_dims", "2"},
                   {"dim_0", meta["rows"]},
                   {"dim_1", meta["cols"]}});
    }
    int rank = 0;
    if (!absl::SimpleAtoi(meta["num_dims"], &rank) || rank < 0 ||
        rank > kMaxRank) {
      return Invalid("its 'meta' needs a num_dims from 0 to %d", kMaxRank);
    }
    Shape shape(rank);
    for (int i = 0; i < rank; ++i) {
      if (!absl::SimpleAtoi(meta[absl::StrCat("dim_", i)], &shape[i])) {
        return Invalid("its 'meta' needs a number for dim_%d", i);
      }
    }
    const absl::string_view data = file->second;
    const std::string& dtype = meta["dtype"];
    if (dtype == "float32") return Convert<float>(data, shape);
    if (dtype == "float64") return Convert<double>(data, shape);
    if (dtype == "bf16") return Convert<Bfloat16>(data, shape);
    if (dtype == "int32") return Convert<int32_t>(data, shape);
    if (dtype == "int64") return Convert<int64_t>(data, shape);
    if (dtype == "uint8" || dtype == "bool")
      return Convert<uint8_t>(data, shape);
    return Invalid("it has the unknown dtype %s", Quote(dtype));
  }

  const Files files_;
};

absl::Status Damaged(const char* cause) {
  return Invalid("the tar file is truncated or damaged (%s); copy it again",
                 Printable(cause != nullptr ? cause : "unreadable"));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Tree>> OpenTar(absl::string_view bytes) {
  const std::unique_ptr<archive, int (*)(archive*)> owner(archive_read_new(),
                                                          archive_read_free);
  archive* reader = owner.get();
  if (archive_read_support_format_tar(reader) != ARCHIVE_OK ||
      archive_read_open_memory(reader, bytes.data(), bytes.size()) !=
          ARCHIVE_OK) {
    return Damaged(archive_error_string(reader));
  }
  Files files;
  while (true) {
    archive_entry* entry = nullptr;
    const int result = archive_read_next_header(reader, &entry);
    if (result == ARCHIVE_EOF) break;
    const bool read = result == ARCHIVE_OK || result == ARCHIVE_WARN;
    const char* name = read ? archive_entry_pathname(entry) : nullptr;
    if (name == nullptr) return Damaged(archive_error_string(reader));
    if (archive_entry_filetype(entry) == AE_IFDIR) continue;
    if (archive_entry_filetype(entry) != AE_IFREG ||
        archive_entry_hardlink(entry) != nullptr ||
        archive_entry_sparse_count(entry) > 0) {
      return Invalid(
          "%s is a link, or otherwise not a plain file; store the data itself",
          Quote(name));
    }
    // A plain file's contents follow its header.
    const int64_t start = archive_filter_bytes(reader, 0);
    const int64_t size = archive_entry_size(entry);
    if (size < 0 || size > std::ssize(bytes) - start) {
      return Damaged("it ends inside an entry");
    }
    if (files.size() == kMaxEntries) {
      return Invalid("it has more than the limit of %d entries", kMaxEntries);
    }
    const std::string path = absl::StrCat("/", absl::StripPrefix(name, "./"));
    const absl::string_view contents = bytes.substr(start, size);
    // RLtools would read the first of two different files, and tar the last.
    const auto earlier = files.find(path);
    if (earlier != files.end() && earlier->second != contents &&
        !path.ends_with("/meta")) {
      return Invalid(
          "it holds %s twice, with different contents; make the archive anew",
          Quote(name));
    }
    files.emplace(path, contents);
  }
  // Cut between two entries, an archive would pass for a shorter model.
  if (archive_read_header_position(reader) + kBlockBytes > std::ssize(bytes)) {
    return Damaged("its end marker is missing");
  }
  return std::make_unique<TarTree>(std::move(files));
}

}  // namespace reflexd
