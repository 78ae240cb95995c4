// Which tiles the clusters of a persistent grid take. A wave is one tile for each cluster along x.
//
// Usually the grid has one round, whose clusters take a tile from every wave. If another kernel
// holds some multiprocessors, the clusters that they would have run start only when others end, and
// double the time. So the grid may have more rounds, along y. The first takes half of the waves,
// the next a quarter, and so on, and the last takes the rest. The GPU starts the later, shorter
// rounds wherever there is room, which evens out the work with no counter to share or reset.
#pragma once

namespace mircuda {

template <int ClusterBlocks>
struct Round {
  static __forceinline__ bool is_first() { return blockIdx.y == 0; }
  static __forceinline__ bool is_last() { return blockIdx.y + 1 == gridDim.y; }

  // This cluster's first place in the order of tiles, and how far apart its places lie.
  static __forceinline__ int first() {
    return (((1 << blockIdx.y) - 1) * gridDim.x + blockIdx.x) / ClusterBlocks;
  }
  static __forceinline__ int step() {
    return gridDim.x / ClusterBlocks << min(blockIdx.y + 1, gridDim.y - 1);
  }
};

}  // namespace mircuda
