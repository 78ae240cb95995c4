// The stage between the persistent kernel's main loop and its epilogue.
//
// `complete(sum, tile)` makes the sums those of all of K, or says that another cluster will.
#pragma once

#include "ptx/instructions.cuh"
#include "schedule/tile.cuh"

namespace mircuda {

// For tiles that have all of K.
struct NoHandover {
  const GemmArguments& arguments;

  __forceinline__ bool complete(const float*, const Tile&) { return true; }
};

// Each warp of a helper hands its sums to the same warp of the owner, as the registers hold them.
// See schedule/split.cuh.
template <class Config>
struct WorkspaceHandover {
  using Sum = float[Config::tile_n / 2];
  static_assert(Config::result != s32);
  static_assert(!Config::staged_inputs, "a helper's tiles have no epilogue to take them");

  // The workspace starts dirty, and clearing it would cost a kernel. So a flag is two signalling
  // NaNs, which no arithmetic gives, and whoever has read one lowers it again.
  static constexpr unsigned long long kRaised = 0xff9e3779'7fb5c0fb;
  static constexpr int kVectors = Config::tile_n / 8;  // of four sums, in each lane
  // How many of them the registers have room to load at once.
  static constexpr int kBatch = kVectors > 16 ? kVectors / 2 : kVectors;

  const GemmArguments& arguments;
  int piece = blockIdx.x / Config::cluster_m;  // a helper's next

  __forceinline__ bool complete(Sum& sum, const Tile& tile) {
    const Split& split = arguments.split;
    if (tile.k_begin > 0) {
      send(sum, slot(piece));
      piece += split.helpers;
      return false;
    }
    if (tile.k_end < arguments.k_blocks) {
      int owned = blockIdx.x / Config::cluster_m - split.helpers;
#pragma unroll 1
      for (int i = 0; i < split.pieces; ++i) receive(sum, slot(i * split.tiles.value + owned));
    }
    return true;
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
};

}  // namespace mircuda
