#include "tests/fuzz/shared_memory_rig.h"

#include "tests/fuzz/targets.h"

namespace reflexd::fuzz {

using shared_memory::ClientEnd;

SharedMemoryRig::SharedMemoryRig()
    : listener_(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  // Without a name, it gets an abstract one that is free.
  sockaddr_un name{.sun_family = AF_UNIX};
  auto* const any = reinterpret_cast<sockaddr*>(&name);
  socklen_t size = sizeof(name);
  Require(bind(listener_, any, sizeof(name.sun_family)) == 0 &&
              getsockname(listener_, any, &size) == 0 &&
              listen(listener_, 1) == 0,
          "the rig can listen");
  address_ = std::string("unix-abstract:") + (name.sun_path + 1);
}

SharedMemoryRig::~SharedMemoryRig() { close(listener_); }

SharedCallContext SharedMemoryRig::ContextFor(Router& router) {
  return {.route = *router.Find("/reflex.v1.Inference/StreamSteps"),
          .tokens = nullptr,
          .max_request_bytes = 1 << 20,
          .connections = connections_,
          .server = this,
          .budgets = budgets_,
          .background = background_};
}

SharedMemoryRig::Ends SharedMemoryRig::Connect(const SharedCallContext& context,
                                               size_t capacity) {
  Ends ends;
  ends.client = std::make_unique<ClientEnd>(address_.c_str(), "", capacity);
  ends.server = Accept(context, accept(listener_, nullptr, nullptr));
  ends.client->CheckSocket();
  Require(ends.client->state() == ClientEnd::State::kOpen,
          "a good hello is welcomed");
  return ends;
}

std::unique_ptr<SharedCall> SharedMemoryRig::Accept(
    const SharedCallContext& context, int socket) {
  auto call = std::make_unique<SharedCall>(
      context, static_cast<SharedCallLoop&>(*this), socket);
  call->OnReadable();
  return call;
}

void SharedMemoryRig::Serve(SharedCall& call) {
  if (call.has_ended() || !call.is_open() || !call.HasRequest()) return;
  busy_ = true;
  call.Start(Clock().Now());
  while (busy_) std::this_thread::yield();
}

}  // namespace reflexd::fuzz
