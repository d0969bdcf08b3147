#include "client/saved/rltools_state.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <utility>

#include "absl/base/config.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/exports/hdf5_file.h"
#include "core/formats/tree.h"

namespace reflexd::saved {
namespace {

using hdf5::Id;

constexpr char kSessions[] = "sessions";
constexpr char kDigest[] = "weights_digest";
constexpr int kMaxDepth = 16;
constexpr int kMaxGroups = 100'000;

// The tree walks the file and refuses what points outside it. It reads only
// floats, so steps and text are read here.
class Reader {
 public:
  Reader(Tree& tree, absl::string_view bytes)
      : tree_(tree),
        file_(hdf5::OpenInMemory(bytes)),
        file_size_(bytes.size()) {}

  absl::StatusOr<RltoolsState> Read() && {
    ASSIGN_OR_RETURN(const Group root, tree_.ReadGroup(""));
    top_ = FindTop(root);
    RETURN_IF_ERROR(ReadLayer(top_, 0));
    if (state_.steps.empty()) {
      return Invalid(
          "it is HDF5 but has no layers/N/state and layers/N/step; a "
          "checkpoint holds no saved state");
    }
    if (root.children.contains(kSessions)) {
      ASSIGN_OR_RETURN(state_.sessions, ReadTexts(kSessions));
    }
    if (root.children.contains(kDigest)) {
      ASSIGN_OR_RETURN(const auto digests, ReadTexts(kDigest));
      state_.weights_digest = digests.front();
    }
    return std::move(state_);
  }

 private:
  // A program saves the state into a group of its choice, or into the root.
  static std::string FindTop(const Group& root) {
    if (root.children.size() != 1 || root.children.contains("layers"))
      return "";
    return "/" + *root.children.begin();
  }

