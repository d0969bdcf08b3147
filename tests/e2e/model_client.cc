#include "tests/e2e/model_client.h"

#include <google/protobuf/text_format.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "core/base/status.h"

namespace reflexd {
namespace {

std::string Method(const std::string& name) {
  return "reflex.v1.Models/" + name;
}

template <typename Response>
absl::StatusOr<Response> Conclude(RawCall& call) {
  Response response;
  call.CloseWrites();
  call.Read(response);
  RETURN_IF_ERROR(call.Finish());
  return response;
}

void Fill(api::Tensor& tensor, absl::Span<const float> values) {
  tensor.mutable_values()->Assign(values.begin(), values.end());
}

}  // namespace

ModelClient::ModelClient(const std::string& address, std::string model)
    : client_(address), model_(std::move(model)) {}

template <typename Request>
Request ModelClient::Make(Fields fields) const {
  Request request;
  if (!google::protobuf::TextFormat::ParseFromString(fields, &request)) {
    throw std::invalid_argument(std::string(request.GetTypeName()) +
                                " has no " + fields);
  }
  request.set_model(model_);
  return request;
}

template <typename Request, typename Response>
absl::StatusOr<Response> ModelClient::Call(const std::string& method,
                                           Fields fields) const {
  return client_.Unary<Response>(Method(method), Make<Request>(fields));
}

absl::StatusOr<api::UpdateModelResponse> ModelClient::Update(
    Fields fields) const {
  return Call<api::UpdateModelRequest, api::UpdateModelResponse>("UpdateModel",
                                                                 fields);
}

absl::StatusOr<api::DeleteModelResponse> ModelClient::Delete(
    Fields fields) const {
  return Call<api::DeleteModelRequest, api::DeleteModelResponse>("DeleteModel",
                                                                 fields);
}

absl::StatusOr<api::UploadCheckpointResponse> ModelClient::Upload(
    absl::string_view file, Fields fields, size_t chunk_bytes) const {
  return Conclude<api::UploadCheckpointResponse>(
      *StartUpload(file, fields, chunk_bytes));
}

std::unique_ptr<RawCall> ModelClient::StartUpload(absl::string_view file,
                                                  Fields fields,
                                                  size_t chunk_bytes) const {
  auto call = client_.Open(Method("UploadCheckpoint"));
  auto request = Make<api::UploadCheckpointRequest>(fields);
  do {
    request.set_data(std::string(file.substr(0, chunk_bytes)));
    file.remove_prefix(request.data().size());
    if (!call->Write(request)) break;
    request.Clear();
  } while (!file.empty());
  return call;
}

absl::StatusOr<api::DownloadCheckpointResponse> ModelClient::Download(
    Fields fields) const {
  const auto call = client_.Open(Method("DownloadCheckpoint"));
  call->Write(Make<api::DownloadCheckpointRequest>(fields));
  call->CloseWrites();
  api::DownloadCheckpointResponse whole;
  if (call->Read(whole)) {
    for (api::DownloadCheckpointResponse piece; call->Read(piece);) {
      whole.mutable_data()->append(piece.data());
    }
  }
  RETURN_IF_ERROR(call->Finish());
  return whole;
}

absl::StatusOr<api::ActivateVersionResponse> ModelClient::Activate(
    Fields fields) const {
  return Call<api::ActivateVersionRequest, api::ActivateVersionResponse>(
      "ActivateVersion", fields);
}

absl::StatusOr<api::SetCanaryResponse> ModelClient::SetCanary(
    Fields fields) const {
  return Call<api::SetCanaryRequest, api::SetCanaryResponse>("SetCanary",
                                                             fields);
}

absl::StatusOr<api::RevokeVersionResponse> ModelClient::Revoke(
    Fields fields) const {
  return Call<api::RevokeVersionRequest, api::RevokeVersionResponse>(
      "RevokeVersion", fields);
}

absl::StatusOr<api::Normalization> ModelClient::Normalize(
    absl::Span<const float> samples, Fields fields) const {
  auto request = Make<api::UpdateNormalizationRequest>(fields);
  if (!samples.empty()) Fill(*request.mutable_samples(), samples);
  return client_.Unary<api::Normalization>(Method("UpdateNormalization"),
                                           request);
}

absl::StatusOr<api::Normalization> ModelClient::Normalization(
    Fields fields) const {
  return Call<api::GetNormalizationRequest, api::Normalization>(
      "GetNormalization", fields);
}

absl::StatusOr<api::RollbackNormalizationResponse> ModelClient::Rollback(
    Fields fields) const {
  return Call<api::RollbackNormalizationRequest,
              api::RollbackNormalizationResponse>("RollbackNormalization",
                                                  fields);
}

absl::StatusOr<api::FreezeNormalizationResponse> ModelClient::Freeze(
    Fields fields) const {
  return Call<api::FreezeNormalizationRequest,
              api::FreezeNormalizationResponse>("FreezeNormalization", fields);
}

absl::StatusOr<std::vector<api::SavedSession>> ModelClient::Export() const {
  const auto call = client_.Open(Method("ExportSessions"));
  call->Write(Make<api::ExportSessionsRequest>(""));
  call->CloseWrites();
  std::vector<api::SavedSession> sessions;
  for (api::ExportSessionsResponse page; call->Read(page);) {
    sessions.insert(sessions.end(), page.sessions().begin(),
                    page.sessions().end());
  }
  RETURN_IF_ERROR(call->Finish());
  return sessions;
}

absl::StatusOr<api::ImportSessionsResponse> ModelClient::Import(
    const std::vector<api::SavedSession>& sessions) const {
  return Conclude<api::ImportSessionsResponse>(*StartImport(sessions));
}

std::unique_ptr<RawCall> ModelClient::StartImport(
    const std::vector<api::SavedSession>& sessions) const {
  constexpr int kPerMessage = 1000;
  auto call = client_.Open(Method("ImportSessions"));
  auto request = Make<api::ImportSessionsRequest>("");
  for (const api::SavedSession& session : sessions) {
    if (request.sessions_size() == kPerMessage) {
      call->Write(request);
      request.Clear();
    }
    *request.add_sessions() = session;
  }
  call->Write(request);
  return call;
}

api::EvaluateStepRequest ModelClient::StepRequest(
    const std::vector<std::string>& sessions,
    absl::Span<const float> observations, Fields fields) const {
  auto request = Make<api::EvaluateStepRequest>(fields);
  request.mutable_sessions()->Assign(sessions.begin(), sessions.end());
  Fill(*request.add_inputs(), observations);
  return request;
}

absl::StatusOr<api::EvaluateStepResponse> ModelClient::Step(
    const std::vector<std::string>& sessions,
    absl::Span<const float> observations, Fields fields) const {
  return client_.Step(StepRequest(sessions, observations, fields));
}

absl::StatusOr<api::EvaluateStepResponse> ModelClient::Reset(
    const std::vector<std::string>& sessions,
    absl::Span<const float> observations) const {
  api::EvaluateStepRequest request = StepRequest(sessions, observations);
  request.mutable_resets()->Resize(request.sessions_size(), true);
  return client_.Step(request);
}

absl::StatusOr<api::EvaluateResponse> ModelClient::Evaluate(
    absl::Span<const float> rows, Fields fields) const {
  auto request = Make<api::EvaluateRequest>(fields);
  Fill(*request.add_inputs(), rows);
  return client_.Evaluate(request);
}

absl::StatusOr<api::CloseSessionsResponse> ModelClient::Close(
    const std::string& session) const {
  auto request = Make<api::CloseSessionsRequest>("");
  request.add_sessions(session);
  return client_.Unary<api::CloseSessionsResponse>(
      "reflex.v1.Inference/CloseSessions", request);
}

}  // namespace reflexd
