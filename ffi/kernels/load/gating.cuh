// A gated layer multiplies the same tokens by two weights. The gate's rows fill the first half of
// a tile of operand b and the up projection's the second, each with its own scales.
#pragma once

#include "load/head_start.cuh"
#include "mainloop/scaling.cuh"

namespace mircuda {

// One weight's part of a tile; all of it if the product is not gated.
template <class Config>
using WeightPart = OperandTile<Config::b, Config::tile_n / (1 + Config::gated), Config::b_k_major>;

template <class Config, class Whole>
__forceinline__ WeightPart<Config>& weight_part(Whole& tile, int index) {
  return reinterpret_cast<WeightPart<Config>*>(&tile)[index];
}

// Which matrix of its stack the up projection is.
template <class Config>
__forceinline__ int up_matrix(const ArgumentsFor<Config>& arguments, int batch) {
  if constexpr (Config::gated) {
    return matrix_of(arguments.up, Config::batched ? batch : 0);
  } else {
    return 0;
  }
}

// The first blocks of K of each weight's part of a tile.
template <class Config, int Threads>
__forceinline__ void prefetch_weights(const ArgumentsFor<Config>& arguments, int matrix, int row,
                                      const Tile& tile) {
  using Part = WeightPart<Config>;
  prefetch_first_blocks<Part, Threads>(arguments.head_start, matrix, row, tile.k_begin, tile.k_end);
  if constexpr (Config::gated) {
    prefetch_small_arrays(arguments.up_head_start);
    int up = Config::batched ? min(tile.batch, arguments.up.matrices - 1) : 0;
    prefetch_first_blocks<Part, Threads>(arguments.up_head_start, up, row, tile.k_begin,
                                         tile.k_end);
  }
}

// The second half of the quads streams the up projection's scales, which lie as the gate's do.
template <int Columns, RowScales Route, bool Batched>
struct GatedBlockScaled : BlockScaled<Columns, Route, 2> {
  using Base = BlockScaled<Columns, Route, 2>;
  static constexpr int kHalf = Base::kRuns / 2;

  const OperandView& up;

  explicit __forceinline__ GatedBlockScaled(const FusedArguments& arguments)
      : Base{arguments.a, arguments.b}, up(arguments.up) {}

  static __forceinline__ bool is_up() { return lane_index() / 4 >= kHalf; }

  __forceinline__ void start(const Tile& tile) {
    Base::Rows::start(tile);
    int row = tile.b_row + lane_index() / 4 % kHalf * Base::kRun;
    this->runs.offset = scale_offset(
        this->b, is_up() ? matrix_of(up, Batched ? tile.batch : 0) : tile.b_matrix, row);
    fetch_runs(tile.k_begin, tile);
  }

  __forceinline__ void fetch(int k, const Tile& tile) {
    Base::Rows::fetch(k, tile);
    fetch_runs(k, tile);
  }

  __forceinline__ void fetch_runs(int k, const Tile& tile) {
    ScaleView scales = this->b.scales;
    if (is_up()) scales.data = up.scales.data;
    this->runs.fetch(scales, k, tile);
  }
};

}  // namespace mircuda
