// The Hopper product, for a last wave of tiles that would leave multiprocessors idle.
//
// Each tile of that wave has one cluster, its owner, which sums the start of K. The other clusters
// are helpers. They take pieces from the end of K in turn, and leave their sums in a workspace,
// where the owner adds them in a fixed order. Owners stay in step with one another, and so do
// helpers, so both still share their operands in L2.
//
// A helper never waits, and comes before every owner in the grid. So an owner waits only for
// clusters that have started, however few of them the GPU runs at once.
#pragma once

#include "families/hopper.cuh"

namespace mircuda {

// Piece p of the wave's tile t has the number p * tiles + t.
template <int TileM, int TileN, int ClusterM>
struct SplitScheduler : DenseScheduler<TileM, TileN, ClusterM> {
  using Base = DenseScheduler<TileM, TileN, ClusterM>;
  using Base::arguments;
  using Base::Base;

  int turn = blockIdx.x / ClusterM;  // a helper's next piece; negative once an owner is done

  __forceinline__ bool next(Tile& tile) {
    const Split& split = arguments.split;
    int tiles = split.tiles.value, first = arguments.order.tiles - tiles;
    int kept = arguments.k_blocks - split.pieces * split.blocks;
    int cluster = blockIdx.x / ClusterM, place = this->index, k_begin = 0,
        k_end = arguments.k_blocks;
    if (place < first) {
      this->index += gridDim.x / ClusterM;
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

// Each warp of a helper hands its sums to the same warp of the owner, as the registers hold them.
template <class Config>
struct SplitEpilogue : EpilogueFor<Config, false> {
  using Store = EpilogueFor<Config, false>;
  using Store::arguments;
  using Sum = float[Config::tile_n / 2];
  static_assert(!Config::fused && Config::result != s32);

  // The workspace starts dirty, and clearing it would cost a kernel. So a flag is two signalling
  // NaNs, which no arithmetic gives, and whoever has read one lowers it again.
  static constexpr unsigned long long kRaised = 0xff9e3779'7fb5c0fb;
  static constexpr int kVectors = Config::tile_n / 8;  // of four sums, in each lane
  // How many of them the registers have room to load at once.
  static constexpr int kBatch = kVectors > 16 ? kVectors / 2 : kVectors;

  int piece = blockIdx.x / Config::cluster_m;  // a helper's next

  __forceinline__ SplitEpilogue(const GemmArguments& arguments,
                                typename Store::WarpStorage& storage)
      : Store{arguments, storage} {}

  __forceinline__ void store(Sum& sum, const Tile& tile) {
    const Split& split = arguments.split;
    if (tile.k_begin > 0) {
      send(sum, slot(piece));
      piece += split.helpers;
      return;
    }
    if (tile.k_end < arguments.k_blocks) {
      int owned = blockIdx.x / Config::cluster_m - split.helpers;
#pragma unroll 1
      for (int i = 0; i < split.pieces; ++i) receive(sum, slot(i * split.tiles.value + owned));
    }
    store_own_part(sum, tile);
  }

  __forceinline__ float4* slot(int number) const {
    int block = number * Config::cluster_m + blockIdx.x % Config::cluster_m;
    long long warp = block * (Config::tile_m / 16) + warp_index();
    return reinterpret_cast<float4*>(arguments.split.sums +
                                     warp * (16 * Config::tile_n + kFlagFloats));
  }

  static __forceinline__ unsigned long long* flag(float4* slot) {
    return reinterpret_cast<unsigned long long*>(slot + kVectors * 32);
  }

  static __forceinline__ void send(const Sum& sum, float4* slot) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      slot[i * 32 + lane_index()] = {sum[i * 4], sum[i * 4 + 1], sum[i * 4 + 2], sum[i * 4 + 3]};
    }
    __syncwarp();
    if (lane_index() == 0) store_releasing(flag(slot), kRaised);
  }

  static __forceinline__ void receive(Sum& sum, float4* slot) {
    while (!__all_sync(~0u, load_acquiring(flag(slot)) == kRaised));
    __syncwarp();
    if (lane_index() == 0) *flag(slot) = 0;
#pragma unroll
    for (int first = 0; first < kVectors; first += kBatch) {
      float4 parts[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        parts[i] = load_from_l2(slot + (first + i) * 32 + lane_index());
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        float* own = sum + (first + i) * 4;
        own[0] += parts[i].x, own[1] += parts[i].y, own[2] += parts[i].z, own[3] += parts[i].w;
      }
    }
  }

  // A tile that has moved back from an edge leaves the overlap to its neighbour, which may sum in
  // another order. The launcher moves tiles by whole warps of rows and chunks of columns.
  __forceinline__ void store_own_part(const Sum& sum, const Tile& tile) {
    int row = tile.a_row + warp_index() * 16;
    if (row < ceil_div(tile.a_row, Config::tile_m) * Config::tile_m) return;
    int first_column = ceil_div(tile.b_row, Config::tile_n) * Config::tile_n;
#pragma unroll
    for (int column = 0; column < Config::tile_n; column += Store::kChunkColumns) {
      if (tile.b_row + column < first_column) continue;
      this->store_chunk(sum + column / 2, {tile.b_row + column, row, tile.batch}, tile,
                        arguments.result_map, arguments.result);
    }
  }
};

template <class Config>
using SplitK = Hopper<Config, SplitScheduler<Config::tile_m, Config::tile_n, Config::cluster_m>,
                      SplitEpilogue<Config>>;

}  // namespace mircuda
