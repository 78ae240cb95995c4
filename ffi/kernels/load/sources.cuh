// How operands reach the stages.
//
// A source brings one operand, or its scales, for one tile. It has:
//   Tiles                     its part of shared memory
//   kArrivals                 how many of its own threads arrive on a stage's full barrier
//   prefetch_maps(arguments)  for the kernel's first instructions
//   bytes(k)                  what its loads of a block of K will count on that barrier
//   load(k, stage, full)      starts those loads
// One that has `kHelperWarps` gives them their work in `help`. A source of tokens also has a
// `State` in shared memory, for any barriers of its own.
#pragma once

#include "load/head_start.cuh"
#include "load/operand_tile.cuh"
#include "load/ring.cuh"

namespace mircuda {

// The job of the thread that drives TMA.
template <class Ring, class... Sources>
__forceinline__ void load_stages(const Tile& tile, Ring& ring, const Sources&... sources) {
#pragma unroll 1
  for (int k = tile.k_begin; k < tile.k_end; ++k, ring.advance()) {
    ring.wait_until_empty();
    ring.full().arrive_expecting((sources.bytes(k) + ...));
    (sources.load(k, ring.stage, ring.full()), ...);
  }
}

template <class Operand, bool Windows>
__forceinline__ Corner corner_of(const Tile& tile, int row, int k, int matrix) {
  if constexpr (Windows) return Operand::window_corner(row, k, tile.tokens);
  return Operand::corner(row, k, matrix);
}

// Operand a, as it is stored.
template <class Config, bool Windows = false>
struct TokenSource {
  using Operand = OperandTile<Config::a, Config::tile_m, kDepthOf<Config>, Config::a_k_major>;
  static constexpr int kArrivals = 0;

  struct Tiles {
    Operand stages[Config::stages];
  };

  struct State {
    __forceinline__ void init() {}
  };

  const GemmArguments& arguments;
  Tiles& tiles;
  const Tile& tile;
  State* state = nullptr;

  static __forceinline__ void prefetch_maps(const GemmArguments& arguments) {
    prefetch_map(arguments.a_map);
  }

  __forceinline__ int bytes(int) const { return arguments.a_bytes; }

  __forceinline__ void load(int k, int stage, Barrier& full) const {
    Corner at = corner_of<Operand, Windows>(tile, tile.a_row, k, tile.a_matrix);
    tiles.stages[stage].template load_share<1>(arguments.a_map, at, full, Reuse::likely);
  }
};

// The list of weights, as they are stored. Each of a cluster's `Sharers` blocks loads its share for
// all of them, if they have the same columns.
template <class Config, Reuse Policy, int Sharers = 1, bool Windows = false>
struct WeightSource {
  using List = WeightList<Config>;
  using Operand = OperandTile<Config::b, Config::tile_n, kDepthOf<Config>, Config::b_k_major>;
  using Part =
      OperandTile<Config::b, Config::tile_n / List::kArrays, kDepthOf<Config>, Config::b_k_major>;
  static constexpr int kArrivals = 0;
  static_assert(sizeof(Part) * List::kArrays == sizeof(Operand), "each weight has whole panels");

  struct Tiles {
    Operand stages[Config::stages];
  };

  List weights;
  Tiles& tiles;
  const Tile& tile;
  int rank;  // in the cluster
  int matrices[List::kCount];

  __forceinline__ WeightSource(const ArgumentsFor<Config>& arguments, Tiles& tiles,
                               const Tile& tile, int rank = 0)
      : weights{arguments}, tiles(tiles), tile(tile), rank(rank) {
#pragma unroll
    for (int i = 0; i < List::kCount; ++i) matrices[i] = weights.matrix(i, tile);
  }

  static __forceinline__ void prefetch_maps(const ArgumentsFor<Config>& arguments) {
#pragma unroll
    for (int i = 0; i < List::kArrays; ++i) prefetch_map(List{arguments}[i].map);
  }

  // By the block's first `Threads` threads, before the previous kernel has ended. So it reads no
  // index; the launcher gives a weight that has one no head start.
  template <int Threads>
  static __forceinline__ void take_head_start(const ArgumentsFor<Config>& arguments,
                                              const Tile& tile) {
#pragma unroll
    for (int i = 0; i < List::kCount; ++i) {
      auto weight = List{arguments}[i];
      if (i > 0) prefetch_small_arrays(weight.head_start);
      int matrix = i == 0            ? tile.b_matrix
                   : Config::batched ? min(tile.batch, weight.view.matrices - 1)
                                     : 0;
      prefetch_first_blocks<Part, Threads>(weight.head_start, matrix, tile.b_row, tile.k_begin,
                                           tile.k_end);
    }
  }

  __forceinline__ int bytes(int) const { return sizeof(Operand); }

  __forceinline__ void load(int k, int stage, Barrier& full) const {
#pragma unroll
    for (int i = 0; i < List::kArrays; ++i) {
      Part& part = reinterpret_cast<Part*>(&tiles.stages[stage])[i];
      Corner at = corner_of<Part, Windows>(tile, List::kZipped ? 2 * tile.b_row : tile.b_row, k,
                                           matrices[i]);
      if (Sharers == 1 || tile.shares_b) {
        part.template load_share<Sharers>(weights[i].map, at, full, Policy, rank,
                                          (1 << Sharers) - 1);
      } else {
        for (int share = 0; share < Sharers; ++share) {
          part.template load_share<Sharers, false>(weights[i].map, at, full, Policy, share);
        }
      }
    }
  }
};

}  // namespace mircuda
