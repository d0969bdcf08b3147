#include "client/cli/connection.h"

#include <thread>

namespace reflexd::cli {
namespace {

// The pause doubles each time: about three seconds in all.
constexpr int kMaxResends = 5;
constexpr std::chrono::milliseconds kFirstPause(100);

}  // namespace

absl::StatusOr<Connection> Connection::Open(const Settings& settings) {
  auto link = client::Link::Open(settings.server, settings.timeout);
  if (absl::IsUnavailable(link.status())) {
    return absl::UnavailableError(
        absl::StrFormat("%s; start reflexd there, or name another server with "
                        "--server HOST:PORT",
                        link.status().message()));
  }
  Connection connection(settings);
  ASSIGN_OR_RETURN(connection.link_, std::move(link));
  return connection;
}

absl::StatusOr<reflex::v1::ModelInfo> Connection::GetModel(
    const std::string& model, uint64_t version) const {
  reflex::v1::GetModelRequest request;
  request.set_model(model);
  request.set_version(version);
  ASSIGN_OR_RETURN(auto response, Call<reflex::v1::GetModelResponse>(request));
  return std::move(*response.mutable_model());
}

absl::Status Connection::Unary(const google::protobuf::Message& request,
                               google::protobuf::Message& response,
                               std::chrono::nanoseconds wait,
                               Resend resend) const {
  return Run(*request.GetDescriptor(), *response.GetDescriptor(), wait, resend,
             [&](client::Call& call) {
               call.Write(request);
               while (call.Read(response)) {
               }
               return absl::OkStatus();
             });
}

absl::Status Connection::Run(const google::protobuf::Descriptor& request,
                             const google::protobuf::Descriptor& response,
                             std::chrono::nanoseconds wait, Resend resend,
                             const Conversation& talk) const {
  std::shared_ptr<const client::Link> link = link_;
  absl::Status status;
  for (int resends = 0;; ++resends) {
    if (link != nullptr) {
      ASSIGN_OR_RETURN(const auto call, link->Start(request, response, wait));
      RETURN_IF_ERROR(talk(*call));
      status = call->Finish();
      if (status.ok()) return status;
    }
    if (!absl::IsUnavailable(status) || resend == Resend::kNo ||
        resends == kMaxResends) {
      return Explain(status);
    }
    std::this_thread::sleep_for(kFirstPause * (1 << resends));
    // The old one may be backing off, or lead to a replica that is draining.
    link = client::Link::Open(settings_.server, settings_.timeout)
               .value_or(nullptr);
  }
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
