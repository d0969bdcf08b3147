#include "tests/cuda/emulator/fiber.h"

#include <sys/mman.h>

#include <cstdlib>

#include "absl/base/attributes.h"
#include "absl/base/config.h"

#ifdef ABSL_HAVE_ADDRESS_SANITIZER
#include <sanitizer/asan_interface.h>
#include <sanitizer/common_interface_defs.h>
#endif

// ThreadSanitizer is not told of fibers, and rightly sees one host thread. The
// functions that stay on a fiber's stack between bodies are hidden from it, so
// that its own stack of calls comes out even.

#if defined(__x86_64__)
// swapcontext makes a system call, which is most of an emulated thread's cost.
extern "C" void ReflexdSwitchStack(void** save, void* load);
asm(R"(
  .pushsection .text
  .type ReflexdSwitchStack, @function
ReflexdSwitchStack:
  .irp name, rbp, rbx, r12, r13, r14, r15
  push %\name
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp name, r15, r14, r13, r12, rbx, rbp
  pop %\name
  .endr
  ret
  .popsection
)");
#endif

namespace reflexd::emulator {
namespace {

// Not a multiple of the cache's stride, or all the stacks' tops would collide.
constexpr size_t kStackBytes = size_t{132} * 1024;

thread_local Fiber* resumed = nullptr;

}  // namespace

Fiber::Fiber(void (*body)())
    : body_(body),
      stack_(mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
  if (stack_ == MAP_FAILED) std::abort();
  inside_.stack = stack_;
  inside_.stack_bytes = kStackBytes;
#if defined(__x86_64__)
  // From the top: Main's return address, Main itself, six saved registers.
  void** top = static_cast<void**>(stack_) + kStackBytes / sizeof(void*);
  top[-2] = reinterpret_cast<void*>(&Main);
  inside_.stack_pointer = top - 8;
#else
  getcontext(&inside_.registers);
  inside_.registers.uc_stack = {.ss_sp = stack_, .ss_size = kStackBytes};
  makecontext(&inside_.registers, &Main, 0);
#endif
}

Fiber::~Fiber() {
#ifdef ABSL_HAVE_ADDRESS_SANITIZER
  __asan_unpoison_memory_region(stack_, kStackBytes);
#endif
  munmap(stack_, kStackBytes);
}

void Fiber::Resume() {
  resumed = this;
  Switch(outside_, inside_);
}

ABSL_ATTRIBUTE_NO_SANITIZE_THREAD void Fiber::Yield() {
  Switch(inside_, outside_);
}

ABSL_ATTRIBUTE_NO_SANITIZE_THREAD void Fiber::Main() {
  Fiber& fiber = *resumed;
#ifdef ABSL_HAVE_ADDRESS_SANITIZER
  __sanitizer_finish_switch_fiber(nullptr, &fiber.outside_.stack,
                                  &fiber.outside_.stack_bytes);
#endif
  while (true) {
    fiber.body_();
    fiber.Yield();
  }
}

ABSL_ATTRIBUTE_NO_SANITIZE_THREAD void Fiber::Switch(Context& from,
                                                     Context& to) {
#ifdef ABSL_HAVE_ADDRESS_SANITIZER
  void* fake_stack = nullptr;
  __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_bytes);
#endif
#if defined(__x86_64__)
  ReflexdSwitchStack(&from.stack_pointer, to.stack_pointer);
#else
  swapcontext(&from.registers, &to.registers);
#endif
#ifdef ABSL_HAVE_ADDRESS_SANITIZER
  __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
#endif
}

}  // namespace reflexd::emulator
