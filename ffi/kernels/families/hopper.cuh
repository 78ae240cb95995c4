// The Hopper product: persistent, warp-specialised, on TMA and wgmma.
//
// A block has tile_m / 64 warpgroups that multiply, then one that loads: its first warp drives TMA
// and its second copies the column scales that TMA cannot. In a ragged product its third finds the
// tiles and its fourth zeroes unused rows. The blocks of a cluster lie in one column of tiles, and
// share b's by multicast.
#pragma once

#include "epilogue/fused_epilogue.cuh"
#include "load/gating.cuh"
#include "load/scale_loading.cuh"
#include "mainloop/mainloop.cuh"

namespace mircuda {

template <class Config, bool Ragged, int Columns = WeightPart<Config>::kRows>
using EpilogueFor = Choose<
    Config::fused, FusedEpilogue<Config, Columns>,
    StoreEpilogue<Config::result, Columns, Config::store_buffers, Config::aligned_result, Ragged>>;

template <class Config,
          class Scheduler =
              DenseScheduler<Config::tile_m, WeightPart<Config>::kRows, Config::cluster_m>,
          class Epilogue = EpilogueFor<Config, Scheduler::kRagged>>
struct Hopper {
  static constexpr bool kHasGatedRuns = Config::gated && Config::scaling == block_scaled;

  using Arguments = ArgumentsFor<Config>;
  using Scaling =
      Choose<kHasGatedRuns, GatedBlockScaled<Config::tile_n, kRowScalesOf<Config>, Config::batched>,
             ScalingFor<Config::scaling, Config::tile_n, kRowScalesOf<Config>>>;
  using ATile = OperandTile<Config::a, Config::tile_m, Config::a_k_major>;
  using BTile = OperandTile<Config::b, Config::tile_n, Config::b_k_major>;

  static constexpr int kStages = Config::stages;
  static constexpr int kBlocks = Config::cluster_m;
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
  static constexpr bool kCopiesScales = Scaling::kStaged && !Scaling::kBulk;
  static_assert(!(Config::fused && Scaling::kStaged && Scaling::kBulk));

  // There is room for one box, which must have been read before the next group's first block loads.
  static_assert(!Scaling::kBoxed || (kStages <= kGroupBlocks && !Scaling::kStaged));
  static_assert(!(Scaling::kBoxed && Scheduler::kEmptySums), "K must be whole boxes");

  using Stages = Ring<kStages, kBlocks, Scaling::kStaged || Scaling::kBulk || Scaling::kBoxed>;
  using Loop = Mainloop<ATile, BTile, Scaling, Stages, kOverlaps>;

  struct Storage {
    ATile a[kStages];
    BTile b[kStages];
    typename Epilogue::WarpStorage stores[kMultiplyingWarps];
    typename Loop::StageScales scales[Scaling::kStaged || Scaling::kBulk ? kStages : 1];
    Barriers<kStages> barriers;
    [[no_unique_address]] typename Scheduler::Storage scheduler;
  };

  static __forceinline__ void run(const Arguments& arguments, Byte* shared) {
    Storage& storage = *reinterpret_cast<Storage*>(shared);
    int warp = warp_index();
    if (warp == kMultiplyingWarps && elect_one()) {
      prefetch_map(arguments.a_map);
      prefetch_map(arguments.b_map);
      if constexpr (Config::gated) prefetch_map(arguments.up_map);
      if constexpr (Scaling::kBoxed) prefetch_map(arguments.a_scales_map);
      if constexpr (Config::aligned_result) prefetch_map(arguments.result_map);
    }
    if (warp == kMultiplyingWarps + 1) {
      storage.barriers.init(kCopiesScales ? 1 + 32 : 1, kMultiplyingWarps * Stages::kArrivals);
      if constexpr (Scheduler::kRagged) {
        storage.scheduler.init((kMultiplyingWarps + kCopiesScales) * 32 + 1);
      }
      publish_barriers();
    }
    if (warp < kMultiplyingWarps) take_head_start(arguments);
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
      if constexpr (kCopiesScales) {
        if (warp == kMultiplyingWarps + 1) load_scales(arguments, storage);
      }
      if constexpr (Scheduler::kRagged) {
        if (warp == kMultiplyingWarps + 2) scheduler(arguments, storage).plan();
        if (warp == kMultiplyingWarps + 3) {
          scheduler(arguments, storage).template clear<Config::result>();
        }
      }
    } else {
      if constexpr (kGroups > 1) claim_registers<kMultiplierRegisters>();
      multiply(arguments, storage);
    }
  }

  // Which matrices a ragged product reads is not known before the previous kernel ends.
  static __forceinline__ void take_head_start(const Arguments& arguments) {
    if constexpr (Scheduler::kRagged) {
      int group = threadIdx.x * 32;
      if (group < arguments.groups.count) prefetch_to_l2(arguments.groups.sizes + group);
    } else if (arguments.head_start.blocks) {
      prefetch_small_arrays(arguments.head_start);
      if (Tile first; Scheduler{arguments}.next(first)) {
        prefetch_weights<Config, kMultiplyingWarps * 32>(arguments, first.b_matrix, first.b_row,
                                                         first);
      }
    }
  }

  static __forceinline__ Scheduler scheduler(const Arguments& arguments, Storage& storage,
                                             Readers readers = Readers::warp) {
    return {arguments, storage.scheduler, readers};
  }

