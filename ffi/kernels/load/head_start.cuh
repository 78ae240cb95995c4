// Puts DRAM to work in a kernel's first microsecond, while TMA is still fetching its maps.
//
// A prefetch changes nothing that a program can see, so these even run before the previous kernel
// has ended. They ask for little: whatever is requested later, instructions too, queues behind
// them.
#pragma once

#include "load/weights.cuh"
#include "ptx/instructions.cuh"

namespace mircuda {

// The blocks that work on a product, unless it shares its launch; see side_by_side.cuh.
struct WholeGrid {
  __forceinline__ unsigned block() const { return blockIdx.x; }
  __forceinline__ unsigned blocks() const { return gridDim.x; }
};

// Each of the grid's threads takes a line of each small array, which every block will wait for.
template <class Grid = WholeGrid>
__forceinline__ void prefetch_small_arrays(const HeadStart& head_start, Grid grid = {}) {
  unsigned byte = (threadIdx.x * grid.blocks() + grid.block()) * 128;
#pragma unroll
  for (const ByteRange& range : head_start.small_arrays) {
    if (byte < range.size) prefetch_to_l2(range.data + byte);
  }
}

// The first blocks of K of a weight's tile, by the block's first `Threads` threads.
template <class BTile, int Threads>
__forceinline__ void prefetch_first_blocks(const HeadStart& head_start, int matrix, int row,
                                           int k_begin, int k_end) {
  // A K-major tile has a line for each row. Otherwise each block has 64 lines, of 2-byte elements.
  constexpr int kAcross = BTile::kKMajor ? kMostHeadStartBlocks : BTile::kPanels;
  int blocks = min(head_start.blocks, k_end - k_begin);
  int first_line = BTile::kKMajor ? row : k_begin * 64;
  int lines = min(BTile::kKMajor ? BTile::kRows : blocks * 64, head_start.lines - first_line);
  int across = threadIdx.x % kAcross;
  long long byte = (BTile::kKMajor ? 1ll * k_begin : row / 64) * 128 + across * 128;
  if (byte >= head_start.pitch || (BTile::kKMajor && across >= blocks)) return;
  const Byte* corner =
      head_start.b + (1ll * matrix * head_start.lines + first_line) * head_start.pitch + byte;
#pragma unroll 2
  for (int line = threadIdx.x / kAcross; line < lines; line += Threads / kAcross) {
    prefetch_to_l2(corner + line * head_start.pitch);
  }
}

}  // namespace mircuda
