#include "client/cpp/onnx_bundle.h"

#include <google/protobuf/unknown_field_set.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <map>
#include <set>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace reflexd::client {
namespace {

using google::protobuf::UnknownField;
using google::protobuf::UnknownFieldSet;

constexpr uintmax_t kMaxBundleBytes = uintmax_t{2} << 30;  // The server's.
constexpr int kMaxOnnxDepth = 100;                         // Protobuf's.
constexpr size_t kTarBlockBytes = 512;
constexpr size_t kTarNameBytes = 100;

// The fields of onnx.proto that lead from a model to its tensors.
enum class OnnxMessage {
  kModel,
  kFunction,
  kGraph,
  kNode,
  kAttribute,
  kTensor
};
constexpr struct {
  OnnxMessage parent;
  int number;
  OnnxMessage child;
} kOnnxFields[] = {
    {OnnxMessage::kModel, 7, OnnxMessage::kGraph},
    {OnnxMessage::kModel, 25, OnnxMessage::kFunction},
    {OnnxMessage::kFunction, 7, OnnxMessage::kNode},
    {OnnxMessage::kGraph, 1, OnnxMessage::kNode},
    {OnnxMessage::kGraph, 5, OnnxMessage::kTensor},
    {OnnxMessage::kNode, 5, OnnxMessage::kAttribute},
    {OnnxMessage::kAttribute, 5, OnnxMessage::kTensor},
    {OnnxMessage::kAttribute, 6, OnnxMessage::kGraph},
};
constexpr int kExternalDataField = 13;
constexpr int kDataLocationField = 14;

std::vector<std::string> BytesFields(const UnknownFieldSet& fields,
                                     int number) {
  std::vector<std::string> found;
  for (int i = 0; i < fields.field_count(); ++i) {
    const UnknownField& field = fields.field(i);
    if (field.number() == number &&
        field.type() == UnknownField::TYPE_LENGTH_DELIMITED) {
      found.emplace_back(field.length_delimited());
    }
  }
  return found;
}

bool IsExternal(const UnknownFieldSet& tensor) {
  for (int i = 0; i < tensor.field_count(); ++i) {
    const UnknownField& field = tensor.field(i);
    if (field.number() == kDataLocationField &&
        field.type() == UnknownField::TYPE_VARINT) {
      return field.varint() == 1;
    }
  }
  return false;
}

// What cannot be parsed is passed over, and left for the server to explain.
void FindLocations(const std::string& bytes, OnnxMessage kind, int depth,
                   std::set<std::string>& locations) {
  UnknownFieldSet fields;
  if (depth > kMaxOnnxDepth || !absl::StrContains(bytes, "location") ||
      !fields.ParseFromString(bytes)) {
    return;
  }
  for (const auto& [parent, number, child] : kOnnxFields) {
    if (parent != kind) continue;
    for (const std::string& message : BytesFields(fields, number))
      FindLocations(message, child, depth + 1, locations);
  }
  if (kind != OnnxMessage::kTensor || !IsExternal(fields)) return;
  for (const std::string& message : BytesFields(fields, kExternalDataField)) {
    UnknownFieldSet entry;
    if (entry.ParseFromString(message) &&
        BytesFields(entry, 1) == std::vector<std::string>{"location"}) {
      for (const std::string& value : BytesFields(entry, 2))
        locations.insert(value);
    }
  }
}

// A location as the server looks it up. Empty if it leaves the model's folder.
std::string MemberAt(const std::string& location) {
  std::vector<std::string> parts =
      absl::StrSplit(location, absl::ByAnyChar("/\\"), absl::SkipEmpty());
  std::erase(parts, ".");
  if (location.find_first_of("/\\") == 0 || absl::StrContains(location, '\0') ||
      std::ranges::count(parts, "..") > 0) {
    return "";
  }
  return absl::StrJoin(parts, "/");
}

absl::Status ReadWhole(const std::filesystem::path& path, uintmax_t& room,
                       std::string& bytes) {
  std::error_code error;
  const uintmax_t size = std::filesystem::file_size(path, error);
  if (!error && size > room) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "with '%s', the model is larger than the limit of 2 GiB",
        path.string()));
  }
  if (!error) {
    room -= size;
    bytes.resize(size);
    if (std::ifstream(path, std::ios::binary)
            .read(bytes.data(), std::ssize(bytes))) {
      return absl::OkStatus();
    }
  }
  return absl::ErrnoToStatus(
      error        ? error.value()
      : errno == 0 ? EIO
                   : errno,
      absl::StrFormat("cannot read '%s'", path.string()));
}

// In GNU's format, where a long name is an entry of its own.
void AppendToTar(const std::string& name, char type,
                 const std::string& contents, std::string& tar) {
  if (name.size() > kTarNameBytes)
    AppendToTar("././@LongLink", 'L', name + '\0', tar);
  std::string header(kTarBlockBytes, '\0');
  const auto put = [&](size_t offset, const std::string& text) {
    header.replace(offset, text.size(), text);
  };
  put(0, name.substr(0, kTarNameBytes));
  put(100, "0000644");                                  // The mode.
  put(108, "0000000");                                  // The owner.
  put(116, "0000000");                                  // The group.
  put(124, absl::StrFormat("%011o", contents.size()));  // The size.
  put(136, "00000000000");                              // The time.
  put(148, std::string(8, ' ') + type);  // The checksum counts as blanks.
  put(257, "ustar  ");
  unsigned checksum = 0;
  for (const unsigned char byte : header) checksum += byte;
  put(148, absl::StrFormat("%06o", checksum) + '\0');
  tar += header;
  tar += contents;
  tar.append(-tar.size() % kTarBlockBytes, '\0');
}

}  // namespace

absl::StatusOr<std::optional<std::string>> BundleOnnx(const std::string& path) {
  // A model starts with the tag of its ir_version. A pipe has no files beside
  // it, and can be read only once.
  std::error_code error;
  if (!std::filesystem::is_regular_file(path, error) ||
      std::ifstream(path, std::ios::binary).get() != '\x08') {
    return std::nullopt;
  }
  uintmax_t room = kMaxBundleBytes;
  std::string model;
  if (absl::Status read = ReadWhole(path, room, model); !read.ok()) return read;
  std::set<std::string> locations;
  FindLocations(model, OnnxMessage::kModel, 0, locations);

  std::map<std::string, std::string> members;
  for (const std::string& location : locations) {
    const std::string name = MemberAt(location);
    if (name.empty()) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "'%s': its external data is at '%s', which is not a path within the "
          "model's folder; export it with the data beside it",
          path, absl::Utf8SafeCEscape(location)));
    }
    members[name];
  }
  if (members.empty()) return std::nullopt;
  for (auto& [name, contents] : members) {
    const auto file = std::filesystem::path(path).parent_path() / name;
    if (!std::filesystem::is_regular_file(file, error)) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "'%s': its weights are in the file '%s', which is not beside it; "
          "copy that file from the export too, under that name",
          path, name));
    }
    if (absl::Status read = ReadWhole(file, room, contents); !read.ok())
      return read;
  }
  std::string name = "model.onnx";
  while (members.contains(name)) name.insert(0, 1, '_');
  members[name] = std::move(model);
  std::string tar;
  for (const auto& [member, contents] : members)
    AppendToTar(member, '0', contents, tar);
  tar.append(2 * kTarBlockBytes, '\0');
  return tar;
}

}  // namespace reflexd::client
