#include "server/transport/shared_call.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "server/transport/wire.h"

namespace reflexd {
namespace {

using shared_memory::Hello;
using shared_memory::Label;
using shared_memory::Mailbox;

// Even a loop with nobody else to serve leaves larger messages to others.
constexpr size_t kLargestMessageOnLoop = size_t{1} << 20;

Hello HelloIn(const std::string& bytes) {
  Hello hello;
  std::memcpy(static_cast<void*>(&hello), bytes.data(), sizeof(hello));
  return hello;
}

bool SendWelcome(int socket, int file) {
  char welcome = shared_memory::kWelcome;
  iovec part{&welcome, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(file))> control{};
  msghdr message{.msg_iov = &part,
                 .msg_iovlen = 1,
                 .msg_control = control.data(),
                 .msg_controllen = control.size()};
  cmsghdr& rights = *CMSG_FIRSTHDR(&message);
  rights.cmsg_level = SOL_SOCKET;
  rights.cmsg_type = SCM_RIGHTS;
  rights.cmsg_len = CMSG_LEN(sizeof(file));
  std::memcpy(CMSG_DATA(&rights), &file, sizeof(file));
  return sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL) == 1;
}

}  // namespace

SharedCall::SharedCall(const SharedCallContext& context, SharedCallLoop& loop,
                       int socket)
    : context_(context), loop_(loop), socket_(socket) {}

SharedCall::~SharedCall() {
  if (is_open()) {
    munmap(requests_, 2 * Mailbox::BytesFor(capacity_));
    context_.route.open_streams.Add(-1);
  }
  if (connection_ != nullptr) connection_->EndCall();
  close(socket_);
}

void SharedCall::OnReadable() {
  if (is_open()) {
    std::array<char, 256> wakings;
    const ssize_t count =
        recv(socket_, wakings.data(), wakings.size(), MSG_DONTWAIT);
    if (count == 0 || (count < 0 && errno != EAGAIN)) End();
    return;
  }
  if (!ReadHello()) return;
  // The client then uses gRPC, which tells it of any cause that applies there.
  if (const absl::Status status = Open(); !status.ok()) {
    Log(LogLevel::kDebug, "shared_memory_declined",
        {{"error", status.ToString()}});
    End();
  }
}

bool SharedCall::ReadHello() {
  std::array<char, sizeof(Hello) + shared_memory::kMaxAuthorizationBytes> bytes;
  const ssize_t count =
      recv(socket_, bytes.data(), bytes.size() - hello_.size(), MSG_DONTWAIT);
  if (count <= 0) {
    if (count == 0 || errno != EAGAIN) End();
    return false;
  }
  hello_.append(bytes.data(), count);
  if (hello_.size() < sizeof(Hello)) return false;
  const Hello hello = HelloIn(hello_);
  if (hello.greeting != shared_memory::kGreeting ||
      hello.authorization_bytes > shared_memory::kMaxAuthorizationBytes) {
    End();
    return false;
  }
  return hello_.size() >= sizeof(Hello) + hello.authorization_bytes;
}

