#pragma once

#include <poll.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <ctime>

#include "layout.h"

namespace reflexd::shared_memory {

// A client's side of one call, for the C++ and the Python client. Only Wait
// blocks. It is for one thread, but any other may call Interrupt.
class ClientEnd {
 public:
  enum class State {
    kConnecting,
    kOpen,
    kDeclined,  // The server or this process cannot do it, so use gRPC.
    kEnded,     // The server is gone, or was never there.
    kTooSmall,  // Open another with needed_capacity(), or use gRPC.
  };

  // A capacity with room for the steps of so many robots, with their states.
  static size_t UsualCapacity(size_t rows) {
    const size_t bytes = (size_t{64} << 10) + rows * 2560;
    return bytes < kMaxCapacity ? bytes : kMaxCapacity;
  }

  // `address` starts with "unix:" or "unix-abstract:".
  ClientEnd(const char* address, const char* authorization, size_t capacity) {
    [[maybe_unused]] static const int kWatchesForks =
        pthread_atfork(nullptr, nullptr, [] { ++forks; });
    if (++alive > MostInThisProcess() || capacity > kMaxCapacity) return;
    capacity_ = (capacity + kMinCapacity - 1) / kMinCapacity * kMinCapacity;
    state_ = Connect(address, authorization);
  }

  ~ClientEnd() {
    if (requests_ != nullptr)
      munmap(requests_, 2 * Mailbox::BytesFor(capacity_));
    if (socket_ >= 0) close(socket_);
    --alive;
  }
  ClientEnd(const ClientEnd&) = delete;

  // A forked child must not share a mailbox with its parent.
  State state() const { return forks == forks_seen_ ? state_ : State::kEnded; }
  size_t needed_capacity() const { return needed_; }
  int descriptor() const { return socket_; }

  // While it is open: where to write a request of `bytes`, before Send. Null if
  // there is no room.
  char* Prepare(size_t bytes) {
    if (bytes > capacity_) {
      Outgrow(bytes);
      return nullptr;
    }
    if (awaiting_) {  // The server may be copying the last one just now.
      requests_->label.store({});
      std::atomic_thread_fence(std::memory_order_seq_cst);
    }
    return requests_->message();
  }

  // The reply to any earlier request is dropped.
  void Send(size_t bytes) {
    if (++number_ == Label::kBeingWritten) ++number_;
    awaiting_ = true;
    requests_->Publish({number_, static_cast<uint32_t>(bytes)}, socket_);
  }

  // The reply to the last request, once, or else null. It lasts until the next
  // Prepare. This makes no system call.
  const char* TakeReply(size_t& bytes) {
    if (!HasReply()) return nullptr;
    awaiting_ = false;
    bytes = replies_->label.load().bytes;
    if (bytes <= capacity_) return replies_->message();
    Outgrow(bytes & ~size_t{Label::kNeedsRoom});
    return nullptr;
  }

  // Reads the socket, to learn of the server's welcome or its end.
  void CheckSocket() {
    if (state() == State::kConnecting) state_ = ReceiveWelcome();
    if (state() != State::kOpen) return;
    char wakings[64];
    const ssize_t count = recv(socket_, wakings, sizeof(wakings), MSG_DONTWAIT);
    // A server that is stopping answers before it closes.
    if ((count == 0 || (count < 0 && errno != EAGAIN)) && !HasReply())
      state_ = State::kEnded;
  }

  // Polls for at most `nanoseconds`, and returns whether the reply has come.
  bool Spin(int64_t nanoseconds) const {
    if (state() != State::kOpen || replies_->WriterSharesThisCpu())
      return HasReply();
    for (int64_t end = 0;;) {
      for (int i = 0; i < 32; ++i) {
        if (HasReply()) return true;
        Relax();
      }
      if (end == 0) end = Now() + nanoseconds;
      if (Now() >= end) return false;
    }
  }

  // Returns false if there is no need to sleep. Otherwise descriptor() becomes
  // readable when there is news.
  bool PrepareToSleep() {
    if (state() != State::kOpen) return state() == State::kConnecting;
    replies_->reader_sleeps.store(1);
    return !HasReply();
  }

  // Returns when there may be news, on a signal, or after `nanoseconds`. It
  // first polls for `spin` nanoseconds, unless the last replies took longer.
  void Wait(int64_t nanoseconds, int64_t spin) {
    if (slow_replies_ < 2 && spin > 0) {
      const int64_t polled = spin < nanoseconds ? spin : nanoseconds;
      if (Spin(polled)) {
        slow_replies_ = 0;
        return;
      }
      // Spin may have returned early, and the caller allows for that too.
      nanoseconds -= polled;
    }
    const int64_t began = Now();
    if (PrepareToSleep()) {
      constexpr int64_t kSecond = 1'000'000'000;
      pollfd readable{socket_, POLLIN, 0};
      const timespec limit{nanoseconds / kSecond, nanoseconds % kSecond};
      if (ppoll(&readable, 1, &limit, nullptr) > 0) CheckSocket();
    }
    if (!HasReply() && awaiting_ && Now() - began < spin) return;
    const bool slow = Now() - began >= spin;
    slow_replies_ = !slow ? 0 : slow_replies_ < 2 ? slow_replies_ + 1 : 2;
  }

