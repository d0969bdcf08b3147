#pragma once

#include <functional>
#include <memory>
#include <utility>

#include "client/cli/command.h"
#include "client/cpp/call.h"
#include "core/base/status.h"
#include "reflex/v1/models.pb.h"

namespace reflexd::cli {

// A command's link to the server. Its errors say what to do next. A method is
// chosen by the types of its request and its response.
class Connection {
 public:
  // Writes a call's requests and reads its replies. An error cancels the call.
  using Conversation = std::function<absl::Status(client::Call&)>;
  enum class Resend { kNo, kYes };

  static absl::StatusOr<Connection> Open(const Settings& settings);

  // One request and its reply, within Settings::timeout.
  template <typename Response>
  absl::StatusOr<Response> Call(
      const google::protobuf::Message& request) const {
    Response response;
    RETURN_IF_ERROR(Unary(request, response, settings_.timeout, Resend::kNo));
    return response;
  }

  // The same, within Settings::patience, for a request that has a request id
  // and so can be sent again when the server was UNAVAILABLE.
  template <typename Response>
  absl::StatusOr<Response> Change(
      const google::protobuf::Message& request) const {
    Response response;
    RETURN_IF_ERROR(Unary(request, response, settings_.patience, Resend::kYes));
    return response;
  }

  // Each message may take Settings::patience. To resend, `talk` runs again.
  template <typename Request, typename Response>
  absl::Status Stream(Resend resend, const Conversation& talk) const {
    return Run(*Request::descriptor(), *Response::descriptor(),
               settings_.patience, resend, talk);
  }

  absl::StatusOr<reflex::v1::ModelInfo> GetModel(const std::string& model,
                                                 uint64_t version = 0) const;

 private:
  explicit Connection(Settings settings) : settings_(std::move(settings)) {}
  absl::Status Unary(const google::protobuf::Message& request,
                     google::protobuf::Message& response,
                     std::chrono::nanoseconds wait, Resend resend) const;
  absl::Status Run(const google::protobuf::Descriptor& request,
                   const google::protobuf::Descriptor& response,
                   std::chrono::nanoseconds wait, Resend resend,
                   const Conversation& talk) const;
  absl::Status Explain(const absl::Status& error) const;

  Settings settings_;
  std::shared_ptr<const client::Link> link_;
};

// Connects and makes one change.
template <typename Response>
absl::StatusOr<Response> MakeChange(const Settings& settings,
                                    const google::protobuf::Message& request) {
  ASSIGN_OR_RETURN(const Connection server, Connection::Open(settings));
  return server.Change<Response>(request);
}

}  // namespace reflexd::cli
