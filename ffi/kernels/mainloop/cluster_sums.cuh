// The stage between the few-rows kernel's main loop and its epilogue.
//
// The `split` blocks of a cluster have each summed a slice of K, and each weight has warps of its
// own. This adds the slices in a fixed order, and brings all weights' sums to the first weight's
// warps.
#pragma once

#include "load/weights.cuh"
#include "ptx/instructions.cuh"

namespace mircuda {

// A piece is one warp's accumulators for eight tokens. Pieces are dealt out to the cluster's
// blocks in turn, and the owner gets every block's version of it, for each weight.
template <class Config>
struct ClusterSums {
  using Sum = float[Config::tile_m / 2];
  static constexpr int kSplit = Config::split;
  static constexpr int kWeights = WeightList<Config>::kCount;
  static constexpr int kWarpsEach = WeightList<Config>::kRows / 16;
  static constexpr int kPiecesPerWarp = Config::tile_m / 8;
  static constexpr int kPieces = kWarpsEach * kPiecesPerWarp;
  static_assert(kWarpsEach % 4 == 0, "a warpgroup multiplies by one weight");
  static_assert(kSplit * kWeights == 1 ||
                Config::inbox_pieces >= ceil_div(kPieces, kSplit) * kSplit * kWeights);

  using Inbox = float4[Config::inbox_pieces * 32 + 1];  // an array may not be empty

  Inbox& inbox;
  Barrier& inbox_full;

  static __forceinline__ int rank() { return blockIdx.x % kSplit; }

  // Which weight this warp multiplies by.
  static __forceinline__ int weight_index() { return kWeights > 1 && warp_index() >= kWarpsEach; }
  static_assert(kWeights <= 2);

  // Called by a whole warp, before the barriers are published.
  __forceinline__ void init() {
    if (kSplit > 1 && lane_index() == 0) inbox_full.init(1);
  }

  // Called by every thread, once they are. No block sends before all have come this far; the wait
  // for that is much later, in `finish` or `leave`.
  __forceinline__ void open(int warp) {
    if constexpr (kSplit > 1) {
      if (warp == 0 && elect_one()) {
        int owned = ceil_div(kPieces - rank(), kSplit);
        inbox_full.arrive_expecting(owned * kSplit * kWeights * 32 * sizeof(float4));
      }
      cluster_arrive();
    }
  }

  // For the warps that have no sums.
  __forceinline__ void leave() {
    if constexpr (kSplit > 1) cluster_wait();
  }

  template <class Epilogue>
  __forceinline__ void finish(const Sum& sum, Epilogue& epilogue) {
    int weight = weight_index();
    int first_piece = (warp_index() - weight * kWarpsEach) * kPiecesPerWarp;
    exchange(sum, first_piece, weight);
    if (weight) return;
#pragma unroll
    for (int i = 0; i < kPiecesPerWarp; ++i) {
      int piece = first_piece + i;
      epilogue.prepare(i);
      if (piece % kSplit != rank()) continue;
      float4 totals[kWeights];
#pragma unroll
      for (int j = 0; j < kWeights; ++j) {
        totals[j] = kSplit == 1 && j == 0 ? piece_of(sum, i) : total(piece, j);
      }
      epilogue.store(i, totals);
    }
  }

 private:
  __forceinline__ void exchange(const Sum& sum, int first_piece, int weight) {
    if constexpr (kSplit > 1) {
      cluster_wait();
#pragma unroll
      for (int i = 0; i < kPiecesPerWarp; ++i) {
        int piece = first_piece + i;
        send_to_block(piece % kSplit, &slot(piece, rank(), weight), sum + i * 4, inbox_full);
      }
      inbox_full.wait(0);
    } else if constexpr (kWeights > 1) {
#pragma unroll
      for (int i = 0; i < kPiecesPerWarp; ++i) {
        if (weight) slot(first_piece + i, 0, 1) = piece_of(sum, i);
      }
      sync_first_threads<kWeights * kWarpsEach * 32>();
    }
  }

  __forceinline__ float4& slot(int piece, int sender, int weight) {
    return inbox[((piece / kSplit * kSplit + sender) * kWeights + weight) * 32 + lane_index()];
  }

  static __forceinline__ float4 piece_of(const Sum& sum, int i) {
    return {sum[i * 4], sum[i * 4 + 1], sum[i * 4 + 2], sum[i * 4 + 3]};
  }

  __forceinline__ float4 total(int piece, int weight) {
    float4 sum = slot(piece, 0, weight);
#pragma unroll
    for (int sender = 1; sender < kSplit; ++sender) {
      float4 part = slot(piece, sender, weight);
      sum = {add(sum.x, part.x), add(sum.y, part.y), add(sum.z, part.z), add(sum.w, part.w)};
    }
    return sum;
  }

  static __forceinline__ float add(float first, float second) {
    if constexpr (Config::result != s32) return first + second;
    return __uint_as_float(__float_as_uint(first) + __float_as_uint(second));
  }
};

}  // namespace mircuda
