#include "client/cpp/channel.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/support/channel_arguments.h>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"

namespace reflexd::client {
namespace {

bool IsThisMachine(absl::string_view address) {
  for (const char* scheme : {"dns:///", "dns:", "ipv4:", "ipv6:"}) {
    if (absl::ConsumePrefix(&address, scheme)) break;
  }
  const absl::string_view host = address.substr(0, address.rfind(':'));
  const bool numeric = host.find_first_not_of("0123456789.") == host.npos;
  return absl::EqualsIgnoreCase(host, "localhost") || host == "[::1]" ||
         host == "[::]" || host == "0.0.0.0" ||
         (numeric && absl::StartsWith(host, "127."));
}

}  // namespace

absl::StatusOr<std::shared_ptr<grpc::Channel>> Connect(
    const std::string& address, std::chrono::nanoseconds timeout) {
  if (address.find(':') == address.npos) {
    // gRPC would quietly try port 443.
    return absl::InvalidArgumentError(absl::StrFormat(
        "the server address '%s' has no port; write HOST:PORT, such as "
        "127.0.0.1:50051",
        address));
  }
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  // Otherwise channels to one address share a connection.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // The retry layer costs time on every message, and steps carry numbers so
  // that the caller can retry them.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  if (IsThisMachine(address)) arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  std::shared_ptr<grpc::Channel> channel = grpc::CreateCustomChannel(
      address, grpc::InsecureChannelCredentials(), arguments);

  const auto deadline = DeadlineIn(timeout);
  while (true) {
    const grpc_connectivity_state state = channel->GetState(true);
    if (state == GRPC_CHANNEL_READY) return channel;
    if (state == GRPC_CHANNEL_TRANSIENT_FAILURE ||
        state == GRPC_CHANNEL_SHUTDOWN) {
      return absl::UnavailableError(
          absl::StrFormat("cannot connect to %s", address));
    }
    if (!channel->WaitForStateChange(state, deadline)) {
      return absl::UnavailableError(
          absl::StrFormat("no answer from %s within %g s", address,
                          std::chrono::duration<double>(timeout).count()));
    }
  }
}

absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()),
          status.error_message()};
}

}  // namespace reflexd::client
