// The scheduler of dense products.
#pragma once

#include "schedule/rounds.cuh"
#include "schedule/tile.cuh"

namespace mircuda {

// Each cluster takes every n-th group of ClusterM tiles, one below another. Groups are ordered in
// bands, so that those in flight form a near-square patch of the result and find their operands in
// L2. Odd bands run backwards, to start on the columns that the last band left there.
//
// Every warp of a block runs a scheduler of its own, and they agree without talking. TMA is slow to
// fill rows past an edge with zeros, so a tile that would overhang moves back. It then overlaps its
// neighbour, and both store the same bits.
template <int TileM, int TileN, int ClusterM>
struct DenseScheduler {
  static constexpr bool kOwnsWholeTiles = true;
  static constexpr bool kRagged = false;
  static constexpr bool kEmptySums = false;
  static constexpr bool kWindows = false;

  struct Storage {};

  const GemmArguments& arguments;
  int index = Round<ClusterM>::first();

  explicit __forceinline__ DenseScheduler(const GemmArguments& arguments) : arguments(arguments) {}
  __forceinline__ DenseScheduler(const GemmArguments& arguments, Storage&, Readers)
      : arguments(arguments) {}

  static __forceinline__ int cluster_row() { return blockIdx.x % ClusterM; }

  static __forceinline__ bool owns_rows(const Tile&, int) { return true; }
  static __forceinline__ bool owns_columns(const Tile&, int) { return true; }

  __forceinline__ bool next(Tile& tile) {
    if (index >= arguments.order.tiles) return false;
    tile = tile_at(index);
    index += Round<ClusterM>::step();
    return true;
  }

  __forceinline__ Tile tile_at(int place) const {
    const TileOrder& order = arguments.order;
    int batch = divide(place, order.per_batch);
    int in_batch = place - batch * order.per_batch.value;
    int band = divide(in_batch, order.per_band);
    int in_band = in_batch - band * order.per_band.value;
    Divisor height = band < order.full_bands ? order.band_height : order.last_band_height;
    int column = divide(in_band, height);
    int row = band * order.band_height.value + in_band - column * height.value;
    if (band % 2) column = order.columns - 1 - column;
    return {batch,
            matrix_of(arguments.a, batch),
            matrix_of(arguments.b, batch),
            min((row * ClusterM + cluster_row()) * TileM, order.last_row),
            min(column * TileN, order.last_column),
            0,
            arguments.k_blocks,
            arguments.a.rows,
            true};
  }
};

}  // namespace mircuda
