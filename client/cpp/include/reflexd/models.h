#pragma once

// The usual changes to what a server holds. Each gets a random request id
// unless it has one, and is resent while the server is UNAVAILABLE, so it is
// applied once. Client::Unary and Client::Stream reach the other methods.

#include <string>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "reflex/v1/models.pb.h"
#include "reflexd/client.h"

namespace reflexd::client {

// Adds a version, and the model if it is new. `options` may set any field but
// the model and the data, such as `hold`. The path of an ONNX model also sends
// the external data beside it; as bytes, it must be a tar or zip of its files.
absl::StatusOr<reflex::v1::UploadCheckpointResponse> UploadFile(
    const Client& client, const std::string& model, const std::string& path,
    const reflex::v1::UploadCheckpointRequest& options = {});
absl::StatusOr<reflex::v1::UploadCheckpointResponse> UploadBytes(
    const Client& client, const std::string& model, const std::string& bytes,
    const reflex::v1::UploadCheckpointRequest& options = {});

// The file's bytes. `options` may name a version and a format.
absl::StatusOr<std::string> Download(
    const Client& client, const std::string& model,
    const reflex::v1::DownloadCheckpointRequest& options = {});

// Merges rows of observations into a Standardize layer's statistics. `options`
// may name a version, a layer, a rule and a prior count, or ask for a dry run;
// with no `samples`, it gives the data too. The reply's `action_shift` says how
// far the actions move.
absl::StatusOr<reflex::v1::Normalization> UpdateNormalization(
    const Client& client, const std::string& model,
    absl::Span<const float> samples,
    const reflex::v1::UpdateNormalizationRequest& options = {});

absl::StatusOr<reflex::v1::Normalization> GetNormalization(
    const Client& client, const std::string& model,
    const reflex::v1::GetNormalizationRequest& options = {});

}  // namespace reflexd::client
