#include "core/formats/native.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/base/sha256.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/formats/description.h"
#include "core/graph/builder.h"

namespace reflexd {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr char kMetadataKey[] = "__metadata__";
constexpr char kGraphKey[] = "reflexd.graph";
constexpr char kChecksumKey[] = "reflexd.sha256";
constexpr size_t kLengthBytes = sizeof(uint64_t);
constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // As safetensors has it.

struct TensorView {
  Shape shape;
  absl::string_view bytes;
};
using TensorViews = std::map<std::string, TensorView>;

// Independent of the file's layout, so it survives a rewrite by other tools.
std::string Checksum(absl::string_view graph, const TensorViews& tensors) {
  Sha256 hash;
  hash.Update(graph);
  for (const auto& [name, tensor] : tensors) {
    hash.Update(
        absl::StrCat("\n", name, "\n", absl::StrJoin(tensor.shape, ","), "\n"));
    hash.Update(tensor.bytes);
  }
  return hash.FinishHex();
}

absl::Status Truncated(uint64_t needed, size_t size, const char* part) {
  return Invalid(
      "the file is truncated: %s needs %d bytes but has %d; copy it again",
      part, needed, size);
}

absl::StatusOr<TensorView> ReadEntry(const Json& entry,
                                     absl::string_view data) {
  ASSIGN_OR_RETURN(const std::string dtype, entry.Text("dtype"));
  if (dtype != "F32") {
    return Invalid("it has dtype %s; save it as F32", Quote(dtype));
  }
  ASSIGN_OR_RETURN(Shape shape, entry.Wholes("shape"));
  ASSIGN_OR_RETURN(const int64_t count,
                   CheckedElementCount(shape, kMaxParameterCount));
  ASSIGN_OR_RETURN(const std::vector<int64_t> range,
                   entry.Wholes("data_offsets"));
  const int64_t size = count * int64_t{sizeof(float)};
  if (range.size() != 2 || range[1] - range[0] != size) {
    return Invalid("its data_offsets do not fit shape %s; the file is damaged",
                   ShapeText(shape));
  }
  if (range[1] > std::ssize(data)) {
    return Truncated(range[1], data.size(), "the data");
  }
  return TensorView{std::move(shape), data.substr(range[0], size)};
}

absl::StatusOr<TensorViews> ReadEntries(const Json& header,
                                        absl::string_view data) {
  TensorViews tensors;
  std::vector<std::pair<const char*, size_t>> ranges;
  for (const auto& [name, entry] : *header.As<Json::Object>()) {
    if (name == kMetadataKey) continue;
    TensorView& tensor = tensors[name];
    ASSIGN_OR_RETURN(tensor,
                     Within("tensor " + Quote(name), ReadEntry(entry, data)));
    ranges.emplace_back(tensor.bytes.data(), tensor.bytes.size());
  }
  // Without overlaps, a model is never larger than its file.
  std::ranges::sort(ranges);
  ranges.emplace_back(data.end(), 0);
  const char* end = data.begin();
  for (const auto& [start, size] : ranges) {
    if (start != end) {
      return Invalid("its tensors overlap or leave a gap; the file is damaged");
    }
    end += size;
  }
  return tensors;
}

// Removes the tensor, so that none is used twice.
absl::StatusOr<Tensor> Take(TensorViews& tensors, const Json& json,
                            const Shape& shape) {
  const auto* name = json.As<std::string>();
  if (name == nullptr) return Invalid("expected the name of a tensor");
  const auto entry = tensors.extract(*name);
  if (!entry) {
    return Invalid("tensor %s is missing or is used twice", Quote(*name));
  }
  const TensorView& view = entry.mapped();
  if (view.shape != shape) {
    return Invalid("it has shape %s where %s is needed", ShapeText(view.shape),
                   ShapeText(shape));
  }
  Tensor tensor = Tensor::Filled(shape, 0);
  std::memcpy(tensor.values.data(), view.bytes.data(), view.bytes.size());
  return tensor;
}

}  // namespace

