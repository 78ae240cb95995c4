// The scheduler for a last wave of tiles that would leave multiprocessors idle.
//
// Each tile of that wave has one cluster, its owner, which sums the start of K. The other clusters
// are helpers. They take pieces from the end of K in turn, and leave their sums in a workspace,
// where the owner adds them in a fixed order. Owners stay in step with one another, and so do
// helpers, so both still share their operands in L2.
//
// All this is in the grid's last round. A helper never waits, and comes before every owner there.
// So an owner waits only for clusters that have started, however few of them the GPU runs at once.
#pragma once

#include "schedule/dense.cuh"

namespace mircuda {

// Piece p of the wave's tile t has the number p * tiles + t.
template <int TileM, int TileN, int ClusterM>
struct SplitScheduler : DenseScheduler<TileM, TileN, ClusterM> {
  using Base = DenseScheduler<TileM, TileN, ClusterM>;
  using Base::arguments;
  using Base::Base;
  static constexpr bool kOwnsWholeTiles = false;

  int turn = blockIdx.x / ClusterM;  // a helper's next piece; negative once an owner is done

  // A tile that has moved back from an edge leaves the overlap to its neighbour, which may sum in
  // another order. The launcher moves tiles by whole warps of rows and chunks of columns.
  static __forceinline__ bool owns_rows(const Tile& tile, int row) {
    return row >= ceil_div(tile.a_row, TileM) * TileM;
  }

  static __forceinline__ bool owns_columns(const Tile& tile, int column) {
    return column >= ceil_div(tile.b_row, TileN) * TileN;
  }

  __forceinline__ bool next(Tile& tile) {
    const Split& split = arguments.split;
    int tiles = split.tiles.value, first = arguments.order.tiles - tiles;
    int kept = arguments.k_blocks - split.pieces * split.blocks;
    int cluster = blockIdx.x / ClusterM, place = this->index, k_begin = 0,
        k_end = arguments.k_blocks;
    if (place < first) {
      this->index += Round<ClusterM>::step();
    } else if (!Round<ClusterM>::is_last()) {
      return false;
    } else if (cluster >= split.helpers) {
      if (turn < 0) return false;
      place = first + cluster - split.helpers;
      k_end = kept;
      turn = -1;
    } else {
      if (turn >= tiles * split.pieces) return false;
      int piece = divide(turn, split.tiles);
      place = first + turn - piece * tiles;
      k_begin = kept + piece * split.blocks;
      k_end = k_begin + split.blocks;
      turn += split.helpers;
    }
    tile = this->tile_at(place);
    tile.k_begin = k_begin;
    tile.k_end = k_end;
    return true;
  }
};

}  // namespace mircuda
