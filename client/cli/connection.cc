#include "client/cli/connection.h"

#include "core/base/status.h"

namespace reflexd::cli {

absl::StatusOr<Connection> Connection::Open(const Settings& settings) {
  const auto channel = client::Connect(settings.server, settings.timeout);
  if (absl::IsUnavailable(channel.status())) {
    return absl::UnavailableError(
        absl::StrFormat("%s; start reflexd there, or name another server with "
                        "--server HOST:PORT",
                        channel.status().message()));
  }
  Connection connection(settings);
  ASSIGN_OR_RETURN(connection.channel_, channel);
  return connection;
}

absl::StatusOr<reflex::v1::ModelInfo> Connection::GetModel(
    const std::string& model, uint64_t version) const {
  reflex::v1::GetModelRequest request;
  request.set_model(model);
  request.set_version(version);
  ASSIGN_OR_RETURN(auto response,
                   Call(&reflex::v1::Models::Stub::GetModel, request));
  return std::move(*response.mutable_model());
}

absl::Status Connection::Explain(const absl::Status& error) const {
  // The server's own refusals already carry their remedy.
  std::string message(error.message());
  if (absl::IsDeadlineExceeded(error)) {
    message = absl::StrFormat("%s did not reply in time; raise --timeout",
                              settings_.server);
  } else if (absl::IsUnimplemented(error) && message.empty()) {
    message = absl::StrFormat(
        "%s does not offer this call; check that it is reflexd, and no older "
        "than this reflexctl",
        settings_.server);
  } else if (absl::IsUnavailable(error)) {
    message = absl::StrFormat("%s: %s; check that reflexd is running there",
                              settings_.server, message);
  }
  return {error.code(),
          absl::StrFormat("%s (%s)", message,
                          absl::StatusCodeToString(error.code()))};
}

}  // namespace reflexd::cli