  absl::Status ReadLayer(const std::string& path, int depth) {
    if (depth > kMaxDepth || ++groups_ > kMaxGroups) {
      return Invalid("it has over %d layers, or nests them over %d deep",
                     kMaxGroups, kMaxDepth);
    }
    ASSIGN_OR_RETURN(const Group group, tree_.ReadGroup(path));
    if (group.children.contains("layers")) {
      ASSIGN_OR_RETURN(const Group list, tree_.ReadGroup(path + "/layers"));
      for (const std::string& child : list.children) {
        RETURN_IF_ERROR(
            ReadLayer(absl::StrCat(path, "/layers/", child), depth + 1));
      }
    } else if (depth > 0) {
      std::vector<float>& values = state_.layers[path.substr(top_.size() + 1)];
      if (group.children.contains("state")) {
        ASSIGN_OR_RETURN(values, ReadGru(path));
      }
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<float>> ReadGru(const std::string& path) {
    ASSIGN_OR_RETURN(Tensor hidden, tree_.ReadDataset(path + "/state"));
    ASSIGN_OR_RETURN(const Tensor rough, tree_.ReadDataset(path + "/step"));
    if (hidden.shape.size() != 2 || rough.shape != Shape{hidden.shape[0]}) {
      return Invalid(
          "%s has state %s and step %s, where RLtools has [B, H] and [B]",
          Quote(path), ShapeText(hidden.shape), ShapeText(rough.shape));
    }
    const Id dataset(H5Dopen2(*file_, (path + "/step").c_str(), H5P_DEFAULT));
    std::vector<uint64_t> steps(rough.values.size());
    if (H5Tget_class(*Id(H5Dget_type(*dataset))) != H5T_INTEGER ||
        std::ranges::min(rough.values) < 0 ||
        H5Dread(*dataset, H5T_NATIVE_UINT64, H5S_ALL, H5S_ALL, H5P_DEFAULT,
                steps.data()) < 0) {
      return Invalid("%s must hold integers from 0 up", Quote(path + "/step"));
    }
    if (!state_.steps.empty() && steps != state_.steps) {
      return Invalid(
          "%s has other steps than the GRU before it, and a session has one "
          "step number",
          Quote(path));
    }
    state_.steps = std::move(steps);
    return std::move(hidden.values);
  }

  absl::StatusOr<std::vector<std::string>> ReadTexts(const char* name) const {
    const absl::Status bad =
        Invalid("'/%s' must be an uncompressed dataset of UTF-8 strings", name);
    const Id dataset(H5Dopen2(*file_, name, H5P_DEFAULT));
    const Id storage(H5Dget_create_plist(*dataset));
    if (H5Pget_layout(*storage) != H5D_CONTIGUOUS ||
        H5Pget_external_count(*storage) != 0)
      return bad;
    const Id type(H5Dget_type(*dataset));
    const hssize_t count =
        H5Sget_simple_extent_npoints(*Id(H5Dget_space(*dataset)));
    const size_t width = H5Tget_size(*type);
    if (H5Tget_class(*type) != H5T_STRING || count < 1 || width == 0 ||
        static_cast<size_t>(count) > file_size_ / width) {
      return bad;
    }
    std::string raw(count * width, '\0');
    if (H5Dread(*dataset, *type, H5S_ALL, H5S_ALL, H5P_DEFAULT, raw.data()) < 0)
      return bad;
    const bool pointers = H5Tis_variable_str(*type) > 0;
    std::vector<std::string> texts;
    for (size_t at = 0; at < raw.size(); at += width) {
      if (!pointers) {
        texts.emplace_back(&raw[at], strnlen(&raw[at], width));
        continue;
      }
      char* text = nullptr;
      std::memcpy(&text, &raw[at], sizeof text);
      texts.emplace_back(text != nullptr ? text : "");
      H5free_memory(text);
    }
    if (!std::ranges::all_of(texts, IsUtf8)) return bad;
    return texts;
  }

  Tree& tree_;
  const Id file_;
  const size_t file_size_;
  std::string top_;
  int groups_ = 0;
  RltoolsState state_;
};

absl::StatusOr<RltoolsState> ReadUnguarded(absl::string_view bytes) {
  ASSIGN_OR_RETURN(const std::unique_ptr<Tree> tree, OpenHdf5(bytes));
  return Reader(*tree, bytes).Read();
}

// The library can crash, hang or take all memory on a damaged file, so a copy
// of this process goes first.
absl::Status Rehearse(absl::string_view bytes) {
  const pid_t child = fork();
  if (child < 0) return absl::ErrnoToStatus(errno, "cannot start a process");
  if (child == 0) {
    prctl(PR_SET_DUMPABLE, 0);
    dup2(open("/dev/null", O_WRONLY), STDERR_FILENO);
    const rlim_t seconds = 5 + (bytes.size() >> 23);
    const rlimit time{seconds, seconds};
    setrlimit(RLIMIT_CPU, &time);
#if !defined(ABSL_HAVE_ADDRESS_SANITIZER) && \
    !defined(ABSL_HAVE_THREAD_SANITIZER)
    const rlim_t most = (rlim_t{1} << 30) + 8 * bytes.size();
    const rlimit memory{most, most};
    setrlimit(RLIMIT_DATA, &memory);
#endif
    const bool starved = !ReadUnguarded(bytes).ok() && errno == ENOMEM;
    _exit(starved ? 1 : 0);
  }
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  if (status == 0) return absl::OkStatus();
  return Invalid(
      "the HDF5 file is damaged: reading it crashed, or took too much time or "
      "memory; copy or save it again");
}

}  // namespace

bool IsHdf5(absl::string_view bytes) {
  return absl::StartsWith(bytes, "\x89HDF\r\n\x1a\n");
}

absl::StatusOr<std::string> WriteRltoolsState(const RltoolsState& state) {
  hdf5::Writer writer;
  const hsize_t rows = state.steps.size();
  for (const auto& [path, values] : state.layers) {
    writer.Group(path);
    if (values.empty()) continue;
    writer.Tensor(path + "/state", H5T_NATIVE_FLOAT,
                  {rows, values.size() / rows}, values.data());
    writer.Tensor(path + "/step", H5T_NATIVE_UINT64, {rows},
                  state.steps.data());
  }
  std::vector<const char*> ids;
  for (const std::string& id : state.sessions) {
    if (id.find('\0') != id.npos)
      return Invalid(
          "HDF5 cannot hold the NUL in session id %s; use --format reflexd",
          Quote(id));
    ids.push_back(id.c_str());
  }
  if (!ids.empty())
    writer.Dataset(kSessions, *hdf5::TextType(), {rows}, ids.data());
  if (const char* digest = state.weights_digest.c_str(); *digest != '\0') {
    writer.Dataset(kDigest, *hdf5::TextType(), {}, &digest);
  }
  return writer.Finish();
}

absl::StatusOr<RltoolsState> ReadRltoolsState(absl::string_view bytes) {
  RETURN_IF_ERROR(Rehearse(bytes));
  return ReadUnguarded(bytes);
}

}  // namespace reflexd::saved
