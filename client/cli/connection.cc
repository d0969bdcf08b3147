#include "client/cli/connection.h"

#include "absl/strings/str_replace.h"

namespace reflexd::cli {
namespace {

// The library names its options, which are our flags.
std::string WithFlags(absl::string_view message) {
  return absl::StrReplaceAll(message, {{"`server`", "--server"},
                                       {"`token_file`", "--token-file"},
                                       {"`tls`", "--tls"},
                                       {"`tls_ca`", "--tls-ca"},
                                       {"`tls_cert`", "--tls-cert"},
                                       {"`tls_key`", "--tls-key"}});
}

}  // namespace

absl::StatusOr<Connection> Connection::Open(const Settings& settings) {
  client::ClientOptions options = settings.connection;
  options.connect_timeout = settings.timeout;
  const auto opened = client::Client::Connect(options);
  if (opened.ok()) return Connection(settings, *opened);
  return absl::Status(opened.status().code(),
                      WithFlags(opened.status().message()));
}

Connection Connection::RoutedBy(const std::string& session) const {
  Connection routed = *this;
  if (settings_.routing_key.empty()) routed.settings_.routing_key = session;
  return routed;
}

absl::StatusOr<reflex::v1::ModelInfo> Connection::GetModel(
    const std::string& model, uint64_t version) const {
  reflex::v1::GetModelRequest request;
  request.set_model(model);
  request.set_version(version);
  ASSIGN_OR_RETURN(auto response, Call<reflex::v1::GetModelResponse>(request));
  return std::move(*response.mutable_model());
}

absl::Status Connection::Explain(const absl::Status& error) const {
  if (error.ok()) return error;
  // The server's own refusals already carry their remedy.
  std::string message = WithFlags(error.message());
  if (absl::IsDeadlineExceeded(error)) {
    message = absl::StrFormat("%s did not reply in time; raise --timeout",
                              client_.server());
  } else if (absl::IsUnimplemented(error) && message.empty()) {
    message = absl::StrFormat(
        "%s does not offer this call; check that it is reflexd, and no older "
        "than this reflexctl",
        client_.server());
  }
  return {error.code(),
          absl::StrFormat("%s (%s)", message,
                          absl::StatusCodeToString(error.code()))};
}

}  // namespace reflexd::cli
