#include "client/cpp/transport.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/support/channel_arguments.h>
#include <pthread.h>

#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "client/cpp/before_connecting.h"
#include "client/cpp/wire.h"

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

bool IsSettled(grpc_connectivity_state state) {
  return state != GRPC_CHANNEL_IDLE && state != GRPC_CHANNEL_CONNECTING;
}

std::string PercentEncoded(absl::string_view text) {
  std::string encoded;
  for (const unsigned char c : text) {
    if (absl::ascii_isalnum(c) || absl::StrContains("-._~", c)) {
      encoded += static_cast<char>(c);
    } else {
      absl::StrAppendFormat(&encoded, "%%%02X", c);
    }
  }
  return encoded;
}

}  // namespace

Link::Link(const ClientOptions& options, Credentials credentials)
    : credentials_(std::move(credentials)) {
  BeforeConnecting();
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  // Otherwise channels to one address share a connection.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // The retry layer costs time on every message, and steps carry numbers so
  // that the caller can retry them.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  if (IsThisMachine(options.server)) {
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  }
  // Ends a long wait for a machine that has vanished.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 30'000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 20'000);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  channel_ = grpc::CreateCustomChannel(
      options.server,
      options.tls ? grpc::SslCredentials({.pem_root_certs = credentials_.ca,
                                          .pem_private_key = credentials_.key,
                                          .pem_cert_chain = credentials_.cert})
                  : grpc::InsecureChannelCredentials(),
      arguments);
}

std::string Link::authorization() const {
  return credentials_.token.empty() ? "" : "Bearer " + credentials_.token;
}

void Link::AddHeaders(const std::string& routing_key,
                      grpc::ClientContext& context) const {
  // The server refuses a longer id more clearly than it refuses a long header.
  constexpr size_t kMaxKeyBytes = 256;
  if (!credentials_.token.empty()) {
    context.AddMetadata("authorization", authorization());
  }
  if (!routing_key.empty()) {
    context.AddMetadata("reflex-session",
                        PercentEncoded(routing_key.substr(0, kMaxKeyBytes)));
  }
}

absl::StatusOr<std::shared_ptr<Transport>> Transport::Open(
    const ClientOptions& options) {
  auto complete = Complete(options);
  if (!complete.ok()) return complete.status();
  auto credentials = Credentials::Read(*complete);
  if (!credentials.ok()) return credentials.status();
  std::shared_ptr<Transport> transport(new Transport(*complete));
  transport->links_[0] =
      std::make_shared<Link>(*complete, *std::move(credentials));
  if (absl::Status status = transport->AwaitConnection(); !status.ok()) {
    return status;
  }
  return transport;
}

Transport::~Transport() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  if (connector_.joinable()) connector_.join();
}

std::shared_ptr<const Link> Transport::link(size_t index) {
  const std::lock_guard lock(mutex_);
  if (links_[index] == nullptr)
    links_[index] = std::make_shared<Link>(options_, links_[0]->credentials());
  return links_[index];
}

void Transport::Renew(const Link& failed) {
  const auto find = [&] {
    return std::ranges::find(links_, &failed,
                             &std::shared_ptr<const Link>::get);
  };
  std::unique_lock lock(mutex_);
  if (find() == links_.end()) return;
  lock.unlock();
  // A file may be caught half written.
  std::shared_ptr<const Link> fresh = std::make_shared<Link>(
      options_, Credentials::Read(options_).value_or(failed.credentials()));
  lock.lock();
  if (const auto found = find(); found != links_.end()) found->swap(fresh);
  lock.unlock();
}

absl::Status Transport::AwaitConnection() {
  if (options_.connect_timeout.count() <= 0) return absl::OkStatus();
  const std::shared_ptr<const Link> current = link();
  grpc::Channel& channel = *current->channel();
  const auto deadline = DeadlineIn(options_.connect_timeout);
  while (true) {
    const grpc_connectivity_state state = channel.GetState(true);
    if (state == GRPC_CHANNEL_READY) return absl::OkStatus();
    if (IsSettled(state)) break;
    if (!channel.WaitForStateChange(state, deadline)) {
      return absl::UnavailableError(absl::StrFormat(
          "no answer from %s within %g s; start reflexd there, or name another "
          "server with `server`",
          options_.server,
          std::chrono::duration<double>(options_.connect_timeout).count()));
    }
  }
  // Only a call learns why the channel failed.
  CallQueue queue;
  Wire probe(queue, *current, "/grpc.health.v1.Health/Check", "");
  probe.StartClose();
  const absl::Status why =
      Explain(options_, probe.Finish(After(options_.connect_timeout)));
  return absl::IsUnavailable(why)
             ? why
             : absl::UnavailableError("cannot connect to " + options_.server);
}

std::shared_ptr<const Link> Transport::SettledLink(size_t index) {
  std::shared_ptr<const Link> wanted = link(index);
  if (IsSettled(wanted->channel()->GetState(false))) return wanted;
  const std::lock_guard lock(mutex_);
  if (!connector_.joinable())
    connector_ = std::thread([this] { ConnectWhenWanted(); });
  if (!std::exchange(wanted_[index], true)) changed_.notify_all();
  return nullptr;
}

void Transport::ConnectWhenWanted() {
  // It would inherit a control loop's real-time priority.
  const sched_param ordinary = {};
  pthread_setschedparam(pthread_self(), SCHED_OTHER, &ordinary);
  // How soon it notices a new link, or the destructor.
  constexpr std::chrono::milliseconds kSlice(20);
  for (size_t index = 0;; index = (index + 1) % kLinks) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] {
      return std::ranges::count(wanted_, true) > 0 || stopping_;
    });
    if (stopping_) return;
    if (!wanted_[index]) continue;
    const std::shared_ptr<grpc::Channel> channel = links_[index]->channel();
    wanted_[index] = !IsSettled(channel->GetState(false));
    lock.unlock();
    const grpc_connectivity_state state = channel->GetState(true);
    if (!IsSettled(state))
      channel->WaitForStateChange(state, DeadlineIn(kSlice));
  }
}

absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()),
          status.error_message()};
}

}  // namespace reflexd::client
