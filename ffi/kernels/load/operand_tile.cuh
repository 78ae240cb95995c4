// How an operand lies in a stage of shared memory.
#pragma once

#include "ptx/wgmma.cuh"

namespace mircuda {

// How many values of K a stage holds.
template <class Config>
constexpr int kDepthOf = kStageBits / bits_of(Config::b);

// `Rows` rows of one operand, `Depth` values long, as TMA writes them and wgmma reads them.
//
// A K-major tile is one box of `Rows` lines. Otherwise the tile is cut into panels of 64 rows, and
// each of a panel's 64 lines holds one value of K. The last panel is whole even if wgmma reads only
// part of it.
template <Type T, int Rows, int Depth, bool KMajor>
struct alignas(1024) OperandTile {
  static constexpr Type kType = T;
  static constexpr int kRows = Rows;
  static constexpr bool kKMajor = KMajor;
  static constexpr int kRowBytes = Depth * bits_of(T) / 8;
  static constexpr int kSteps = kRowBytes / 32;  // of wgmma
  static constexpr int kPanelBytes = 64 * kRowBytes;
  static_assert(kRowBytes == 128, "the descriptor and the maps have no other swizzle");
  static_assert(Rows % (KMajor ? 8 : 16) == 0);
  static constexpr int kPanels = KMajor ? 1 : ceil_div(Rows, 64);

  Byte bytes[(KMajor ? Rows : kPanels * 64) * kRowBytes];

  static __forceinline__ Corner corner(int row, int k_block, int matrix) {
    return KMajor ? Corner{k_block * Depth, row, matrix} : Corner{row, k_block * Depth, matrix};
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

  // The tile is cut into `Shares`. This loads one: with `Multicast`, for all of `blocks`.
  template <int Shares, bool Multicast = (Shares > 1)>
  __forceinline__ void load_share(const TensorMap& map, Corner corner, Barrier& barrier,
                                  Reuse reuse, int share = 0, int blocks = 0) {
    constexpr int kLines = (KMajor ? Rows : 64) / Shares;
    static_assert(kLines % 8 == 0, "a share must hold whole swizzle patterns");
    int line = share * kLines;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      Byte* target = bytes + panel * kPanelBytes + line * kRowBytes;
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
    return kLayout | (shared_address(bytes + row * kRowBytes) & 0x3ffff) >> 4;
  }

  // What moves a descriptor on by one step, and to the same tile of the next stage.
  static constexpr int kStepOffset = (KMajor ? 32 : 16 * kRowBytes) / 16;
  static constexpr int kStageOffset = sizeof(bytes) / 16;
};

// Adds to a descriptor's address. It never carries, so one 32-bit addition does.
__forceinline__ Descriptor advanced(Descriptor descriptor, Word offset) {
  return descriptor & 0xffffffff00000000 | Word(descriptor) + offset;
}

// The shuffle makes the compiler keep a descriptor, rather than work it out again inside the loop.
__forceinline__ Descriptor settled(Descriptor descriptor) {
  return descriptor & 0xffffffff00000000 | __shfl_sync(~0u, Word(descriptor), 0);
}

}  // namespace mircuda
