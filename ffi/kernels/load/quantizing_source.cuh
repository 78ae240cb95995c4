// The source of a few tokens that are quantized as they arrive; see sources.cuh.
#pragma once

#include "load/sources.cuh"
#include "mainloop/scaling.cuh"
#include "quantize/token_quantizer.cuh"

namespace mircuda {

// TMA brings the raw values, to a barrier of their own. Helper warps turn them into the stage's
// codes and scales, and arrive once for each token.
template <class Config>
struct QuantizingSource {
  static constexpr int kStages = Config::stages;
  static constexpr int kDepth = kDepthOf<Config>;
  using Operand = OperandTile<Config::a_storage, Config::tile_m, kDepth, true>;
  using Quantizer =
      TokenQuantizer<Config::a, Config::a_storage, Config::power_of_two, Config::tile_m>;
  static constexpr int kArrivals = Config::tile_m;
  static constexpr int kHelperWarps = Quantizer::kWarps;
  static_assert(Config::scaling == column_scaled);
  static_assert(kStages % Quantizer::kTeams == 0, "a team must see every phase of its barriers");

  struct Tiles {
    Operand stages[kStages];
    Byte raw[kStages][Config::tile_m * kDepth * size_of(Config::a)];
  };

  struct State {
    Barrier raw_full[kStages];

    // Called by a whole warp.
    __forceinline__ void init() {
      if (lane_index() < kStages) raw_full[lane_index()].init(1);
    }
  };

  const GemmArguments& arguments;
  Tiles& tiles;
  const Tile& tile;
  State* state;

  static __forceinline__ void prefetch_maps(const GemmArguments& arguments) {
    prefetch_map(arguments.a_map);
  }

  __forceinline__ int bytes(int) const { return 0; }

  __forceinline__ void load(int k, int stage, Barrier&) const {
    state->raw_full[stage].arrive_expecting(arguments.a_bytes);
    tma_load(tiles.raw[stage], arguments.a_map, {k * kDepth, tile.a_row, tile.a_matrix},
             state->raw_full[stage], Reuse::likely);
  }

  // The raw tokens' arrival also says that their stage is free.
  __forceinline__ void help(int warp, float (*scales)[Config::tile_m], Barrier* full) const {
#pragma unroll 1
    for (int block = warp / Quantizer::kTeamWarps; block < tile.k_end - tile.k_begin;
         block += Quantizer::kTeams) {
      int stage = block % kStages;
      state->raw_full[stage].wait(block / kStages % 2);
      Quantizer::run(tiles.raw[stage], tiles.stages[stage].bytes, scales[stage],
                     warp % Quantizer::kTeamWarps);
      publish_shared_stores();
      __syncwarp();
      if (Quantizer::writes_a_scale()) full[stage].arrive();
    }
  }
};

}  // namespace mircuda
