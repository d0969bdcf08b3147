#pragma once

#include <utility>

#include "client/cli/command.h"
#include "core/base/status.h"
#include "reflex/v1/models.pb.h"
#include "reflexd/client.h"

namespace reflexd::cli {

// The client library under a command's settings. Its errors say what to do
// next. A method is chosen by the types of its request and its response.
class Connection {
 public:
  using Conversation = client::Client::Conversation;
  enum class Resend { kNo, kYes };

  static absl::StatusOr<Connection> Open(const Settings& settings);

  // For calls about a session, unless --routing-key has chosen the replica.
  Connection RoutedBy(const std::string& session) const;

  // One request and its reply, within Settings::timeout.
  template <typename Response>
  absl::StatusOr<Response> Call(
      const google::protobuf::Message& request) const {
    return Explain(client_.Unary<Response>(
        request, Options(settings_.timeout, Resend::kNo)));
  }

  // The same, within Settings::patience. By default it is sent again after
  // UNAVAILABLE, so it must have a request id or be harmless to repeat.
  template <typename Response>
  absl::StatusOr<Response> Change(const google::protobuf::Message& request,
                                  Resend resend = Resend::kYes) const {
    return Explain(
        client_.Unary<Response>(request, Options(settings_.patience, resend)));
  }

  // Each message may take Settings::patience. To resend, `talk` runs again.
  template <typename Request, typename Response>
  absl::Status Stream(Resend resend, const Conversation& talk) const {
    absl::Status own;
    const absl::Status status = client_.Stream<Request, Response>(
        [&](client::Call& call) { return own = talk(call); },
        Options(settings_.patience, resend));
    return own.ok() ? Explain(status) : own;
  }

  absl::StatusOr<reflex::v1::ModelInfo> GetModel(const std::string& model,
                                                 uint64_t version = 0) const;

 private:
  Connection(Settings settings, client::Client opened)
      : settings_(std::move(settings)), client_(std::move(opened)) {}

  client::CallOptions Options(std::chrono::nanoseconds wait,
                              Resend resend) const {
    return {wait, resend == Resend::kYes, settings_.routing_key};
  }
  absl::Status Explain(const absl::Status& error) const;
  template <typename Response>
  absl::StatusOr<Response> Explain(absl::StatusOr<Response> response) const {
    if (response.ok()) return response;
    return Explain(response.status());
  }

  Settings settings_;
  client::Client client_;
};

// Connects and makes one change.
template <typename Response>
absl::StatusOr<Response> MakeChange(const Settings& settings,
                                    const google::protobuf::Message& request) {
  ASSIGN_OR_RETURN(const Connection server, Connection::Open(settings));
  return server.Change<Response>(request);
}

}  // namespace reflexd::cli
