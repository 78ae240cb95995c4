// Sorts the slots of a mixture of experts by expert, and keeps each expert's in their order.
//
// It is a counting sort. Each warp counts the experts in its run of slots, the counts become the
// place where each warp's slots of each expert begin, and the warps go through their runs again.
// If there are several blocks, a launch that only `counts` comes first.
#pragma once

#include "ptx/instructions.cuh"

namespace mircuda {

template <class Config>
struct SortSlots {
  using Arguments = SortArguments;

  static constexpr int kWarps = 8;
  static constexpr int kThreads = kWarps * 32;
  static constexpr int kMinBlocks = 1;
  static constexpr int kKeys = 1 << Config::key_bits;  // the experts, and then "none of them"
  static constexpr int kAtOnce = 4;                    // loads of each lane

  struct Storage {
    int of_warps[kWarps][kKeys];  // counts, and later places
    int warp_totals[kWarps];
  };

  static __forceinline__ void run(const Arguments& arguments, Byte* shared) {
    Storage& storage = *reinterpret_cast<Storage*>(shared);
    int* own = storage.of_warps[warp_index()];
    for (int key = lane_index(); key < kKeys; key += 32) own[key] = 0;
    __syncwarp();
    wait_for_previous_kernel();
    each_slot(arguments, [&](int, int key, bool is_slot) {
      if (is_slot) atomicAdd(own + key, 1);
    });
    __syncthreads();
    if constexpr (Config::counts) {
      for (int key = threadIdx.x; key <= arguments.count; key += kThreads) {
        arguments.block_counts[blockIdx.x * (arguments.count + 1) + key] = in_block(storage, key);
      }
    } else {
      find_places(arguments, storage);
      __syncthreads();
      each_slot(arguments, [&](int slot, int key, bool is_slot) {
        int place = take_place(own, key, is_slot);
        if (!is_slot) return;
        arguments.rows[slot] = key < arguments.count ? place : -1;
        arguments.slots[place] = slot;
        arguments.tokens[place] = divide(slot, arguments.per_token);
      });
    }
  }

 private:
  // Calls `action` in every lane, for each 32 of the warp's slots in turn.
  template <class Action>
  static __forceinline__ void each_slot(const Arguments& arguments, Action action) {
    int length = arguments.per_block / kWarps;
    int begin = min((1ll * blockIdx.x * kWarps + warp_index()) * length, 1ll * arguments.length);
    int end = begin + min(length, arguments.length - begin);
#pragma unroll 1
    for (int first = begin; first < end; first += kAtOnce * 32) {
      int experts[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        int slot = first + i * 32 + lane_index();
        experts[i] = load_bits<s32>(arguments.experts, slot, slot < end);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * 32 >= end) break;
        int slot = first + i * 32 + lane_index();
        action(slot, min(Word(experts[i]), Word(arguments.count)), slot < end);
      }
    }
  }

  static __forceinline__ int in_block(const Storage& storage, int key) {
    int count = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) count += storage.of_warps[warp][key];
    return count;
  }

  // A thread takes a key. Its slots come after those of smaller keys, and of earlier blocks.
  static __forceinline__ void find_places(const Arguments& arguments, Storage& storage) {
    int placed = 0;
#pragma unroll 1
    for (int key = threadIdx.x; key - int(threadIdx.x) <= arguments.count; key += kThreads) {
      int total = 0, earlier = 0;
      if (key <= arguments.count && gridDim.x == 1) total = in_block(storage, key);
      if (key <= arguments.count && gridDim.x > 1) {
#pragma unroll 16
        for (int block = 0; block < gridDim.x; ++block) {
          int count = arguments.block_counts[block * (arguments.count + 1) + key];
          total += count;
          if (block < blockIdx.x) earlier += count;
        }
      }
      if (blockIdx.x == 0 && key < arguments.count) arguments.sizes[key] = total;
      int place = sum_before(total, placed, storage) + earlier;
#pragma unroll
      for (int warp = 0; warp < kWarps && key <= arguments.count; ++warp) {
        int count = storage.of_warps[warp][key];
        storage.of_warps[warp][key] = place;
        place += count;
      }
    }
  }

  // `sum` and the earlier threads' values. All threads' are then added to `sum`.
  static __forceinline__ int sum_before(int value, int& sum, Storage& storage) {
    int through = value;
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      int earlier = __shfl_up_sync(~0u, through, step);
      if (lane_index() >= step) through += earlier;
    }
    if (lane_index() == 31) storage.warp_totals[threadIdx.x / 32] = through;
    __syncthreads();
    int before = sum + through - value;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      if (warp < threadIdx.x / 32) before += storage.warp_totals[warp];
      sum += storage.warp_totals[warp];
    }
    __syncthreads();
    return before;
  }

  // Lanes with the same key take consecutive places, in their order.
  static __forceinline__ int take_place(int* next, int key, bool is_slot) {
    Word alike = __ballot_sync(~0u, is_slot);
#pragma unroll
    for (int bit = 0; bit < Config::key_bits; ++bit) {
      Word set = __ballot_sync(~0u, key >> bit & 1);
      alike &= key >> bit & 1 ? set : ~set;
    }
    int rank = __popc(alike & (1u << lane_index()) - 1), first = next[key];
    __syncwarp();
    if (is_slot && rank == 0) next[key] = first + __popc(alike);
    __syncwarp();
    return first + rank;
  }
};

}  // namespace mircuda
