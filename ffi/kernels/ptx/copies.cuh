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

// Copies 16 bytes of a line that later copies go on with; or reads nothing and writes zeros.
__forceinline__ void copy_or_clear(Word target, const Byte* source, bool clears) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(clears ? 0 : 16)
               : "memory");
}

__forceinline__ void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int Latest>
__forceinline__ void wait_for_all_groups_but() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Latest) : "memory");
}

}  // namespace mircuda
