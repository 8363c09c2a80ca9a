#include "tests/cuda/stand_in/fiber.h"

#include <sys/mman.h>
#include <unistd.h>

#include "backends/base/sanitizers.h"
#include "tests/cuda/stand_in/machine.h"

#ifdef SHARDGRAD_ASAN
#include <sanitizer/common_interface_defs.h>
#endif

#if defined(__x86_64__)
// swapcontext makes a system call, which would be most of the cost of a barrier.
extern "C" void stand_in_swap_stacks(void** save, void* load);
asm(R"(
  .pushsection .text
  .globl stand_in_swap_stacks
  .hidden stand_in_swap_stacks
  .type stand_in_swap_stacks, @function
stand_in_swap_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");
#endif

namespace stand_in {
namespace {

constexpr size_t kStackBytes = size_t{256} << 10;

[[maybe_unused]] Fiber* leaving = nullptr;
Fiber* arriving = nullptr;

}  // namespace

Fiber::Fiber(void (*entry)()) : entry_(entry) {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  void* mapped = mmap(nullptr, page + kStackBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
  require(mapped != MAP_FAILED && mprotect(mapped, page, PROT_NONE) == 0, "no room for a stack");
  std::byte* stack = static_cast<std::byte*>(mapped) + page;
  stack_ = stack;
  // The tops are staggered, or they would all compete for the same few cache lines.
  static size_t made = 0;
  stack_bytes_ = kStackBytes - made++ % 64 * 64;
#if defined(__x86_64__)
  // Six registers, `start` to return to, and a null address that it seems to be called from.
  void** frame = reinterpret_cast<void**>(stack + stack_bytes_) - 8;
  frame[6] = reinterpret_cast<void*>(&start);
  stack_pointer_ = static_cast<void*>(frame);
#else
  getcontext(&context_);
  context_.uc_stack.ss_sp = stack;
  context_.uc_stack.ss_size = stack_bytes_;
  makecontext(&context_, &start, 0);
#endif
}

void Fiber::start() {
  arriving->arrive();
  arriving->entry_();
}

void Fiber::arrive() {
#ifdef SHARDGRAD_ASAN
  __sanitizer_finish_switch_fiber(sanitizer_state_, &leaving->stack_, &leaving->stack_bytes_);
#endif
}

void Fiber::switch_to(Fiber& next) {
  leaving = this;
  arriving = &next;
#ifdef SHARDGRAD_ASAN
  __sanitizer_start_switch_fiber(&sanitizer_state_, next.stack_, next.stack_bytes_);
#endif
#if defined(__x86_64__)
  stand_in_swap_stacks(&stack_pointer_, next.stack_pointer_);
#else
  swapcontext(&context_, &next.context_);
#endif
  arrive();
}

}  // namespace stand_in
