// A thread's own copies to shared memory, which it awaits in groups and in order.
#pragma once

#include "ptx/instructions.cuh"

namespace mircuda {

template <bool ThroughL1>
__forceinline__ void copy_vector_if(bool condition, uint4* target, const uint4* source) {
#define MIRCUDA_COPY(CACHE)                                               \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p cp.async." CACHE \
               ".shared.global [%1], [%2], 16; }" ::"r"(int(condition)),  \
               "r"(shared_address(target)), "l"(source)                   \
               : "memory")
  if constexpr (ThroughL1) {
    MIRCUDA_COPY("ca");
  } else {
    MIRCUDA_COPY("cg");
  }
#undef MIRCUDA_COPY
}

// Copies 16 bytes of a line that later copies go on with; or reads nothing and writes zeros. With a
// size of 0 or 16 in place of that condition, it would be several instructions.
__forceinline__ void copy_or_clear(Word target, const Byte* source, bool clears, bool runs = true) {
  asm volatile(
      "{ .reg .pred clears, runs; setp.ne.b32 clears, %2, 0; setp.ne.b32 runs, %3, 0;"
      "  @runs cp.async.cg.shared.global.L2::256B [%0], [%1], 16, clears; }" ::"r"(target),
      "l"(source), "r"(int(clears)), "r"(int(runs))
      : "memory");
}

__forceinline__ void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int Latest>
__forceinline__ void wait_for_all_groups_but() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Latest) : "memory");
}

}  // namespace mircuda
