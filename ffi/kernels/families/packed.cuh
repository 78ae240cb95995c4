// The Hopper product of tokens and packed weights: those of four or eight bits that are decoded in
// registers. It also takes f32 weights that are not K-major, which wgmma cannot read as they lie.
//
// Only wgmma's A operand can come from registers, so the weights (operand b) take its 64-row side
// at any number of tokens. A block has tile_n / 64 warpgroups that multiply, and then a warp that
// drives TMA. In a ragged product another finds the tiles.
//
// With its own scheduler it is persistent, and the `cluster_n` blocks of a cluster share the tokens
// by multicast.
#pragma once

#include "decode/byte_reader.cuh"
#include "decode/column_reader.cuh"
#include "decode/nibble_reader.cuh"
#include "epilogue/paired_epilogue.cuh"
#include "mainloop/cluster_sums.cuh"
#include "mainloop/register_loop.cuh"
#include "schedule/transposed.cuh"

namespace mircuda {

template <class Config,
          class Scheduler =
              ChannelScheduler<Config::tile_m, WeightList<Config>::kRows, Config::cluster_n>>
struct Packed {
  using Arguments = PackedArguments;

  static constexpr int kStages = Config::stages;
  static constexpr int kBlocks = Config::cluster_n;
  static constexpr int kMultiplyingWarps = Config::tile_n / 16;
  // The largest tiles need registers that only a whole warpgroup can give up.
  static constexpr bool kSharesRegisters =
      Config::tile_n == 128 && Config::tile_m * (is_fp8(Config::a) ? 2 : 1) > 128;
  static constexpr int kThreads =
      (kMultiplyingWarps + (kSharesRegisters ? 4 : 1 + Scheduler::kRagged)) * 32;
  static constexpr int kMinBlocks = Config::resident;
  static_assert(Config::tile_n <= 128 && (kBlocks == 1 || Config::split == 1));
  static_assert(!kSharesRegisters || Config::resident == 1);

  // A gated pair's sums meet within a warp.
  struct OneWeight : Config {
    static constexpr bool gated = false;
  };

  using Tokens = PanelSource<Config, kBlocks>;
  using Weights = PackedSource<Config, Config::streams ? Reuse::never : Reuse::likely>;
  using Reader =
      Choose<Weights::kNibbles, NibbleReader<Config, Weights>,
             Choose<Config::b_k_major, ByteReader<Config, Weights>, ColumnReader<Config, Weights>>>;
  using Stages = Ring<kStages, kBlocks, true>;
  using Loop = RegisterLoop<Config, Tokens, Reader, Stages>;
  using Sums = ClusterSums<OneWeight>;
  using Ending = PairedEpilogue<Config>;

  struct Storage {
    typename Weights::Tiles weights;
    typename Tokens::Tiles tokens;
    [[no_unique_address]] typename Ending::Storage lines;
    typename Weights::Factors factors;
    typename Sums::Inbox inbox;
    Barriers<kStages> barriers;
    Barrier inbox_full;
    [[no_unique_address]] typename Scheduler::Storage scheduler;
  };

  template <class Grid = WholeGrid>
  static __forceinline__ void run(const Arguments& arguments, Byte* shared, Grid grid = {}) {
    Storage& storage = *reinterpret_cast<Storage*>(shared);
    Sums sums{storage.inbox, storage.inbox_full};
    auto scheduler = [&](Readers readers) -> Scheduler {
      if constexpr (Scheduler::kRagged) {
        return {arguments, storage.scheduler, readers};
      } else {
        return {arguments, grid.block()};
      }
    };
    int warp = warp_index();
    if (warp == kMultiplyingWarps && elect_one()) {
      Weights::prefetch_maps(arguments);
      Tokens::prefetch_maps(arguments);
      if constexpr (Config::line_stores) prefetch_map(arguments.result_map);
    }
    if (warp == kMultiplyingWarps) {
      storage.barriers.init(1, kMultiplyingWarps * Stages::kArrivals);
      if constexpr (Scheduler::kRagged) storage.scheduler.init(kMultiplyingWarps * 32 + 1);
      sums.init();
      publish_barriers();
    }
    if (warp < kMultiplyingWarps) take_head_start(arguments, grid);
    if constexpr (kBlocks > 1) {
      cluster_arrive();
      cluster_wait();
    } else {
      __syncthreads();
    }
    sums.open(warp);
    wait_for_previous_kernel();

    if (warp < kMultiplyingWarps) {
      if constexpr (kSharesRegisters) claim_registers<232>();
      return multiply(arguments, storage, scheduler(Readers::warp), sums);
    }
    if constexpr (kSharesRegisters) give_up_registers<40>();
    if (warp == kMultiplyingWarps && elect_one()) {
      load_operands(arguments, storage, scheduler(Readers::thread));
    }
    if constexpr (Scheduler::kRagged) {
      if (warp == kMultiplyingWarps + 1) {
        scheduler(Readers::warp).plan();
        scheduler(Readers::warp).template clear<Config::result>();
      }
    }
    sums.leave();
  }

  template <class Grid>
  static __forceinline__ void take_head_start(const Arguments& arguments, Grid grid) {
    if constexpr (Scheduler::kRagged) {
      int group = threadIdx.x * 32;
      if (group < arguments.groups.count) prefetch_to_l2(arguments.groups.sizes + group);
    } else {
      prefetch_small_arrays(arguments.head_start, grid);
      if (Tile first;
          arguments.head_start.blocks && Scheduler{arguments, grid.block()}.next(first)) {
        Weights::template take_head_start<kMultiplyingWarps * 32>(arguments, first);
      }
    }
  }

  static __forceinline__ void load_operands(const Arguments& arguments, Storage& storage,
                                            Scheduler tiles) {
    Stages ring{storage.barriers};
    for (Tile tile; tiles.next(tile);) {
      load_stages(tile, ring, Weights{arguments, storage.weights, storage.factors, tile},
                  Tokens{arguments, storage.tokens, tile});
    }
    if constexpr (kBlocks > 1) ring.drain();
  }

  static __forceinline__ void multiply(const Arguments& arguments, Storage& storage,
                                       Scheduler tiles, Sums& sums) {
    Loop loop{arguments,
              storage.tokens,
              {arguments, storage.weights, storage.factors},
              {storage.barriers}};
    for (Tile tile; tiles.next(tile);) {
      Ending epilogue{{arguments, tile}, storage.lines};
      typename Loop::Sum sum;
      epilogue.start();
      loop.multiply(sum, tile);
      epilogue.claim();
      sums.finish(sum, epilogue);
      epilogue.send();
    }
    Ending::finish();
  }
};

}  // namespace mircuda
