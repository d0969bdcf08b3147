#pragma once

#include <functional>
#include <optional>
#include <string>

#include "core/base/sha256.h"
#include "core/formats/checkpoint.h"
#include "server/lifecycle/catalog.h"

namespace reflexd {

// A checkpoint on its way in. Nothing changes before Finish succeeds. Used by
// one thread at a time.
class Upload {
 public:
  explicit Upload(Catalog& catalog)
      : catalog_(catalog), share_(catalog.transfers()) {}

  // Takes the next message, and empties it. Quick.
  absl::Status Add(api::UploadCheckpointRequest& message);

  // Converts, checks, warms, stores and publishes it. Slow. It gives up if
  // `cancelled` says so before the commit.
  absl::Status Finish(api::UploadCheckpointResponse& response,
                      const std::function<bool()>& cancelled);

 private:
  Catalog& catalog_;
  MemoryBudget::Share share_;
  std::optional<api::UploadCheckpointRequest> header_;
  GrowingBuffer buffer_;
  Sha256 hash_;
};

// Makes `file` the model's next version. `header` has its SHA-256 and no data.
// `also` runs last within the same change.
absl::Status AddVersion(Catalog& catalog,
                        const api::UploadCheckpointRequest& header,
                        absl::string_view file, const ImportOptions& import,
                        api::UploadCheckpointResponse& response,
                        const Catalog::Editor& also);

}  // namespace reflexd
