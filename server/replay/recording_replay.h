#pragma once

#include <functional>
#include <map>
#include <memory>

#include "server/replay/version_replay.h"

namespace reflexd {

// A recording on its way in, and then its replay. It holds only versions, and
// takes no lock that a step or a change needs for long. Used by one thread at a
// time.
class RecordingReplay {
 public:
  RecordingReplay(Dispatcher& dispatcher, Store& store, MemoryBudget& transfers)
      : dispatcher_(dispatcher), store_(store), share_(transfers) {}

  absl::Status Add(const api::ReplayRecordingRequest& message);
  // Slow. It stops soon after `cancelled` is true.
  absl::Status Finish(api::ReplayRecordingResponse& response,
                      const std::function<bool()>& cancelled);

 private:
  // By number.
  using Versions = std::map<uint64_t, std::unique_ptr<VersionReplay>>;

  absl::Status Start(const api::ReplayRecordingRequest& message);
  absl::StatusOr<std::shared_ptr<const ModelSnapshot>> FindModel() const;
  absl::StatusOr<Versions> FitVersions(
      const ModelSnapshot& model, const UploadedRecording& recording) const;

  Dispatcher& dispatcher_;
  Store& store_;
  MemoryBudget::Share share_;
  // The first message, with the names of all sessions and without arrays.
  api::ReplayRecordingRequest request_;
  bool started_ = false;
  UploadedArrays arrays_{share_};
};

}  // namespace reflexd
