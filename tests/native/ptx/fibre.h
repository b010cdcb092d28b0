// Stacks that take turns on one x86-64 thread. ucontext would make a system call at every switch.
#pragma once

#include <sys/mman.h>

#include <cstdlib>

namespace ptx {

// Saves the running context in `*from`, and continues `to`.
__attribute__((naked, noipa)) inline void switch_context(void** /*from*/, void* /*to*/) {
  asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
      "mov %rsp, (%rdi); mov %rsi, %rsp;"
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

// Returns the top of a stack that lasts as long as the process, with a guard below it.
inline void** new_stack() {
  constexpr size_t kSize = 2 << 20, kGuard = 1 << 20;
  void* bottom = mmap(nullptr, kSize, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (bottom == MAP_FAILED || mprotect(bottom, kGuard, PROT_NONE) != 0) abort();
  return static_cast<void**>(bottom) + kSize / sizeof(void*);
}

// A context that begins at `entry`, which must not return.
inline void* new_context(void** top, void (*entry)()) {
  top[-1] = nullptr;  // its return address, which also aligns the stack as a call does
  top[-2] = reinterpret_cast<void*>(entry);
  return top - 8;  // room for the six saved registers
}

}  // namespace ptx
