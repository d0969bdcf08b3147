#include "server/lifecycle/download.h"

#include "core/base/sha256.h"
#include "core/base/status.h"
#include "core/formats/native.h"

namespace reflexd {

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
  auto chunk = catalog_.store().ReadChunk(request.model(), version_, index);
  if (absl::IsNotFound(chunk.status())) {
    return absl::AbortedError("the version was removed during its download");
  }
  ASSIGN_OR_RETURN(*message.mutable_data(), std::move(chunk));
  return true;
}

absl::Status Download::Start(const api::DownloadCheckpointRequest& request,
                             api::DownloadCheckpointResponse& first) {
  if (request.format() < 0 ||
      request.format() > api::CHECKPOINT_FORMAT_NATIVE) {
    return absl::UnimplementedError(absl::StrFormat(
        "this server cannot write format %d; ask for the native one",
        request.format()));
  }
  ASSIGN_OR_RETURN(const auto state, catalog_.Find(request.model()));
  ASSIGN_OR_RETURN(const KeptVersion* kept, state->Find(request.version()));
  version_ = kept->loaded->number();
  size_ = static_cast<int64_t>(kept->record.native_size());
  first.set_sha256(kept->record.native_sha256());
  if (kept->revision->number != 0) {
    RETURN_IF_ERROR(share_.Grow(size_));
    // Without the example, which held for the statistics that it came with.
    written_ = WriteNative(kept->revision->graph);
    size_ = std::ssize(written_);
    first.set_sha256(Sha256Hex(written_));
  }
  first.set_size(size_);
  first.set_version(version_);
  first.set_revision(kept->revision->number);
  return absl::OkStatus();
}

}  // namespace reflexd
