#include "fiber.hpp"

#include <algorithm>

// A state is the stack pointer after pushing the registers that a callee must preserve.
#if defined(__x86_64__)
asm(R"(
  .text
  .globl standin_switch
  .hidden standin_switch
standin_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
)");
constexpr int state_words = 8;
constexpr int return_word = 6;
#else
asm(R"(
  .text
  .balign 4
  .globl standin_switch
  .hidden standin_switch
standin_switch:
  stp x29, x30, [sp, -160]!
  stp x19, x20, [sp, 16]; stp x21, x22, [sp, 32]; stp x23, x24, [sp, 48]; stp x25, x26, [sp, 64]
  stp x27, x28, [sp, 80]
  stp d8, d9, [sp, 96]; stp d10, d11, [sp, 112]; stp d12, d13, [sp, 128]; stp d14, d15, [sp, 144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x19, x20, [sp, 16]; ldp x21, x22, [sp, 32]; ldp x23, x24, [sp, 48]; ldp x25, x26, [sp, 64]
  ldp x27, x28, [sp, 80]
  ldp d8, d9, [sp, 96]; ldp d10, d11, [sp, 112]; ldp d12, d13, [sp, 128]; ldp d14, d15, [sp, 144]
  ldp x29, x30, [sp], 160
  ret
)");
constexpr int state_words = 20;
constexpr int return_word = 1;
#endif

void* standin::make_fiber(char* top, void (*start)()) {
  void** state = reinterpret_cast<void**>(top) - state_words;
  std::fill_n(state, state_words, nullptr);
  state[return_word] = reinterpret_cast<void*>(start);
  return static_cast<void*>(state);
}
