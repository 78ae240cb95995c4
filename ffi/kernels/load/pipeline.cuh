// The ring of shared-memory stages between the warps that load and the warps that multiply.
#pragma once

#include "ptx/wgmma.cuh"

namespace mircuda {

// A stage holds 128 bytes of the contraction for every row: four wgmma steps.
constexpr int kBlockBytes = 128;
constexpr int kSteps = 4;

// `Rows` rows of one operand in one stage, as TMA writes them and wgmma reads them.
//
// A K-major tile is one box of `Rows` lines. Otherwise the tile is cut into panels of 64 rows, and
// each of a panel's 64 lines holds one value of K.
template <Type T, int Rows, bool KMajor>
struct alignas(1024) OperandTile {
  static constexpr Type kType = T;
  static constexpr int kRows = Rows;
  static constexpr bool kKMajor = KMajor;
  static constexpr int kDepth = kBlockBytes / size_of(T);
  static constexpr int kPanelBytes = 64 * kBlockBytes;
  static_assert(Rows % (KMajor ? 8 : 64) == 0);

  Byte bytes[Rows * kBlockBytes];

  static __forceinline__ Corner corner(int row, int k_block, int matrix) {
    return KMajor ? Corner{k_block * kDepth, row, matrix} : Corner{row, k_block * kDepth, matrix};
  }

  // The same for a contraction over a group's `tokens`, which may start and end anywhere.
  //
  // In this map, "matrix" i is the window of 64 tokens from token i on. The block that is not full
  // comes first and starts before its window, where TMA reads zeros. Masking instead would let
  // another group's NaN through.
  static __forceinline__ Corner window_corner(int row, int k_block, Span tokens) {
    int first = k_block * 64 - (tokens.begin - tokens.end & 63);
    return {row, min(first, 0), tokens.begin + max(first, 0)};
  }

  __forceinline__ void load(const TensorMap& map, int row, int k_block, int matrix,
                            Barrier& barrier, Reuse reuse) {
    load_share<1>(map, corner(row, k_block, matrix), barrier, reuse);
  }

  // The tile is cut into `Shares`. This loads one: with `Multicast`, for all of `blocks`.
  template <int Shares, bool Multicast = (Shares > 1)>
  __forceinline__ void load_share(const TensorMap& map, Corner corner, Barrier& barrier,
                                  Reuse reuse, int share = 0, int blocks = 0) {
    constexpr int kLines = (KMajor ? Rows : 64) / Shares;
    static_assert(kLines % 8 == 0, "a share must hold whole swizzle patterns");
    int line = share * kLines;
#pragma unroll
    for (int panel = 0; panel < (KMajor ? 1 : Rows / 64); ++panel) {
      Byte* target = bytes + panel * kPanelBytes + line * kBlockBytes;
      Corner at{corner.inner + panel * 64, corner.outer + line, corner.matrix};
      if constexpr (Multicast) {
        tma_multicast(target, map, at, barrier, blocks);
      } else {
        tma_load(target, map, at, barrier, reuse);
      }
    }
  }

  // For the rows from `row` on. The fields count 16 bytes: the address, the distance between
  // panels, and that between groups of eight lines; the top bits select the 128-byte swizzle.
  __forceinline__ Descriptor descriptor(int row) const {
    constexpr Descriptor kLayout =
        Descriptor(kPanelBytes / 16) << 16 | Descriptor(1024 / 16) << 32 | Descriptor(1) << 62;
    return kLayout | (shared_address(bytes + row * kBlockBytes) & 0x3ffff) >> 4;
  }

  // What moves a descriptor on by one step, and to the same tile of the next stage.
  static constexpr int kStepOffset = (KMajor ? 32 : 16 * kBlockBytes) / 16;
  static constexpr int kStageOffset = Rows * kBlockBytes / 16;
};

// Adds to a descriptor's address. It never carries, so one 32-bit addition does.
__forceinline__ Descriptor advanced(Descriptor descriptor, Word offset) {
  return descriptor & 0xffffffff00000000 | Word(descriptor) + offset;
}

// The shuffle makes the compiler keep a descriptor, rather than work it out again inside the loop.
__forceinline__ Descriptor settled(Descriptor descriptor) {
  return descriptor & 0xffffffff00000000 | __shfl_sync(~0u, Word(descriptor), 0);
}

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

  // Called by every lane of a warp that has finished reading `read`.
  __forceinline__ void release(int read) {
    if constexpr (EveryLane) {
      // The condition always holds. With no condition on any arrival, ptxas spills registers.
      if (Blocks > 1 || threadIdx.y == 0) barriers.empty[read].arrive();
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

// Which matrix of an operand a batch entry reads. An index is clamped, as a dynamic slice's is.
__forceinline__ int matrix_of(const OperandView& operand, int batch) {
  return min(operand.matrix ? max(*operand.matrix, 0) : batch, operand.matrices - 1);
}

}  // namespace mircuda
