// What a multiplying warpgroup does with the stages: it sums 64 rows of the A tiles times the B
// tiles over K.
#pragma once

#include "scaling.cuh"

namespace mircuda {

// Makes warpgroups issue their wgmmas in rotation. Left alone they fall into step, and the tensor
// cores idle while all of them promote.
template <int Warpgroups>
struct Turns {
  int group;

  __forceinline__ void open() {
    if (Warpgroups > 1 && group == Warpgroups - 1) pass();
  }

  __forceinline__ void take() {
    if constexpr (Warpgroups > 1) named_barrier_wait(1 + group, 256);
  }

  __forceinline__ void pass() {
    if constexpr (Warpgroups > 1) named_barrier_arrive(1 + (group + 1) % Warpgroups, 256);
  }

  __forceinline__ void close() {
    if (group == 0) take();
  }
};

template <class ATile, class BTile, class Scaling, class Ring, int Rotation = 1,
          bool ARegisters = false, int Unroll = 1, bool Early = true>
struct Mainloop {
  using Text = WgmmaText<ATile::kType, BTile::kType, ATile::kKMajor, BTile::kKMajor>;
  static constexpr int kColumns = BTile::kRows;
  using Sum = float[kColumns / 2];

  const ATile* a_tiles;
  const BTile* b_tiles;
  const float* staged_scales;
  Scaling scaling;
  Ring ring;
  int group = warp_index() / 4;
  Turns<Rotation> turns{group};
  Descriptor a = a_tiles->descriptor(group * 64);
  Descriptor b = b_tiles->descriptor(0);

  // `scaling.start(tile)` comes first. A tile has at least one block.
  __forceinline__ void multiply(Sum& sum, const Tile& tile) {
    if constexpr (is_fp8(ATile::kType)) {
      sum_promoted(sum, tile);
    } else if constexpr (ATile::kType == s8) {
      int exact[kColumns / 2] = {};
      pin(exact);
      wgmma_begin();
      int last = sum_in_place(exact, tile);
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i) sum[i] = __int_as_float(exact[i]);
      finish(sum, last);
    } else {
      finish(sum, sum_in_place(sum, tile));
    }
  }

  __forceinline__ const float* staged(int stage) const { return staged_scales + stage * kColumns; }

  __forceinline__ void finish(Sum& sum, int last_stage) {
    scaling.template finish<ATile::kType>(sum, staged(last_stage));
    if constexpr (Scaling::kStagesColumns) __syncwarp();
    ring.release(last_stage);
  }

  __forceinline__ Descriptor a_step(int step) const {
    return advanced(a, ring.stage * ATile::kStageOffset + step * ATile::kStepOffset);
  }

  __forceinline__ Descriptor b_step(int step, int first_column = 0) const {
    return advanced(b, ring.stage * BTile::kStageOffset + step * BTile::kStepOffset +
                           first_column * kBlockBytes / 16);
  }

  // The tensor cores accumulate, and one block's wgmmas are always in flight. Returns the last
  // stage, which is still held.
  template <class Accumulator>
  __forceinline__ int sum_in_place(Accumulator (&sum)[kColumns / 2], const Tile& tile) {
    int previous = 0;
#pragma unroll 1
    for (int k = tile.k_begin; k < tile.k_end; ++k, ring.advance()) {
      ring.wait_until_full();
      wgmma_begin();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        Wgmma<kColumns>::template run<Text>(sum, a_step(step), b_step(step),
                                            step > 0 || k > tile.k_begin);
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (k > tile.k_begin) ring.release(previous);
      previous = ring.stage;
    }
    wgmma_wait<0>();
    pin(sum);
    return previous;
  }

  // FP8 tensor cores keep only about 14 bits of a sum, so each block starts from zero and is then
  // added in f32. Past 192 columns the partial sums fit the registers only half at a time.
  __forceinline__ void sum_promoted(Sum& sum, const Tile& tile) {
    constexpr int kPart = kColumns > 192 ? kColumns / 2 : kColumns;
    constexpr bool kPromotesFromStage = Scaling::kStagesColumns && Scaling::kChangesWithK;
    int last = 0;
#pragma unroll
    for (float& value : sum) value = 0.0f;
#pragma unroll Unroll
    for (int k = tile.k_begin; k < tile.k_end; ++k, ring.advance()) {
      if (Early) scaling.next_block(k, tile);
      ring.wait_until_full();
      Word fragments[kSteps][4];
      if constexpr (ARegisters) {
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          int row = threadIdx.x / 32 * 16 + lane_index() % 16;
          load_matrices(fragments[step],
                        shared_address(a_tiles + ring.stage) +
                            swizzled<kBlockBytes>(row, step * 32 + lane_index() / 16 * 16));
        }
      }
#pragma unroll
      for (int first = 0; first < kColumns; first += kPart) {
        float partial[kPart / 2];
        turns.take();
        pin(partial);
        wgmma_begin();
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          if constexpr (ARegisters) {
            Wgmma<kPart>::template run<Text>(partial, fragments[step], b_step(step, first), step);
          } else {
            Wgmma<kPart>::template run<Text>(partial, a_step(step), b_step(step, first), step);
          }
        }
        wgmma_commit();
        turns.pass();
        if (!Early && first == 0) scaling.next_block(k, tile);
        wgmma_wait<0>();
        pin(partial);
        if (first + kPart == kColumns && !kPromotesFromStage && (!Scaling::kStagesColumns || k + 1 < tile.k_end)) ring.release(ring.stage);
        scaling.promote(sum, partial, first, staged(ring.stage));
        pin(sum);
      }
      if constexpr (kPromotesFromStage) {
        __syncwarp();
        ring.release(ring.stage);
      } else if constexpr (Scaling::kStagesColumns) {
        last = ring.stage;
      }
    }
    if constexpr (Scaling::kStagesColumns && !kPromotesFromStage) finish(sum, last);
  }
};

}  // namespace mircuda
