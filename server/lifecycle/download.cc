#include "server/lifecycle/download.h"

#include "core/base/sha256.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/exports/export.h"
#include "core/formats/native.h"
#include "server/lifecycle/settings.h"

namespace reflexd {
namespace {

// The API's enum has the core's order, after the native format. `reflexctl
// download` relies on that too.
constexpr ExportFormat ExportFormatOf(api::CheckpointFormat format) {
  return static_cast<ExportFormat>(format - api::CHECKPOINT_FORMAT_RLTOOLS);
}
static_assert(ExportFormatOf(api::CHECKPOINT_FORMAT_ONNX) ==
              ExportFormat::kOnnx);
static_assert(ExportFormatOf(api::CheckpointFormat_MAX) == ExportFormat::kCpp);

absl::StatusOr<std::string> ReadPiece(Store& store, const std::string& model,
                                      uint64_t version, int64_t index) {
  auto chunk = store.ReadChunk(model, version, index);
  if (!absl::IsNotFound(chunk.status())) return chunk;
  return absl::AbortedError("the version was removed during its download");
}

// The one that was uploaded, which only the store keeps.
absl::StatusOr<std::optional<Example>> StoredExample(Store& store,
                                                     const std::string& model,
                                                     const KeptVersion& kept) {
  std::string file;
  file.reserve(kept.record.native_size());
  for (int64_t index = 0;
       index * kChunkBytes < static_cast<int64_t>(kept.record.native_size());
       ++index) {
    ASSIGN_OR_RETURN(const std::string piece,
                     ReadPiece(store, model, kept.loaded->number(), index));
    file += piece;
  }
  ASSIGN_OR_RETURN(Checkpoint checkpoint, ReadNative(file));
  return std::move(checkpoint.example);
}

}  // namespace

absl::StatusOr<bool> Download::Next(
    const api::DownloadCheckpointRequest& request,
    api::DownloadCheckpointResponse& message) {
  if (chunks_sent_ == 0) RETURN_IF_ERROR(Start(request, message));
  const int64_t index = chunks_sent_++;
  if (index * kChunkBytes >= size_) return false;
  if (!written_.empty()) {
    message.set_data(written_.substr(index * kChunkBytes, kChunkBytes));
    return true;
  }
  ASSIGN_OR_RETURN(*message.mutable_data(),
                   ReadPiece(store_, request.model(), version_, index));
  return true;
}

absl::Status Download::Start(const api::DownloadCheckpointRequest& request,
                             api::DownloadCheckpointResponse& first) {
  if (!api::CheckpointFormat_IsValid(request.format())) {
    return absl::UnimplementedError(absl::StrFormat(
        "this server cannot write format %d; ask for the native one",
        request.format()));
  }
  ASSIGN_OR_RETURN(const auto state, catalog_.Find(request.model()));
  ASSIGN_OR_RETURN(const KeptVersion* kept, state->Find(request.version()));
  version_ = kept->loaded->number();
  size_ = static_cast<int64_t>(kept->record.native_size());
  first.set_sha256(kept->record.native_sha256());
  if (request.format() > api::CHECKPOINT_FORMAT_NATIVE) {
    RETURN_IF_ERROR(Convert(request, *kept, first));
  } else if (kept->revision->number != 0) {
    RETURN_IF_ERROR(share_.Grow(size_));
    // Without the example, which held for the statistics that it came with.
    written_ = WriteNative(kept->revision->graph);
  }
  if (!written_.empty()) {
    size_ = std::ssize(written_);
    first.set_sha256(Sha256Hex(written_));
  }
  if (!GuardSettingsOf(state->record.settings())->empty()) {
    first.add_notices(
        "The model's guards are settings of this server, and the file has none "
        "of them.");
  }
  first.set_size(size_);
  first.set_version(version_);
  first.set_revision(kept->revision->number);
  return absl::OkStatus();
}

absl::Status Download::Convert(const api::DownloadCheckpointRequest& request,
                               const KeptVersion& kept,
                               api::DownloadCheckpointResponse& first) {
  const ExportFormat format = ExportFormatOf(request.format());
  // An example holds only for the statistics that it came with.
  const bool has_example =
      format != ExportFormat::kOnnx && kept.revision->number == 0;
  // What the stored file has beyond the weights is mostly its example.
  const int64_t example_bytes =
      size_ - kept.revision->graph.ParameterCount() * int64_t{sizeof(float)};
  const int64_t bytes = MemoryToExport(kept.loaded->plan(), format) +
                        (has_example ? 7 * example_bytes : 0);
  if (!share_.Grow(bytes).ok()) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "writing this file takes %s of memory, and transfers have %s left; "
        "download the native format and run `reflexctl convert` on it",
        FormatBytes(bytes), FormatBytes(share_.room())));
  }
  std::optional<Example> example;
  if (has_example) {
    ASSIGN_OR_RETURN(example, StoredExample(store_, request.model(), kept));
  }
  ASSIGN_OR_RETURN(Exported file,
                   Export(kept.revision->graph, example,
                          {format, request.model(), request.cpp_namespace()}));
  written_ = std::move(file.bytes);
  first.mutable_notices()->Assign(file.notices.begin(), file.notices.end());
  // A slow reader holds only the file.
  share_.Release();
  return share_.Grow(static_cast<int64_t>(written_.capacity()));
}

}  // namespace reflexd
