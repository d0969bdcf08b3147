#include "core/onnx/import.h"

#include <sys/stat.h>

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "core/base/file.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/onnx/convert.h"
#include "core/onnx/read/archive.h"

namespace reflexd {
namespace onnx_import {
namespace {

// With its slash, or empty.
std::string FolderOf(const std::string& path) {
  return path.substr(0, path.rfind('/') + 1);
}

Model ParseMember(const Members& members, const std::string& path,
                  Budget& budget) {
  const auto beside = [&](const std::string& name) {
    const auto found = members.find(FolderOf(path) + name);
    return found == members.end() ? std::optional<absl::string_view>()
                                  : absl::string_view(found->second);
  };
  return ParseModel(members.at(path), beside, budget);
}

Members Unpack(absl::string_view bytes) {
  const bool zip = absl::StartsWith(bytes, "PK");
  const bool gzip = absl::StartsWith(bytes, "\x1f\x8b");
  if ((!zip && !gzip) || HasModelPath(bytes)) return ReadArchive(bytes);
  std::string cause = "it has no file named *.onnx";
  try {
    ReadArchive(bytes);
  } catch (const Refusal& refusal) {
    cause = refusal.what();
  }
  Refuse("it is %s, and no ONNX model was found in it: %s%s",
         zip ? "a zip archive" : "compressed with gzip", cause,
         zip ? "" : "; for any other model, run gunzip on it first");
}

OnnxImport ReadArchived(absl::string_view bytes, const OnnxOptions& options) {
  Members members = Unpack(bytes);
  int64_t size = 0;
  std::vector<std::string> paths;
  for (const auto& [path, contents] : members) {
    size += std::ssize(contents);
    if (IsModelPath(path)) paths.push_back(path);
  }
  if (paths.size() > 1) {
    std::erase_if(paths, [&](const std::string& path) {
      return !IsOnnxModel(members.at(path));
    });
  }
  const std::string folder = paths.empty() ? "" : FolderOf(paths[0]);
  const bool kinfer =
      paths == std::vector{folder + "init_fn.onnx", folder + "step_fn.onnx"};
  if (paths.size() != 1 && !kinfer) {
    Refuse("the archive must hold one ONNX model, and it has %d: %s",
           paths.size(), Quote(absl::StrJoin(paths, ", ")));
  }
  Budget budget(size);
  Model model = ParseMember(members, paths.back(), budget);
  std::optional<Model> start;
  if (kinfer) {
    start = ParseMember(members, paths[0], budget);
    if (const auto text = members.extract(folder + "metadata.json")) {
      model.metadata.emplace_back("kinfer_metadata", text.mapped());
    }
  }
  members.clear();
  return Convert(model, start, options, budget);
}

// A file that cannot be parsed is left for the import to explain.
std::set<std::string> ExternalPathsIfAny(absl::string_view bytes) try {
  if (!IsOnnxModel(bytes) || !absl::StrContains(bytes, "location")) return {};
  return ExternalPaths(bytes);
} catch (const Refusal&) {
  return {};
}

}  // namespace
}  // namespace onnx_import

// A ModelProto starts with its small ir_version and then another field.
bool IsOnnxModel(absl::string_view head) {
  return head.size() > 3 && head[0] == '\x08' && head[1] > 0 && head[1] < 32 &&
         absl::StrContains("\x12\x1a\x22\x28\x32\x3a\x42\x72", head[2]);
}

bool TarHoldsOnnx(absl::string_view tar) {
  return onnx_import::HasModelPath(tar);
}

absl::StatusOr<OnnxImport> ReadOnnx(absl::string_view bytes,
                                    const OnnxOptions& options) try {
  RETURN_IF_ERROR(options.Check());
  if (!IsOnnxModel(bytes)) return onnx_import::ReadArchived(bytes, options);
  onnx_import::Budget budget(std::ssize(bytes));
  const auto no_files = [](const std::string&) { return std::nullopt; };
  return onnx_import::Convert(onnx_import::ParseModel(bytes, no_files, budget),
                              std::nullopt, options, budget);
} catch (const onnx_import::Refusal& refusal) {
  return Invalid("%s", refusal.what());
}

absl::StatusOr<std::optional<std::string>> BundleExternalData(
    const std::string& path, absl::string_view bytes) try {
  const std::set<std::string> paths = onnx_import::ExternalPathsIfAny(bytes);
  if (paths.empty()) return std::nullopt;
  onnx_import::Members members;
  int64_t room = kMaxOnnxBytes - std::ssize(bytes);
  for (const std::string& name : paths) {
    const std::string file = onnx_import::FolderOf(path) + name;
    struct stat info {};
    // Opening a pipe could wait for ever.
    if (stat(file.c_str(), &info) != 0 || !S_ISREG(info.st_mode)) {
      return Invalid(
          "its weights are in the file %s, which is not beside it; copy that "
          "file from the export too, under that name",
          Quote(name));
    }
    ASSIGN_OR_RETURN(members[name], ReadFile(file, room));
    room -= std::ssize(members[name]);
  }
  std::string name = "model.onnx";
  while (members.contains(name)) name.insert(0, 1, '_');
  members[name] = std::string(bytes);
  return onnx_import::WriteTar(members);
} catch (const onnx_import::Refusal& refusal) {
  return Invalid("%s", refusal.what());
}

}  // namespace reflexd
