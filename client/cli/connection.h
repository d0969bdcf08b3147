#pragma once

#include <memory>
#include <utility>

#include "absl/status/statusor.h"
#include "client/cli/command.h"
#include "client/cpp/channel.h"
#include "reflex/v1/inference.grpc.pb.h"
#include "reflex/v1/models.grpc.pb.h"

namespace reflexd::cli {

// A command's link to the server. Its errors say what to do next.
class Connection {
 public:
  static absl::StatusOr<Connection> Open(const Settings& settings);

  // Call(&Models::Stub::GetModel, request), within --timeout.
  template <typename Stub, typename Request, typename Response>
  absl::StatusOr<Response> Call(
      grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                   Response*),
      const Request& request) const {
    Stub stub(channel_);
    grpc::ClientContext context;
    context.set_deadline(client::DeadlineIn(settings_.timeout));
    Response response;
    const grpc::Status status = (stub.*method)(&context, request, &response);
    if (!status.ok()) return Explain(client::FromGrpc(status));
    return response;
  }

  absl::StatusOr<reflex::v1::ModelInfo> GetModel(const std::string& model,
                                                 uint64_t version = 0) const;

 private:
  explicit Connection(Settings settings) : settings_(std::move(settings)) {}
  absl::Status Explain(const absl::Status& error) const;

  Settings settings_;
  std::shared_ptr<grpc::Channel> channel_;
};

}  // namespace reflexd::cli
