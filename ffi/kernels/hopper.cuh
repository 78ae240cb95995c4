// The Hopper product: persistent, warp-specialised, on TMA and wgmma.
//
// A block has tile_m / 64 warpgroups that multiply, then one that loads: its first warp drives TMA
// and its second copies column scales, where the scaling wants them. Blocks that are neighbours in
// a cluster share their operand tiles by multicast.
#pragma once

#include "epilogue.cuh"
#include "head_start.cuh"
#include "mainloop.cuh"

namespace mircuda {

template <class Config,
          class Scheduler =
              DenseScheduler<Config::tile_m, Config::tile_n, Config::cluster_m, Config::cluster_n>,
          class Scaling = ScalingFor<Config::scaling, Config::tile_n>,
          class Epilogue = StoreEpilogue<Config::result, Config::tile_n, Config::store_buffers,
                                         Config::aligned_result>>
struct Hopper {
  using Arguments = GemmArguments;
  using ATile = OperandTile<Config::a, Config::tile_m, Config::a_k_major>;
  using BTile = OperandTile<Config::b, Config::tile_n, Config::b_k_major>;

  static constexpr int kStages = Config::stages;
  static constexpr int kBlocks = Config::cluster_m * Config::cluster_n;
  static constexpr int kGroups = Config::tile_m / 64;
  static constexpr int kMultiplyingWarps = kGroups * 4;
  static constexpr int kThreads = (kGroups + 1) * 128;
  static constexpr int kMinBlocks = 1;

  // The 64K registers of a multiprocessor, shared out by role.
  static constexpr int kLoaderRegisters = kGroups == 2 ? 40 : 32;
  static constexpr int kMultiplierRegisters = kGroups == 2 ? 232 : 160;
  static_assert(kGroups >= 1 && kGroups <= 3);

  // What the registers allow, for FP8; see Mainloop::promote_blocks.
  static constexpr bool kOverlaps = Config::tile_n <= 128;

  struct Storage {
    ATile a[kStages];
    BTile b[kStages];
    typename Epilogue::WarpStorage stores[kMultiplyingWarps];
    alignas(16) float column_scales[Scaling::kStaged ? kStages : 1][Config::tile_n];
    Barriers<kStages> barriers;
  };
  static_assert(sizeof(Storage) == Config::shared_bytes, "the planner's figure differs");

  using Stages = Ring<kStages, kBlocks>;

  static __forceinline__ void run(const Arguments& arguments, Byte* shared) {
    Storage& storage = *reinterpret_cast<Storage*>(shared);
    int warp = warp_index();
    if (warp == kMultiplyingWarps && elect_one()) {
      prefetch_map(arguments.a_map);
      prefetch_map(arguments.b_map);
      if constexpr (Config::aligned_result) prefetch_map(arguments.result_map);
    }
    if (warp == kMultiplyingWarps + 1) {
      storage.barriers.init(Scaling::kStaged ? 1 + 32 : 1, kMultiplyingWarps * kBlocks);
      publish_barriers();
    }
    if (warp < kMultiplyingWarps && arguments.head_start.blocks) {
      prefetch_small_arrays(arguments.head_start);
      if (Tile first; Scheduler{arguments}.next(first)) {
        prefetch_first_blocks<BTile, kMultiplyingWarps * 32>(
            arguments.head_start, first.b_matrix, first.b_row, first.k_begin, first.k_end);
      }
    }
    if constexpr (kBlocks > 1) {
      cluster_arrive();
      cluster_wait();
    } else {
      __syncthreads();
    }
    wait_for_previous_kernel();

    if (warp >= kMultiplyingWarps) {
      if constexpr (kGroups > 1) give_up_registers<kLoaderRegisters>();
      if (warp == kMultiplyingWarps && elect_one()) load_operands(arguments, storage);
      if constexpr (Scaling::kStaged) {
        if (warp == kMultiplyingWarps + 1) load_scales(arguments, storage);
      }
    } else {
      if constexpr (kGroups > 1) claim_registers<kMultiplierRegisters>();
      multiply(arguments, storage);
    }
  }

  static __forceinline__ void load_operands(const Arguments& arguments, Storage& storage) {
    // A block's rank is row + column * cluster_m. A's tile serves its row, and B's its column.
    int row = Scheduler::cluster_row(), column = Scheduler::cluster_column();
    int column_blocks = ((1 << Config::cluster_m) - 1) << column * Config::cluster_m;
    int row_blocks = ((1 << kBlocks) - 1) / ((1 << Config::cluster_m) - 1) << row;
    Stages ring{storage.barriers};
    Scheduler scheduler{arguments};
    for (Tile tile; scheduler.next(tile);) {
#pragma unroll 1
      for (int k = tile.k_begin; k < tile.k_end; ++k, ring.advance()) {
        ring.wait_until_empty();
        ring.full().arrive_expecting(sizeof(ATile) + sizeof(BTile));
        storage.a[ring.stage].template load<Config::cluster_n>(arguments.a_map, tile.a_row, k,
                                                               tile.a_matrix, ring.full(),
                                                               Reuse::likely, column, row_blocks);
        storage.b[ring.stage].template load<Config::cluster_m>(arguments.b_map, tile.b_row, k,
                                                               tile.b_matrix, ring.full(),
                                                               Reuse::likely, row, column_blocks);
      }
    }
    if constexpr (kBlocks > 1) ring.drain();
  }

  static __forceinline__ void load_scales(const Arguments& arguments, Storage& storage) {
    Stages ring{storage.barriers};
    Scheduler scheduler{arguments};
    for (Tile tile; scheduler.next(tile);) {
      stage_column_scales<Scaling>(storage.column_scales, arguments.b, tile, ring);
    }
    wait_for_copies();
  }

  static __forceinline__ void multiply(const Arguments& arguments, Storage& storage) {
    Mainloop<ATile, BTile, Scaling, Stages, kOverlaps, true> loop{storage.a,
                                                                  storage.b,
                                                                  storage.column_scales,
                                                                  Scaling{arguments.a, arguments.b},
                                                                  {storage.barriers}};
    Epilogue epilogue{arguments, storage.stores[warp_index()]};
    Scheduler scheduler{arguments};
    Tile tile;
    bool more = scheduler.next(tile);
    if (more) loop.scaling.start(tile);
    while (more) {
      float sum[Config::tile_n / 2];
      loop.multiply(sum, tile);
      // The next tile's first scales travel while this one is stored.
      Tile finished = tile;
      more = scheduler.next(tile);
      if (more) loop.scaling.start(tile);
      epilogue.store(sum, finished);
    }
    epilogue.finish();
  }
};

}  // namespace mircuda
