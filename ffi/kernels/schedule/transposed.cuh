// The schedulers of dense products whose weights take wgmma's 64-row side.
#pragma once

#include "schedule/dense.cuh"

namespace mircuda {

// A block has one tile, and the `Split` blocks of a cluster a slice of its K each.
template <int TileM, int TileN, int Split>
struct SliceScheduler {
  static constexpr bool kRagged = false;

  struct Storage {};

  const GemmArguments& arguments;
  unsigned block;
  bool is_done = false;

  static __forceinline__ int rank() { return blockIdx.x % Split; }

  __forceinline__ bool next(Tile& tile) {
    if (is_done) return false;
    tile = tile_of(arguments, block);
    return is_done = true;
  }

  static __forceinline__ Tile tile_of(const GemmArguments& arguments, unsigned block) {
    int index = block / Split;
    int batch = divide(index, arguments.order.per_batch);
    int in_batch = index - batch * arguments.order.per_batch.value;
    int column = divide(in_batch, arguments.order.band_height);
    int row = in_batch - column * arguments.order.band_height.value;
    int b_matrix = matrix_of(arguments.b, batch);
    return {batch,
            matrix_of(arguments.a, batch),
            b_matrix,
            row * TileM,
            column * TileN,
            rank() * arguments.k_blocks / Split,
            (rank() + 1) * arguments.k_blocks / Split};
  }
};

// The dense scheduler on the transposed result. So its bands are of channels, and the blocks of a
// cluster have the same tokens.
template <int TileM, int TileN, int ClusterN>
struct ChannelScheduler : DenseScheduler<TileN, TileM, ClusterN> {
  using Base = DenseScheduler<TileN, TileM, ClusterN>;

  __forceinline__ ChannelScheduler(const GemmArguments& arguments, unsigned) : Base(arguments) {}

  __forceinline__ bool next(Tile& tile) {
    if (!Base::next(tile)) return false;
    int channel = tile.a_row;
    tile.a_row = tile.b_row;
    tile.b_row = channel;
    return true;
  }
};

}  // namespace mircuda
