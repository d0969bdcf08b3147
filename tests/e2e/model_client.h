#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "tests/e2e/client.h"

namespace reflexd {

// The calls that concern one model, over a connection of its own. `fields` is
// the rest of a request in Protobuf's text format, such as "version: 2".
// Thread-safe.
class ModelClient {
 public:
  using Fields = const std::string&;
  static constexpr size_t kChunkBytes = size_t{1} << 20;

  explicit ModelClient(const std::string& address, std::string model = "m");

  const TestClient& connection() const { return client_; }

  absl::StatusOr<api::ModelInfo> Info() const {
    return client_.GetModel(model_);
  }
  absl::StatusOr<api::UpdateModelResponse> Update(Fields fields) const;
  absl::StatusOr<api::DeleteModelResponse> Delete(Fields fields = "") const;

  absl::StatusOr<api::UploadCheckpointResponse> Upload(
      absl::string_view file, Fields fields = "",
      size_t chunk_bytes = kChunkBytes) const;
  // Sends all of `file`, and leaves the stream open.
  std::unique_ptr<RawCall> StartUpload(absl::string_view file,
                                       Fields fields = "",
                                       size_t chunk_bytes = kChunkBytes) const;
  // The first message, with the data of all.
  absl::StatusOr<api::DownloadCheckpointResponse> Download(
      Fields fields = "") const;
  absl::StatusOr<api::ActivateVersionResponse> Activate(Fields fields) const;
  absl::StatusOr<api::SetCanaryResponse> SetCanary(Fields fields) const;
  absl::StatusOr<api::RevokeVersionResponse> Revoke(Fields fields) const;

  // No samples are sent if there are none.
  absl::StatusOr<api::Normalization> Normalize(absl::Span<const float> samples,
                                               Fields fields = "") const;
  absl::StatusOr<api::Normalization> Normalization(Fields fields = "") const;
  absl::StatusOr<api::RollbackNormalizationResponse> Rollback(
      Fields fields) const;
  absl::StatusOr<api::FreezeNormalizationResponse> Freeze(
      Fields fields = "") const;

  absl::StatusOr<std::vector<api::SavedSession>> Export() const;
  absl::StatusOr<api::ImportSessionsResponse> Import(
      const std::vector<api::SavedSession>& sessions) const;
  // Sends all of `sessions`, and leaves the stream open.
  std::unique_ptr<RawCall> StartImport(
      const std::vector<api::SavedSession>& sessions) const;

  api::EvaluateStepRequest StepRequest(const std::vector<std::string>& sessions,
                                       absl::Span<const float> observations,
                                       Fields fields = "") const;
  absl::StatusOr<api::EvaluateStepResponse> Step(
      const std::vector<std::string>& sessions,
      absl::Span<const float> observations, Fields fields = "") const;
  // A step that begins an episode for each of them.
  absl::StatusOr<api::EvaluateStepResponse> Reset(
      const std::vector<std::string>& sessions,
      absl::Span<const float> observations) const;
  absl::StatusOr<api::EvaluateResponse> Evaluate(absl::Span<const float> rows,
                                                 Fields fields = "") const;
  absl::StatusOr<api::CloseSessionsResponse> Close(
      const std::string& session) const;

 private:
  template <typename Request>
  Request Make(Fields fields) const;
  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(const std::string& method, Fields fields) const;

  TestClient client_;
  std::string model_;
};

}  // namespace reflexd
