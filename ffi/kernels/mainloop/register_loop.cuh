// The main loop whose A operand, the weights, comes from registers. A warpgroup sums 64 channels
// times the tile's tokens over K.
//
// A stage is taken in an even number of runs, which use two sets of registers in turn: one is
// decoded while the tensor cores read the other. A reader has:
//   start(tile)                    comes first
//   open(stage, k)                 begins a stage that is full
//   decode(first_step, fragments)  fills four registers for each step of wgmma
//   last_factor(channel)           multiplies the finished sums
#pragma once

#include "load/operand_tile.cuh"
#include "mainloop/token_scales.cuh"

namespace mircuda {

template <class Config, class Tokens, class Reader, class Ring>
struct RegisterLoop {
  using Panel = typename Tokens::Operand;
  using Text = WgmmaText<Config::a, Config::a, true, true, true>;
  using Sum = float[Config::tile_m / 2];
  static constexpr int kSteps = Tokens::kPanels > 1 ? 4 : 2;  // in a run
  static constexpr int kRuns = Tokens::kPanels * Panel::kSteps / kSteps;
  // Until it sees the tensor cores drained, ptxas gives each run of a stage registers of its own.
  // Long stages go with few tokens, where other warpgroups fill the gap.
  static constexpr bool kDrains = kRuns > 2;
  static constexpr bool kPromotes = is_fp8(Config::a);
  static_assert(kRuns % 2 == 0 && (!kPromotes || kSteps == 4));
  using Fragments = Word[kSteps][4];

  const PackedArguments& arguments;
  const typename Tokens::Tiles& tiles;
  Reader reader;
  Ring ring;
  Descriptor tokens = settled(tiles.stages[0][0].descriptor(0));

  // A tile with no K sums to zero.
  __forceinline__ void multiply(Sum& sum, const Tile& tile) {
#pragma unroll
    for (float& value : sum) value = 0.0f;
    if (tile.k_begin == tile.k_end) return;
    reader.start(tile);
    if constexpr (kPromotes) {
      sum_promoted(sum, tile);
    } else {
      sum_in_place(sum, tile);
    }
#pragma unroll
    for (int i = 0; i < Config::tile_m / 2; ++i) sum[i] *= reader.last_factor(i / 2 % 2);
  }

 private:
  __forceinline__ void start(Sum& sum, Fragments& fragments, int run, bool keep) {
#pragma unroll
    for (auto& step : fragments) pin(step);
    Descriptor first = advanced(tokens, ring.stage * Tokens::kPanels * Panel::kStageOffset);
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      int step = run * kSteps + i, panel = step / Panel::kSteps;
      int offset = panel * Panel::kStageOffset + step % Panel::kSteps * Panel::kStepOffset;
      Wgmma<Config::tile_m>::template run<Text>(sum, fragments[i], first + offset, keep || i > 0);
    }
    wgmma_commit();
  }

  // Left alone, ptxas decodes after the wait, when the tensor cores have nothing to do.
  __forceinline__ void drain_after(Fragments& decoded) {
#pragma unroll
    for (auto& step : decoded) pin(step);
    keep_order(Word(tokens));
    wgmma_wait<0>();
  }

  __forceinline__ void open(int k) {
    ring.wait_until_full();
    reader.open(ring.stage, k);
  }

  __forceinline__ void sum_in_place(Sum& sum, const Tile& tile) {
    Fragments fragments[2];
    pin(sum);
#pragma unroll 1
    for (int k = tile.k_begin; k < tile.k_end; ++k, ring.advance()) {
      open(k);
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        reader.decode(run * kSteps, fragments[run % 2]);
        if constexpr (!kDrains) start(sum, fragments[run % 2], run, true);
        wgmma_wait<kDrains ? 0 : 1>();
        if (run == 0 && k > tile.k_begin) ring.release(ring.previous());
        if constexpr (kDrains) start(sum, fragments[run % 2], run, true);
      }
    }
    wgmma_wait<0>();
    pin(sum);
    ring.release(ring.previous());
  }

  // Each 128 of K start from zero, and are added in f32 with the weights' scale. Meanwhile another
  // warpgroup has the tensor cores. The tokens' scales come last, unless they too are for blocks.
  __forceinline__ void sum_promoted(Sum& sum, const Tile& tile) {
    constexpr int kSets = Config::token_blocks ? kRuns : 1;
    TokenScales<Config::tile_m> token_scales[kSets];
#pragma unroll
    for (int i = 0; i < kSets; ++i)
      token_scales[i].fetch(arguments, tile, tile.k_begin * kRuns + i);
    Fragments fragments[2];
    open(tile.k_begin);
    reader.decode(0, fragments[0]);
#pragma unroll 1
    for (int k = tile.k_begin; k < tile.k_end; ++k) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        Sum partial;
        auto factors = reader.factors_at(run * 128);
        pin(partial);
        start(partial, fragments[run % 2], run, false);
        if (run + 1 < kRuns) {
          reader.decode((run + 1) * kSteps, fragments[1 - run % 2]);
        } else {
          ring.advance();
          if (k + 1 < tile.k_end) open(k + 1);
          reader.decode(0, fragments[0]);
        }
        drain_after(fragments[1 - run % 2]);
        pin(partial);
        if (run + 1 == kRuns) ring.release(ring.previous());
        if constexpr (Config::token_blocks) {
          token_scales[run].multiply(partial);
          token_scales[run].fetch(arguments, tile, (k + 1) * kRuns + run);
        }
#pragma unroll
        for (int i = 0; i < Config::tile_m / 2; ++i) {
          sum[i] = __fmaf_rn(partial[i], factors.scales[i / 2 % 2], sum[i]);
        }
        pin(sum);
      }
    }
    if constexpr (!Config::token_blocks) token_scales[0].multiply(sum);
  }
};

}  // namespace mircuda
