#include "tests/cuda/emulator/grid.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <deque>
#include <vector>

#include "absl/strings/str_format.h"
#include "core/cuda/kernel_args.h"
#include "tests/cuda/emulator/address_space.h"
#include "tests/cuda/emulator/fiber.h"
#include "tests/cuda/emulator/simt.h"

namespace reflexd::emulator {
namespace {

using cuda::kWarpSize;

constexpr int kAtomicWriter = -1;

enum class State { kReady, kAtShuffle, kAtBarrier, kDone };

struct Thread {
  Fiber* fiber = nullptr;
  State state = State::kReady;
  int line = 0;  // Of the source, where it waits.
  int mask = 0;
  float offered = 0;
  float received = 0;
};

class Grid;
thread_local Grid* running = nullptr;

class Grid {
 public:
  Grid(const GridShape& shape, absl::FunctionRef<void()> kernel)
      : shape_(shape), kernel_(kernel), threads_(shape.threads) {
    static std::atomic<uint32_t> launches = 0;
    now_.launch = ++launches;
    thread_local std::deque<Fiber> fibers;
    while (fibers.size() < threads_.size()) {
      fibers.emplace_back([] { running->RunThread(); });
    }
    for (size_t i = 0; i < threads_.size(); ++i) threads_[i].fiber = &fibers[i];
  }

  GridResult Run() {
    running = this;
    for (int i = 0; i < shape_.blocks && result_.status.ok(); ++i) {
      now_.block = InOrder(i, shape_.blocks);
      shared_ = NewRegion(Space::kShared, std::max(shape_.shared_bytes, 1));
      RunBlock();
      DeleteRegion(shared_);
    }
    running = nullptr;
    return result_;
  }

  const Stamp& now() const { return now_; }
  const GridShape& shape() const { return shape_; }
  void* shared() const { return shared_; }

  float Wait(State state, int line, int mask = 0, float offered = 0) {
    Thread& thread = threads_[now_.thread];
    thread = {thread.fiber, state, line, mask, offered};
    thread.fiber->Yield();
    return thread.received;
  }

  void* Touch(const void* address, int bytes, int alignment, Access access) {
    const Place place = Locate(address, bytes);
    if (place.region == nullptr) {
      return Fault(IsDeviceAddress(address) ? "an access is out of bounds"
                                            : "an access is to a host address");
    }
    if ((place.offset & (alignment - 1)) != 0) {
      return Fault("an access is misaligned");
    }
    const Space space = place.region->space;
    const bool writes = access == Access::kStore || access == Access::kAtomic;
    if (access == Access::kLoadConstant && space != Space::kDevice) {
      return Fault("a constant is not in device memory");
    }
    if (access == Access::kLoadConstant && bytes == sizeof(float)) {
      ++result_.weights_loaded;
    }
    if (space == Space::kMapped) {
      (writes ? result_.mapped_bytes_written : result_.mapped_bytes_read) +=
          bytes;
    }
    // Neighbouring threads may share a word of narrower values.
    if (bytes < 4) return place.data();

    Stamp& last = place.region->stamps[place.offset / 4];
    const int self = access == Access::kAtomic ? kAtomicWriter : now_.thread;
    if (last.launch != now_.launch) {
      if (space == Space::kShared && access != Access::kStore) {
        return Fault("shared memory is read before it is written");
      }
    } else if (last.block != now_.block) {
      if (self != kAtomicWriter || last.thread != kAtomicWriter)
        return Fault("a race with another block");
    } else if (last.interval == now_.interval && last.thread != self) {
      return Fault("a race with another thread; a barrier is missing");
    }
    if (writes) last = {now_.launch, now_.block, now_.interval, self};
    return place.data();
  }

 private:
  int InOrder(int i, int count) const {
    return shape_.backwards ? count - 1 - i : i;
  }

  void RunThread() {
    kernel_();
    threads_[now_.thread].state = State::kDone;
  }

  void RunBlock() {
    for (Thread& thread : threads_) thread.state = State::kReady;
    const int warps = shape_.threads / kWarpSize;
    for (now_.interval = 0;; ++now_.interval) {
      for (int i = 0; i < warps; ++i) RunWarp(InOrder(i, warps) * kWarpSize);
      if (Release(0, shape_.threads, State::kAtBarrier) == 0) return;
    }
  }

  // Until each lane is at a barrier or done.
  void RunWarp(int first) {
    do {
      for (int i = 0; i < kWarpSize; ++i) {
        now_.thread = first + InOrder(i, kWarpSize);
        Thread& thread = threads_[now_.thread];
        if (thread.state == State::kReady) thread.fiber->Resume();
      }
      for (int lane = 0; lane < kWarpSize; ++lane) {
        Thread& thread = threads_[first + lane];
        thread.received =
            threads_[first + (lane ^ thread.mask) % kWarpSize].offered;
      }
    } while (Release(first, kWarpSize, State::kAtShuffle) > 0);
  }

  // Lets those of a group go on that wait in `state`, and counts them.
  int Release(int first, int count, State state) {
    int released = 0;
    int together = 0;
    for (int i = first; i < first + count; ++i) {
      if (threads_[i].state != state) continue;
      threads_[i].state = State::kReady;
      ++released;
      together += threads_[i].line == threads_[first].line ? 1 : 0;
    }
    if (released > 0 && together < count) {
      Fault(state == State::kAtBarrier
                ? "only some threads of the block reach a barrier"
                : "only some lanes of the warp reach a shuffle");
    }
    return released;
  }

  [[gnu::noinline]] void* Fault(const char* what) {
    if (result_.status.ok()) {
      result_.status = absl::InternalError(absl::StrFormat(
          "%s (block %d, thread %d)", what, now_.block, now_.thread));
    }
    std::memset(harmless_, 0, sizeof(harmless_));
    return harmless_;
  }

  const GridShape shape_;
  const absl::FunctionRef<void()> kernel_;
  std::vector<Thread> threads_;
  Stamp now_{};
  void* shared_ = nullptr;
  GridResult result_;
  alignas(16) char harmless_[sizeof(cuda::Instruction)] = {};
};

}  // namespace

GridResult RunGrid(const GridShape& shape, absl::FunctionRef<void()> kernel) {
  return Grid(shape, kernel).Run();
}

void* Touch(const void* address, int bytes, int alignment, Access access) {
  return running->Touch(address, bytes, alignment, access);
}

}  // namespace reflexd::emulator

namespace reflexd::cuda {

using emulator::running;

int ThreadIndex() { return running->now().thread; }
int ThreadCount() { return running->shape().threads; }
int BlockCount() { return running->shape().blocks; }
int BlockIndex() { return static_cast<int>(running->now().block); }
void* SharedMemory() { return running->shared(); }
void Barrier(int line) { running->Wait(emulator::State::kAtBarrier, line); }

float ShuffleXor(float value, int mask, int line) {
  return running->Wait(emulator::State::kAtShuffle, line, mask, value);
}

}  // namespace reflexd::cuda
