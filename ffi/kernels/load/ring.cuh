// The ring of shared-memory stages between the warps that load and the warps that multiply.
#pragma once

#include "ptx/instructions.cuh"

namespace mircuda {

template <int Stages>
struct Barriers {
  Barrier full[Stages];
  Barrier empty[Stages];

  // Called by a whole warp.
  __forceinline__ void init(int fillers, int emptiers) {
    static_assert(Stages >= 2 && Stages <= 32);
    if (lane_index() < Stages) {
      full[lane_index()].init(fillers);
      empty[lane_index()].init(emptiers);
    }
  }
};

// One warp's position in the ring. The `Blocks` blocks of a cluster fill one another's stages, so
// a stage is empty only once all of them have read it.
//
// One lane releases a stage for its warp, unless `EveryLane` reads scales there: compute-sanitizer
// follows a lane's reads only to that lane's own arrival.
template <int Stages, int Blocks = 1, bool EveryLane = false>
struct Ring {
  // On each empty barrier, from the same warp of all the blocks.
  static constexpr int kArrivals = Blocks + EveryLane * 31;

  Barriers<Stages>& barriers;
  int stage = 0;
  Word phase = 0;

  __forceinline__ void advance() {
    if (++stage == Stages) {
      stage = 0;
      phase ^= 1;
    }
  }

  __forceinline__ int previous() const { return (stage ? stage : Stages) - 1; }

  __forceinline__ Barrier& full() { return barriers.full[stage]; }

  __forceinline__ void wait_until_full() { full().wait(phase); }

  // A fresh barrier counts as having finished the phase before its first, so the first lap passes.
  __forceinline__ void wait_until_empty() { barriers.empty[stage].wait(phase ^ 1); }

  // Called by every lane of a warp that has finished reading `read`. If it has not yet used the
  // scales that it read there, it passes a value that depends on the last of them.
  __forceinline__ void release(int read, auto... loaded) {
    if constexpr (EveryLane) {
      // The condition always holds. With no condition on any arrival, ptxas spills registers.
      if (Blocks > 1 || threadIdx.y == 0) barriers.empty[read].arrive(loaded...);
      Word other = (blockIdx.x + 1 + (Blocks > 2 ? lane_index() : 0)) % Blocks;
      if (Blocks > 1 && lane_index() < Blocks - 1) barriers.empty[read].arrive_in_block(other);
    } else if constexpr (Blocks == 1) {
      if (lane_index() == 0) barriers.empty[read].arrive();
    } else {
      if (lane_index() < Blocks) barriers.empty[read].arrive_in_block(lane_index());
    }
  }

  // Keeps the block alive until no other block can still signal its barriers.
  __forceinline__ void drain() {
    for (int i = 0; i < Stages; ++i, advance()) wait_until_empty();
  }
};

}  // namespace mircuda
