// `health`.

#include "client/cli/connection.h"
#include "client/cli/output.h"
#include "core/base/status.h"
#include "grpc/health/v1/health.pb.h"

namespace reflexd::cli {
namespace {

class HealthCommand : public Command {
 public:
  void Declare(Arguments& /*arguments*/) override {}

  absl::Status Run(const Settings& settings) override {
    using Response = grpc::health::v1::HealthCheckResponse;
    ASSIGN_OR_RETURN(const Connection server, Connection::Open(settings));
    ASSIGN_OR_RETURN(
        const Response response,
        server.Call<Response>(grpc::health::v1::HealthCheckRequest()));
    if (response.status() != Response::SERVING) {
      return absl::UnavailableError(
          "the server is starting, draining or has failed; its log says which");
    }
    PrintReply(settings.json, response, "ready");
    return absl::OkStatus();
  }
};

}  // namespace

std::unique_ptr<Command> NewHealthCommand() {
  return std::make_unique<HealthCommand>();
}

}  // namespace reflexd::cli