  // Ends the call, and wakes a thread that waits in it.
  void Interrupt() const {
    if (socket_ >= 0 && forks == forks_seen_) shutdown(socket_, SHUT_RDWR);
  }

 private:
  static int64_t Now() {
    timespec now{};
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1'000'000'000 + now.tv_nsec;
  }

  // Each takes a descriptor, of which the program and gRPC need some too.
  static int MostInThisProcess() {
    constexpr rlim_t kMost = 256;
    rlimit files{};
    getrlimit(RLIMIT_NOFILE, &files);
    return static_cast<int>(files.rlim_cur / 4 < kMost ? files.rlim_cur / 4
                                                       : kMost);
  }

  // As gRPC reads it, but for escapes, which are left to gRPC.
  static socklen_t ParseAddress(const char* address, sockaddr_un& name) {
    const bool abstract = std::strncmp(address, "unix:", 5) != 0;
    const char* path = std::strchr(address, ':') + 1;
    if (!abstract && std::strncmp(path, "///", 3) == 0) path += 2;
    const size_t length = std::strlen(path);
    if (length + 1 > sizeof(name.sun_path) ||
        std::strpbrk(path, "%?#") != nullptr)
      return 0;
    name.sun_family = AF_UNIX;
    std::memcpy(name.sun_path + (abstract ? 1 : 0), path, length);
    return offsetof(sockaddr_un, sun_path) + length + 1;
  }

  State Connect(const char* address, const char* authorization) {
    sockaddr_un name{};
    const socklen_t name_bytes = ParseAddress(address, name);
    const size_t length = std::strlen(authorization);
    if (name_bytes == 0 || length > kMaxAuthorizationBytes)
      return State::kDeclined;
    socket_ = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (socket_ < 0) return State::kDeclined;
    if (connect(socket_, reinterpret_cast<sockaddr*>(&name), name_bytes) != 0) {
      const bool absent =
          errno == ENOENT || errno == ECONNREFUSED || errno == EAGAIN;
      return absent ? State::kEnded : State::kDeclined;
    }
    Hello hello;
    hello.capacity = capacity_;
    hello.authorization_bytes = static_cast<uint32_t>(length);
    iovec parts[] = {{&hello, sizeof(hello)},
                     {const_cast<char*>(authorization), length}};
    msghdr message{};
    message.msg_iov = parts;
    message.msg_iovlen = 2;
    return sendmsg(socket_, &message, MSG_NOSIGNAL) ==
                   static_cast<ssize_t>(sizeof(hello) + length)
               ? State::kConnecting
               : State::kDeclined;
  }

  State ReceiveWelcome() {
    char answer = 0;
    iovec part{&answer, 1};
    alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))];
    msghdr message{};
    message.msg_iov = &part;
    message.msg_iovlen = 1;
    message.msg_control = control;
    message.msg_controllen = sizeof(control);
    if (recvmsg(socket_, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC) < 0)
      return errno == EAGAIN ? State::kConnecting : State::kDeclined;
    const cmsghdr* rights = CMSG_FIRSTHDR(&message);
    if (rights == nullptr || rights->cmsg_type != SCM_RIGHTS ||
        rights->cmsg_len < CMSG_LEN(sizeof(int)))
      return State::kDeclined;
    int file = -1;
    std::memcpy(&file, CMSG_DATA(rights), sizeof(file));
    const bool mapped = answer == kWelcome && Map(file);
    close(file);
    return mapped ? State::kOpen : State::kDeclined;
  }

  bool Map(int file) {
    const size_t half = Mailbox::BytesFor(capacity_);
    if (lseek(file, 0, SEEK_END) != static_cast<off_t>(2 * half)) return false;
    void* memory =
        mmap(nullptr, 2 * half, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (memory == MAP_FAILED) return false;
    requests_ = static_cast<Mailbox*>(memory);
    replies_ = reinterpret_cast<Mailbox*>(static_cast<char*>(memory) + half);
    return true;
  }

  bool HasReply() const {
    return awaiting_ && state() == State::kOpen &&
           replies_->label.load().number == number_;
  }

  void Outgrow(size_t bytes) {
    state_ = State::kTooSmall;
    // With room to spare, unless that alone would rule shared memory out.
    const bool tight = bytes <= kMaxCapacity && 2 * bytes > kMaxCapacity;
    needed_ = tight ? kMaxCapacity : 2 * bytes;
  }

  static inline std::atomic<int> alive = 0;
  static inline std::atomic<int> forks = 0;

  const int forks_seen_ = forks;
  State state_ = State::kDeclined;
  int socket_ = -1;
  uint32_t capacity_ = 0;
  size_t needed_ = 0;
  Mailbox* requests_ = nullptr;
  Mailbox* replies_ = nullptr;
  uint32_t number_ = Label::kBeingWritten;  // Of the last request.
  bool awaiting_ = false;
  int slow_replies_ = 0;  // In a row.
};

}  // namespace reflexd::shared_memory
