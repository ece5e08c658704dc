// Switching between stacks, on x86-64 and aarch64. swapcontext would make a system call each time.
#pragma once

#include <cstddef>

// Saves the callee-saved registers on this stack, stores its pointer in `save`, and resumes `next`.
extern "C" void emulator_switch_stack(void** save, void* next);

#if defined(__x86_64__)
asm(R"(
  .pushsection .text
  .globl emulator_switch_stack
  .hidden emulator_switch_stack
emulator_switch_stack:
  .irp register, rbx, rbp, r12, r13, r14, r15
  push %\register
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp register, r15, r14, r13, r12, rbp, rbx
  pop %\register
  .endr
  ret
  .popsection
)");
// Six registers, the entry point, and where its return address would be.
constexpr size_t kFrameWords = 8, kEntryWord = 6;
#elif defined(__aarch64__)
asm(R"(
  .pushsection .text
  .balign 4
  .globl emulator_switch_stack
  .hidden emulator_switch_stack
  .macro emulator_frame operation
  \operation x29, x30, [sp, 0]
  \operation x19, x20, [sp, 16]
  \operation x21, x22, [sp, 32]
  \operation x23, x24, [sp, 48]
  \operation x25, x26, [sp, 64]
  \operation x27, x28, [sp, 80]
  \operation d8, d9, [sp, 96]
  \operation d10, d11, [sp, 112]
  \operation d12, d13, [sp, 128]
  \operation d14, d15, [sp, 144]
  .endm
emulator_switch_stack:
  sub sp, sp, 160
  emulator_frame stp
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  emulator_frame ldp
  add sp, sp, 160
  ret
  .popsection
)");
// The entry point takes the place of the link register.
constexpr size_t kFrameWords = 20, kEntryWord = 1;
#else
#error "The emulator runs on x86-64 and aarch64."
#endif

// A stack pointer that starts `entry` when it is resumed. `top` is 16-byte aligned.
inline void* StartingFrame(char* top, void (*entry)()) {
  void** frame = reinterpret_cast<void**>(top) - kFrameWords;
  for (size_t i = 0; i < kFrameWords; i++) frame[i] = nullptr;
  frame[kEntryWord] = reinterpret_cast<void*>(entry);
  return frame;
}
