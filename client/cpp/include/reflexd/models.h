#pragma once

// The usual changes to what a server holds. Each gets a random request id
// unless it has one, and is resent while the server is UNAVAILABLE, so it is
// applied once. Client::Unary and Client::Stream reach the other methods.

#include <cstdint>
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

// Chooses the version for sessions that start or reset. With `options.now`,
// recurrent sessions move too, each as a new episode.
absl::StatusOr<reflex::v1::ActivateVersionResponse> Activate(
    const Client& client, const std::string& model, uint64_t version,
    const reflex::v1::ActivateVersionRequest& options = {});

// `options` gives the canary its share, its sessions and its rules. With no
// share and no sessions, this ends the canary.
absl::Status SetCanary(const Client& client, const std::string& model,
                       uint64_t version,
                       const reflex::v1::SetCanaryRequest& options);

// Runs a version on live inputs, for no robot. Version 0 ends the shadow.
absl::Status SetShadow(const Client& client, const std::string& model,
                       uint64_t version);
absl::StatusOr<reflex::v1::ShadowReport> GetShadow(const Client& client,
                                                   const std::string& model);

// The reply has a `better` version once the reported returns name one.
absl::StatusOr<reflex::v1::CompareVersionsResponse> Compare(
    const Client& client, const std::string& model, uint64_t first,
    uint64_t second, const reflex::v1::CompareVersionsRequest& options = {});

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