absl::Status SharedCall::Open() {
  capacity_ = HelloIn(hello_).capacity;
  if (capacity_ == 0 || capacity_ > shared_memory::kMaxCapacity ||
      capacity_ % shared_memory::kMinCapacity != 0)
    return Invalid("a capacity of %d bytes is not offered", capacity_);
  RETURN_IF_ERROR(Authorize());
  // The rest are left to gRPC, where any number of sessions can share one.
  if (context_.connections.is_half_full())
    return absl::ResourceExhaustedError("half of the connections are in use");
  std::string peer = absl::StrCat("fd:", socket_);
  ASSIGN_OR_RETURN(connection_, context_.connections.Admit(
                                    context_.server, peer, caller().name));
  // Each of these calls has a connection of its own, so that is no client.
  client_ = !caller().name.empty()   ? caller().name
            : connection_ != nullptr ? connection_->source()
                                     : peer;
  const size_t half = Mailbox::BytesFor(capacity_);
  RETURN_IF_ERROR(memory_.ReserveCall());
  RETURN_IF_ERROR(memory_.ReserveShared(2 * half + capacity_));

  const int file = memfd_create("reflexd", MFD_CLOEXEC | MFD_ALLOW_SEALING);
  if (file < 0) return absl::ErrnoToStatus(errno, "memfd_create");
  const absl::Cleanup closer = [file] { close(file); };
  // Unsealed, the client could shrink it, and a read here would be a SIGBUS.
  if (ftruncate(file, static_cast<off_t>(2 * half)) != 0 ||
      fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0)
    return absl::ErrnoToStatus(errno, "sealing the memfd");
  void* memory =
      mmap(nullptr, 2 * half, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (memory == MAP_FAILED) return absl::ErrnoToStatus(errno, "mmap");
  madvise(memory, 2 * half, MADV_DONTFORK);
  requests_ = static_cast<Mailbox*>(memory);
  replies_ = reinterpret_cast<Mailbox*>(static_cast<char*>(memory) + half);
  context_.route.open_streams.Add();
  handler_ = context_.route.make_handler();
  replies_->writer_cpu = -1;
  set_sleeping(true);
  return SendWelcome(socket_, file)
             ? absl::OkStatus()
             : absl::ErrnoToStatus(errno, "sending the memfd");
}

absl::Status SharedCall::Authorize() {
  return access_.Check(context_.tokens, context_.route,
                       [this] { return Header("authorization"); });
}

bool SharedCall::HasRequest() const {
  const uint32_t number = requests_->label.load().number;
  return number != label_.number && number != Label::kBeingWritten;
}

void SharedCall::set_sleeping(bool sleeping) {
  requests_->reader_sleeps.store(sleeping ? 1 : 0);
}

void SharedCall::Start(TimePoint now) {
  arrived_ = now;
  label_ = requests_->label.load();
  pixel_bytes_ = reply_bytes_ = room_needed_ = 0;
  if (label_.number == Label::kBeingWritten) return loop_.Resume(*this, now);
  if (absl::Status status = Authorize(); !status.ok())
    return Finish(std::move(status), nullptr);
  if (label_.bytes > capacity_)
    return Finish(Invalid("the request overruns its mailbox"), nullptr);
  RunSized(label_.bytes, [this] { CopyAndHandle(); });
}

void SharedCall::CopyAndHandle() {
  absl::Status status =
      memory_.ReserveRequest(label_.bytes, context_.max_request_bytes);
  if (status.ok()) {
    copy_.assign(requests_->message(), label_.bytes);
    std::atomic_thread_fence(std::memory_order_acquire);
    // The client has given up on that request, and is writing the next.
    if (!(requests_->label.load() == label_)) {
      memory_.ReleaseRequest();
      return loop_.Resume(*this, arrived_);
    }
    status = ParseRequest(copy_, handler_->request());
  }
  status.ok() ? handler_->OnRequest(*this)
              : handler_->OnBadRequest(*this, std::move(status));
}

absl::Status SharedCall::ReserveReply(size_t bytes) {
  // The estimate leaves out names and shapes.
  if (bytes + shared_memory::kMinCapacity / 2 <= capacity_)
    return absl::OkStatus();
  room_needed_ = bytes + shared_memory::kMinCapacity;
  return absl::ResourceExhaustedError("");
}

absl::Status SharedCall::ReservePixels(size_t samples, size_t held_bytes) {
  ASSIGN_OR_RETURN(pixel_bytes_,
                   memory_.ReservePixels(label_.bytes, samples, held_bytes,
                                         context_.max_request_bytes));
  return absl::OkStatus();
}

void SharedCall::Reply(const Message& response, absl::StatusCode outcome) {
  reply_bytes_ = response.ByteSizeLong();
  // If the step has run, the client gets this reply when it sends it again.
  if (reply_bytes_ > capacity_) room_needed_ = reply_bytes_;
  if (room_needed_ > 0) {
    return Publish(
        Label::kNeedsRoom | std::min<size_t>(room_needed_, INT32_MAX), {});
  }
  RunSized(reply_bytes_, [this, &response, outcome] {
    std::ignore = response.SerializeWithCachedSizesToArray(
        reinterpret_cast<uint8_t*>(replies_->message()));
    Publish(reply_bytes_, outcome);
  });
}

void SharedCall::Publish(uint32_t bytes,
                         std::optional<absl::StatusCode> outcome) {
  // First, so that a client that has its reply also finds it in the metrics.
  if (outcome) context_.route.outcomes[static_cast<int>(*outcome)].Add();
  replies_->Publish({label_.number, bytes}, socket_);
  const TimePoint now = Clock().Now();
  if (outcome) context_.route.latency.Observe(now - arrived_);
  memory_.ReleaseRequest();
  if (memory_.KeepBuffers(exchange_bytes())) return loop_.Resume(*this, now);
  // Never at once, because the handler that replied may still be running.
  context_.background.Post(client_, [this, now] {
    handler_->FreeBuffers();
    memory_.NoteBuffersFreed(0);
    loop_.Resume(*this, now);
  });
}

void SharedCall::Finish(absl::Status status, const Message* /*detail*/) {
  context_.route.outcomes[status.raw_code()].Add();
  End();
  loop_.Resume(*this, arrived_);
}

void SharedCall::RunOffLoop(std::function<void()> task) {
  if (!loop_.IsCurrentThread() ||
      (loop_.serves_one_call() && pixel_bytes_ == 0 &&
       exchange_bytes() <= kLargestMessageOnLoop))
    return task();
  context_.background.Post(client_, std::move(task));
}

void SharedCall::AfterReading(std::function<void()> task) {
  loop_.IsCurrentThread() ? loop_.AfterReading(std::move(task)) : task();
}

bool SharedCall::serves_one_client() const {
  return loop_.IsCurrentThread() && loop_.serves_one_call();
}

Author SharedCall::author() const {
  return {caller().name.empty() ? "anonymous" : caller().name,
          "unix:", std::string(context_.route.method->name())};
}

absl::string_view SharedCall::Header(const char* name) const {
  if (absl::string_view(name) != "authorization") return "";
  return absl::string_view(hello_).substr(sizeof(Hello),
                                          HelloIn(hello_).authorization_bytes);
}

}  // namespace reflexd
