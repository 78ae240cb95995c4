// An input of the epilogue that has a value for each column.
#pragma once

#include "epilogue/layer.cuh"
#include "ptx/instructions.cuh"

namespace mircuda {

// A lane holds every 32nd column's bias, and shuffles hand them round. That takes few registers
// while the products run, and no bounds check for each element.
template <class Config, int Columns>
struct BiasInput {
  static constexpr Type kType = Config::bias;

  Layer<Config> layer;
  Word words[Columns / 32];

  __forceinline__ void load(const Tile& tile) {
    if constexpr (kType != none) {
#pragma unroll
      for (int i = 0; i < Columns / 32; ++i) {
        int column = min(tile.b_row + i * 32 + lane_index(), layer.arguments.b.rows - 1);
        words[i] = load_bits<kType>(layer.bias(tile), column);
      }
    }
  }

  // For one of this thread's two columns among the eight from `first` on. A lane is taken
  // modulo 32, so `b_row` changes nothing, but without it eight lanes would live in registers.
  __forceinline__ float at(const Tile& tile, int first, int which) const {
    if constexpr (kType == none) return 0;
    return __shfl_sync(~0u, addend<kType>(&words[first / 32]),
                       tile.b_row + first % 32 + lane_index() % 4 * 2 + which);
  }
};

}  // namespace mircuda
