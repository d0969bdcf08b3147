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
  Upload(Catalog& catalog, Devices& devices, MemoryBudget& transfers)
      : catalog_(catalog), devices_(devices), share_(transfers) {}

  // Takes the next message, and empties it. Quick.
  absl::Status Add(api::UploadCheckpointRequest& message);

  // Converts, checks, warms, stores and publishes it. Slow. It gives up if
  // `cancelled` says so before the commit.
  absl::Status Finish(api::UploadCheckpointResponse& response,
                      const std::function<bool()>& cancelled);

 private:
  Catalog& catalog_;
  Devices& devices_;
  MemoryBudget::Share share_;
  std::optional<api::UploadCheckpointRequest> header_;
  GrowingBuffer buffer_;
  Sha256 hash_;
};

// A version that is ready to serve, but is not yet one of its model's.
struct NewVersion {
  KeptVersion kept;
  absl::string_view file;  // Borrowed.
  std::string converted;   // Empty if `file` is a native one.
};

// Converts, checks and warms `file`. `header` has its SHA-256 and no data. This
// is the slow half of adding a version, and is done before the model's turn.
absl::StatusOr<NewVersion> PrepareVersion(
    const Catalog& catalog, Devices& devices,
    const api::UploadCheckpointRequest& header, absl::string_view file,
    const ImportOptions& import);

// The other half, for within a change. It numbers the version, and activates it
// unless it is to be held. `version` must outlive the change.
absl::Status EnlistVersion(const CatalogOptions& options,
                           const api::UploadCheckpointRequest& header,
                           const NewVersion& version, Edit& edit,
                           api::UploadCheckpointResponse& response);

// Does both. `also` runs last within the same change.
absl::Status AddVersion(Catalog& catalog, Devices& devices,
                        const api::UploadCheckpointRequest& header,
                        absl::string_view file, const ImportOptions& import,
                        api::UploadCheckpointResponse& response,
                        const Catalog::Editor& also);

}  // namespace reflexd
