#pragma once

#include <ucontext.h>

#include <cstddef>

namespace reflexd::emulator {

// A stack of its own for one emulated thread. It belongs to the host thread
// that made it, and is never moved.
class Fiber {
 public:
  // `body` runs at the first Resume, and again at the Resume after it returns.
  explicit Fiber(void (*body)());
  ~Fiber();
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  // Runs the fiber until it calls Yield or its body returns.
  void Resume();
  void Yield();

 private:
  // Where a stack was left.
  struct Context {
#if defined(__x86_64__)
    void* stack_pointer = nullptr;
#else
    ucontext_t registers;
#endif
    // For AddressSanitizer.
    const void* stack = nullptr;
    size_t stack_bytes = 0;
  };

  [[noreturn]] static void Main();
  static void Switch(Context& from, Context& to);

  void (*const body_)();
  void* const stack_;
  Context inside_;
  Context outside_;
};

}  // namespace reflexd::emulator
