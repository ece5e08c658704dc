// Makes the calls that are listed at CALLS, with no operating system, and prints a verdict on each.

#include <stddef.h>
#include <stdint.h>

namespace {

struct Call {
  int (*function)(void* self, void* arguments, int count, void* result);
  void* arguments;
  int64_t count;
  const char* result;
  const char* expected;
  int64_t bytes;
};

struct ParallelEnvironment {
  void* sync_handle;
  int32_t task_count;
};
using Task = int (*)(int index, ParallelEnvironment* environment, void* closure);

constexpr uint16_t kConsole = 0xe9, kPower = 0x8900;
// Scratch is a stack, since kernels free it in reverse order.
char* unused = reinterpret_cast<char*>(SCRATCH);

void Send(uint16_t port, const char* text) {
  for (; *text; text++) asm volatile("outb %0, %1" : : "a"(*text), "Nd"(port));
}

void* Allocate(int, int, uint64_t bytes, int, int) {
  char* start = unused;
  unused += (bytes + 63) / 64 * 64;
  return start;
}

int Free(int, int, void* start) {
  unused = static_cast<char*>(start);
  return 0;
}

int RunAlone(Task task, void* closure, int) {
  ParallelEnvironment environment{nullptr, 1};
  return task(0, &environment, closure);
}

}  // namespace

extern "C" {

auto __TVMBackendAllocWorkspace = Allocate;
auto __TVMBackendFreeWorkspace = Free;
auto __TVMBackendParallelLaunch = RunAlone;
int tvmp_expect_jobs(int64_t) { return 0; }
void TVMFFIErrorSetRaisedFromCStrParts() {}

void* memcpy(void* target, const void* source, size_t bytes) {
  void* next = target;
  asm volatile("rep movsb" : "+D"(next), "+S"(source), "+c"(bytes) : : "memory");
  return target;
}

void* memset(void* target, int value, size_t bytes) {
  void* next = target;
  asm volatile("rep stosb" : "+D"(next), "+c"(bytes) : "a"(value) : "memory");
  return target;
}

// The linker puts this section first.
__attribute__((section(".text.startup"))) void _start() {
  for (auto* call = reinterpret_cast<Call*>(CALLS); call->function; call++) {
    int64_t returned[2] = {};
    bool is_right = call->function(nullptr, call->arguments, call->count, returned) == 0;
    for (int64_t i = 0; i < call->bytes; i++) is_right &= call->result[i] == call->expected[i];
    Send(kConsole, is_right ? "verdict: right\n" : "verdict: WRONG\n");
  }
  Send(kPower, "Shutdown");
  for (;;) asm volatile("hlt");
}
}
