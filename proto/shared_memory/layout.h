#pragma once

// The call StreamSteps, carried by shared memory.
//
// A client connects to the server's Unix socket, and sends a Hello and then its
// authorization header. The server either closes the connection, and the client
// uses gRPC instead, or answers with kWelcome and a sealed memfd. That file has
// a Mailbox for requests and then one for replies, whose messages are those of
// gRPC. From then on a byte on the socket only wakes the other side, and the
// socket's end is the end of the call.
//
// The Python client compiles this folder too, without the C++ library.

#include <sched.h>
#include <sys/socket.h>

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace reflexd::shared_memory {

// Its first byte tells it from HTTP/2, and its last is the layout's version.
inline constexpr uint64_t kGreeting = 0x01'4d'48'53'58'4c'46'52;  // "RFLXSHM"
inline constexpr char kFirstByte = 'R';
inline constexpr char kWelcome = 'W';

inline constexpr uint32_t kMinCapacity = uint32_t{4} << 10;
inline constexpr uint32_t kMaxCapacity = uint32_t{16} << 20;
inline constexpr uint32_t kMaxAuthorizationBytes = 8192;

struct Hello {
  uint64_t greeting = kGreeting;
  uint32_t capacity = 0;  // Of each mailbox: a multiple of kMinCapacity.
  uint32_t authorization_bytes = 0;
  // Makes it as long as HTTP/2's preface, for which other servers wait.
  uint64_t unused = 0;
};

// Says which message a mailbox holds. A reply has its request's number.
struct Label {
  static constexpr uint32_t kBeingWritten = 0;
  // In `bytes`: the request did not run, since its reply may need the capacity
  // that the other bits give.
  static constexpr uint32_t kNeedsRoom = uint32_t{1} << 31;

  uint32_t number = kBeingWritten;
  uint32_t bytes = 0;

  bool operator==(const Label& other) const {
    return number == other.number && bytes == other.bytes;
  }
};

// The latest message in one direction, which replaces any before it. The other
// side may write anything here at any time, so a reader checks only its copy.
struct Mailbox {
  static constexpr size_t kCacheLine = 64;
  static constexpr size_t kMessageOffset = kCacheLine + 16;

  static size_t BytesFor(uint32_t capacity) {
    return sizeof(Mailbox) + capacity;
  }

  // A small message shares the label's cache line, which saves a transfer.
  char* message() { return reinterpret_cast<char*>(this) + kMessageOffset; }

  // Announces the message. Returns whether the reader was asleep and is woken.
  bool Publish(Label written, int socket) {
    writer_cpu.store(sched_getcpu(), std::memory_order_relaxed);
    label.store(written);
    if (reader_sleeps.load() == 0 || reader_sleeps.exchange(0) == 0)
      return false;
    // If the socket is full, the reader has bytes enough to wake it.
    send(socket, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    return true;
  }

  // Polling would then only keep the writer from running.
  bool WriterSharesThisCpu() const {
    return writer_cpu.load(std::memory_order_relaxed) == sched_getcpu();
  }

  // The reader sets this, and then looks at the label once more.
  alignas(kCacheLine) std::atomic<uint32_t> reader_sleeps;
  alignas(kCacheLine) std::atomic<Label> label;
  std::atomic<int32_t> writer_cpu;
};
static_assert(sizeof(Mailbox) == 2 * Mailbox::kCacheLine);
static_assert(std::atomic<Label>::is_always_lock_free);

// Between two looks of a polling loop.
inline void Relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace reflexd::shared_memory
