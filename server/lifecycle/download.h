#pragma once

#include <cstdint>
#include <string>

#include "server/lifecycle/catalog.h"

namespace reflexd {

// A checkpoint on its way out. Slow, and used by one thread at a time.
class Download {
 public:
  Download(const Catalog& catalog, Store& store, MemoryBudget& transfers)
      : catalog_(catalog), store_(store), share_(transfers) {}

  // Fills in the next message, or returns false after the last.
  absl::StatusOr<bool> Next(const api::DownloadCheckpointRequest& request,
                            api::DownloadCheckpointResponse& message);

 private:
  absl::Status Start(const api::DownloadCheckpointRequest& request,
                     api::DownloadCheckpointResponse& first);
  absl::Status Convert(const api::DownloadCheckpointRequest& request,
                       const KeptVersion& kept,
                       api::DownloadCheckpointResponse& first);

  const Catalog& catalog_;
  Store& store_;
  MemoryBudget::Share share_;
  uint64_t version_ = 0;
  int64_t size_ = 0;
  int64_t chunks_sent_ = 0;
  std::string written_;  // Empty when the stored file will do.
};

}  // namespace reflexd