  template <class OperandTile>
  static __forceinline__ Corner corner(const Tile& tile, int row, int k, int matrix) {
    if constexpr (Scheduler::kWindows) return OperandTile::window_corner(row, k, tile.tokens);
    return OperandTile::corner(row, k, matrix);
  }

  static __forceinline__ void load_operands(const Arguments& arguments, Storage& storage) {
    int row = Scheduler::cluster_row(), column_blocks = (1 << kBlocks) - 1;
    Stages ring{storage.barriers};
    Scheduler tiles = scheduler(arguments, storage, Readers::thread);
    int up = up_matrix<Config>(arguments, 0);
    for (Tile tile; tiles.next(tile);) {
      if constexpr (Config::batched) up = up_matrix<Config>(arguments, tile.batch);
      BulkScales<Config::tile_m> a_scales{arguments.a, tile.a_matrix, tile.a_row};
      BulkScales<Config::tile_n> b_scales{arguments.b, tile.b_matrix, tile.b_row};
      int bytes = arguments.a_bytes + sizeof(BTile);
      if constexpr (Scaling::kBulk) bytes += a_scales.bytes + Scaling::kStaged * b_scales.bytes;
#pragma unroll 1
      for (int k = tile.k_begin; k < tile.k_end; ++k, ring.advance()) {
        ring.wait_until_empty();
        bool has_box = Scaling::kBoxed && k % kGroupBlocks == 0;
        ring.full().arrive_expecting(bytes + has_box * sizeof(storage.scales));
        if (has_box) {
          tma_load(storage.scales, arguments.a_scales_map, {k, tile.a_row, tile.a_matrix},
                   ring.full(), Reuse::likely);
        }
        if constexpr (Scaling::kBulk) {
          float* scales = storage.scales[ring.stage];
          a_scales.load(scales + Loop::kFirstRowScale, k, ring.full());
          if constexpr (Scaling::kStaged) b_scales.load(scales, k, ring.full());
        }
        storage.a[ring.stage].template load_share<1>(
            arguments.a_map, corner<ATile>(tile, tile.a_row, k, tile.a_matrix), ring.full(),
            Reuse::likely);
        WeightPart<Config>& b = weight_part<Config>(storage.b[ring.stage], 0);
        Corner at = corner<BTile>(tile, tile.b_row, k, tile.b_matrix);
        if (Config::cluster_m == 1 || tile.shares_b) {
          b.template load_share<Config::cluster_m>(arguments.b_map, at, ring.full(), Reuse::likely,
                                                   row, column_blocks);
        } else {
          for (int share = 0; share < Config::cluster_m; ++share) {
            b.template load_share<Config::cluster_m, false>(arguments.b_map, at, ring.full(),
                                                            Reuse::likely, share);
          }
        }
        if constexpr (Config::gated) {
          weight_part<Config>(storage.b[ring.stage], 1)
              .template load_share<Config::cluster_m>(arguments.up_map, {at.inner, at.outer, up},
                                                      ring.full(), Reuse::likely, row,
                                                      column_blocks);
        }
      }
    }
    if constexpr (kBlocks > 1) ring.drain();
  }

  static __forceinline__ void load_scales(const Arguments& arguments, Storage& storage) {
    Stages ring{storage.barriers};
    Scheduler tiles = scheduler(arguments, storage);
    for (Tile tile; tiles.next(tile);) {
      if constexpr (Config::gated) {
        stage_column_scales<Scaling, true>(storage.scales, arguments.b, tile, ring, &arguments.up,
                                           Config::batched ? tile.batch : 0);
      } else {
        stage_column_scales<Scaling>(storage.scales, arguments.b, tile, ring);
      }
    }
    wait_for_copies();
  }

  // For this warpgroup.
  static __forceinline__ bool has_rows(const Tile& tile) {
    return !Scheduler::kRagged || tile.a_row + warp_index() / 4 * 64 < tile.a_end;
  }

  static __forceinline__ bool has_depth(const Tile& tile) {
    return !Scheduler::kEmptySums || tile.k_begin < tile.k_end;
  }

  static __forceinline__ Scaling scaling(const Arguments& arguments) {
    if constexpr (kHasGatedRuns) {
      return Scaling(arguments);
    } else {
      return Scaling{arguments.a, arguments.b};
    }
  }

  static __forceinline__ void multiply(const Arguments& arguments, Storage& storage) {
    Loop loop{storage.a, storage.b, storage.scales, scaling(arguments), {storage.barriers}};
    Epilogue epilogue{arguments, storage.stores[warp_index()]};
    Scheduler tiles = scheduler(arguments, storage);
    Tile tile;
    auto next_tile = [&] {
      bool more = tiles.next(tile);
      if (more && has_rows(tile) && has_depth(tile)) loop.scaling.start(tile);
      return more;
    };
    for (bool more = next_tile(); more;) {
      if (has_rows(tile) && has_depth(tile)) {
        float sum[Config::tile_n / 2];
        epilogue.start(tile);
        loop.multiply(sum, tile);
        // The next tile's first scales travel while this one is stored.
        Tile finished = tile;
        more = next_tile();
        epilogue.store(sum, finished);
      } else if constexpr (Scheduler::kRagged) {
        has_depth(tile) ? loop.skip(tile) : epilogue.store({}, tile);
        more = next_tile();
      }
    }
    epilogue.finish();
  }
};

}  // namespace mircuda