std::string WriteNative(const Graph& graph,
                        const std::optional<Example>& example) {
  TensorViews tensors;
  const auto collect = [&](const std::string& name, const Tensor& tensor) {
    tensors[name] = {tensor.shape,
                     {reinterpret_cast<const char*>(tensor.values.data()),
                      tensor.values.size() * sizeof(float)}};
    return Json{name};
  };
  const std::string description =
      PrintJson(Describe(graph, example, collect), JsonStyle::kCompact);
  Json metadata;
  metadata.Add(kGraphKey, {description});
  metadata.Add(kChecksumKey, {Checksum(description, tensors)});

  Json header;
  header.Add(kMetadataKey, std::move(metadata));
  int64_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    const int64_t end = offset + std::ssize(tensor.bytes);
    Json entry;
    entry.Add("dtype", {std::string("F32")});
    entry.Add("shape", Json::OfWholes(tensor.shape));
    entry.Add("data_offsets", Json::OfWholes({offset, end}));
    header.Add(name, std::move(entry));
    offset = end;
  }
  std::string text = PrintJson(header, JsonStyle::kCompact);
  text.append(-text.size() % kLengthBytes, ' ');  // Aligns the data.

  const uint64_t length = text.size();
  std::string bytes;
  bytes.reserve(kLengthBytes + length + offset);
  bytes.append(reinterpret_cast<const char*>(&length), kLengthBytes);
  bytes += text;
  for (const auto& [name, tensor] : tensors) {
    bytes.append(tensor.bytes.data(), tensor.bytes.size());
  }
  return bytes;
}

absl::StatusOr<Checkpoint> ReadNative(absl::string_view bytes) {
  if (bytes.size() < kLengthBytes) {
    return Truncated(kLengthBytes, bytes.size(), "its start");
  }
  uint64_t length = 0;
  std::memcpy(&length, bytes.data(), kLengthBytes);
  bytes.remove_prefix(kLengthBytes);
  if (length > bytes.size())
    return Truncated(length, bytes.size(), "the header");
  if (length > kMaxHeaderBytes) {
    return Invalid("its header is larger than the limit of %d bytes",
                   kMaxHeaderBytes);
  }
  ASSIGN_OR_RETURN(const Json header,
                   Within("the safetensors header is damaged",
                          ParseJsonText(bytes.substr(0, length))));
  const Json* metadata = header.Find(kMetadataKey);
  if (metadata == nullptr || metadata->Find(kGraphKey) == nullptr) {
    return Invalid(
        "it is a safetensors file without a Reflexd graph ('%s' in its "
        "metadata), and weights alone do not define a model; write a JSON "
        "model description that holds them",
        kGraphKey);
  }
  ASSIGN_OR_RETURN(const std::string text, metadata->Text(kGraphKey));
  ASSIGN_OR_RETURN(const Json description,
                   Within("the graph is damaged", ParseJsonText(text)));
  RETURN_IF_ERROR(description.Whole("format_version").status());
  RETURN_IF_ERROR(CheckFormatVersion(description));

  ASSIGN_OR_RETURN(TensorViews tensors,
                   ReadEntries(header, bytes.substr(length)));
  if (metadata->Find(kChecksumKey) != nullptr &&
      metadata->Text(kChecksumKey).value_or("") != Checksum(text, tensors)) {
    return Invalid(
        "its checksum does not match, so the file is damaged; copy it again, "
        "or remove '%s' from its metadata if you edited it",
        kChecksumKey);
  }
  ASSIGN_OR_RETURN(Checkpoint checkpoint,
                   ReadDescription(description, Format::kNative,
                                   [&](const Json& json, const Shape& shape) {
                                     return Take(tensors, json, shape);
                                   }));
  if (!tensors.empty()) {
    checkpoint.notices.push_back(absl::StrFormat(
        "Left out %d tensors that the graph does not use, such as %s.",
        tensors.size(), Quote(tensors.begin()->first)));
  }
  return checkpoint;
}

}  // namespace reflexd
