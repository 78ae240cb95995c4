// Which rows of the weights a thread decodes.
#pragma once

#include "load/weights.cuh"

namespace mircuda {

// Makes ptxas keep a value, rather than work it out again in each turn of a loop.
__forceinline__ int kept(int value) { return __shfl_sync(~0u, value, lane_index()); }

// wgmma gives a thread two rows that are eight apart, but what it puts there is its own choice. It
// takes two neighbours, so that their scales are one load and their results one store.
//
// In a gated pair, half of each warp takes the same channels of each weight, so that their sums
// meet in a shuffle.
template <class Config>
struct Channels {
  static constexpr int kWeights = WeightList<Config>::kCount;
  static constexpr int kLanesEach = 32 / kWeights;

  static __forceinline__ int weight() { return lane_index() / kLanesEach; }

  // The first of a lane's two, in its weight's part of the tile.
  static __forceinline__ int first(int lane = lane_index()) {
    return threadIdx.x / 32 * (16 / kWeights) + lane % kLanesEach / 4 * 2;
  }

  // The same among the rows of the whole tile.
  static __forceinline__ int row(int lane = lane_index()) {
    return lane / kLanesEach * WeightList<Config>::kRows + first(lane);
  }

  // Which matrix of its weight's stack this lane reads.
  static __forceinline__ int matrix(const ArgumentsFor<Config>& arguments, const Tile& tile) {
    return weight() ? WeightList<Config>{arguments}.matrix(kWeights - 1, tile) : tile.b_matrix;
  }
};

}  // namespace mircuda
