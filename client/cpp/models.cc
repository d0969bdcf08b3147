#include "reflexd/models.h"

#include <cerrno>
#include <cstdio>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "client/cpp/onnx_bundle.h"
#include "client/cpp/random_ids.h"

namespace reflexd::client {
namespace {

namespace api = ::reflex::v1;

constexpr size_t kUploadPieceBytes = 1 << 20;

template <typename Request>
Request ChangeOf(const std::string& model, Request request) {
  request.set_model(model);
  if (request.request_id().empty()) request.set_request_id(RandomRequestId());
  return request;
}

// `piece` sets the bytes at an offset. A short piece is the last.
absl::StatusOr<api::UploadCheckpointResponse> Upload(
    const Client& client, const api::UploadCheckpointRequest& first,
    bool resend,
    const std::function<absl::Status(size_t, std::string&)>& piece) {
  api::UploadCheckpointResponse reply;
  const absl::Status status =
      client
          .Stream<api::UploadCheckpointRequest, api::UploadCheckpointResponse>(
              [&](Call& call) {
                api::UploadCheckpointRequest request = first;
                for (size_t offset = 0;; offset += kUploadPieceBytes) {
                  absl::Status read = piece(offset, *request.mutable_data());
                  if (!read.ok()) return read;
                  if (!call.Write(request) ||
                      request.data().size() < kUploadPieceBytes) {
                    break;
                  }
                  request.Clear();
                }
                call.Read(reply);
                return absl::OkStatus();
              },
              {.resend = resend});
  if (!status.ok()) return status;
  return reply;
}

}  // namespace

absl::StatusOr<api::UploadCheckpointResponse> UploadFile(
    const Client& client, const std::string& model, const std::string& path,
    const api::UploadCheckpointRequest& options) {
  const auto bundle = BundleOnnx(path);
  if (!bundle.ok()) return bundle.status();
  if (bundle->has_value()) return UploadBytes(client, model, **bundle, options);
  const std::string context = absl::StrFormat("cannot read '%s'", path);
  FILE* file = std::fopen(path.c_str(), "rbe");
  if (file == nullptr) return absl::ErrnoToStatus(errno, context);
  const absl::Cleanup closer = [file] { std::fclose(file); };
  // A pipe cannot be read twice.
  const bool seekable = std::fseek(file, 0, SEEK_SET) == 0;
  return Upload(client, ChangeOf(model, options), seekable,
                [&](size_t offset, std::string& data) {
                  if (offset == 0 && seekable) std::rewind(file);
                  data.resize(kUploadPieceBytes);
                  data.resize(std::fread(data.data(), 1, data.size(), file));
                  return std::ferror(file) == 0
                             ? absl::OkStatus()
                             : absl::ErrnoToStatus(errno, context);
                });
}

absl::StatusOr<api::UploadCheckpointResponse> UploadBytes(
    const Client& client, const std::string& model, const std::string& bytes,
    const api::UploadCheckpointRequest& options) {
  return Upload(client, ChangeOf(model, options), /*resend=*/true,
                [&](size_t offset, std::string& data) {
                  data.assign(bytes, offset, kUploadPieceBytes);
                  return absl::OkStatus();
                });
}

absl::StatusOr<std::string> Download(
    const Client& client, const std::string& model,
    const api::DownloadCheckpointRequest& options) {
  api::DownloadCheckpointRequest request = options;
  request.set_model(model);
  api::DownloadCheckpointResponse file;
  const absl::Status status = client.Stream<api::DownloadCheckpointRequest,
                                            api::DownloadCheckpointResponse>(
      [&](Call& call) {
        call.Write(request);
        call.Read(file);
        for (api::DownloadCheckpointResponse piece; call.Read(piece);) {
          file.mutable_data()->append(piece.data());
        }
        return absl::OkStatus();
      },
      {.resend = true});
  if (!status.ok()) return status;
  if (file.data().size() != file.size()) {
    return absl::DataLossError(
        "the download does not have the size that the server gave; try again");
  }
  return std::move(*file.mutable_data());
}

absl::StatusOr<api::ActivateVersionResponse> Activate(
    const Client& client, const std::string& model, uint64_t version,
    const api::ActivateVersionRequest& options) {
  api::ActivateVersionRequest request = ChangeOf(model, options);
  request.set_version(version);
  return client.Unary<api::ActivateVersionResponse>(request, {.resend = true});
}

absl::Status SetCanary(const Client& client, const std::string& model,
                       uint64_t version, const api::SetCanaryRequest& options) {
  api::SetCanaryRequest request = ChangeOf(model, options);
  request.set_version(version);
  return client.Unary<api::SetCanaryResponse>(request, {.resend = true})
      .status();
}

absl::Status SetShadow(const Client& client, const std::string& model,
                       uint64_t version) {
  api::SetShadowRequest request = ChangeOf(model, api::SetShadowRequest());
  request.set_version(version);
  return client.Unary<api::SetShadowResponse>(request, {.resend = true})
      .status();
}

absl::StatusOr<api::ShadowReport> GetShadow(const Client& client,
                                            const std::string& model) {
  api::GetShadowRequest request;
  request.set_model(model);
  return client.Unary<api::ShadowReport>(request, {.resend = true});
}

absl::StatusOr<api::CompareVersionsResponse> Compare(
    const Client& client, const std::string& model, uint64_t first,
    uint64_t second, const api::CompareVersionsRequest& options) {
  api::CompareVersionsRequest request = options;
  request.set_model(model);
  request.clear_versions();
  request.add_versions(first);
  request.add_versions(second);
  return client.Unary<api::CompareVersionsResponse>(request, {.resend = true});
}

absl::StatusOr<api::Normalization> UpdateNormalization(
    const Client& client, const std::string& model,
    absl::Span<const float> samples,
    const api::UpdateNormalizationRequest& options) {
  api::UpdateNormalizationRequest request = ChangeOf(model, options);
  if (!samples.empty()) {
    request.mutable_samples()->mutable_values()->Assign(samples.begin(),
                                                        samples.end());
  }
  return client.Unary<api::Normalization>(request, {.resend = true});
}

absl::StatusOr<api::Normalization> GetNormalization(
    const Client& client, const std::string& model,
    const api::GetNormalizationRequest& options) {
  api::GetNormalizationRequest request = options;
  request.set_model(model);
  return client.Unary<api::Normalization>(request, {.resend = true});
}

}  // namespace reflexd::client
