// How a tile's accumulators reach the result.
#pragma once

#include "scheduler.cuh"

namespace mircuda {

// Each warp stores its own 16 rows, a chunk of columns at a time, through `Buffers` buffers of its
// own. No warp waits for another, and the last stores drain during the next tile's products.
// TMA needs rows that are a multiple of 16 bytes; with others (not `Aligned`) the warp copies.
template <Type Result, int Columns, int Buffers, bool Aligned>
struct StoreEpilogue {
  static constexpr int kElementBytes = size_of(Result);
  static constexpr int kChunkBytes = Columns * kElementBytes % 128 == 0 ? 128 : 64;
  static constexpr int kChunkColumns = kChunkBytes / kElementBytes;
  static_assert(Columns % kChunkColumns == 0);

  struct alignas(1024) WarpStorage {
    Byte buffers[Buffers][16 * kChunkBytes];
  };

  const GemmArguments& arguments;
  WarpStorage& storage;
  int next_buffer = 0;

  __forceinline__ void store(const float (&sum)[Columns / 2], const Tile& tile) {
    int row = tile.a_row + warp_index() * 16;
#pragma unroll
    for (int column = 0; column < Columns; column += kChunkColumns) {
      Byte* buffer = storage.buffers[next_buffer];
      next_buffer = next_buffer + 1 == Buffers ? 0 : next_buffer + 1;
      Corner at{tile.b_row + column, row, tile.batch};
      if (Aligned && elect_one()) wait_for_tma_stores<Buffers - 1>();
      __syncwarp();
      write_chunk(buffer, sum + column / 2);
      if constexpr (Aligned) publish_shared_stores();
      __syncwarp();
      if constexpr (Aligned) {
        if (elect_one()) tma_store(arguments.result_map, at, buffer);
      } else {
        copy_chunk(at, buffer);
      }
    }
  }

  // Shared memory must outlive the stores that read it.
  __forceinline__ void finish() {
    if (Aligned && elect_one()) wait_for_tma_stores<0>();
  }

  static __forceinline__ void write_chunk(Byte* buffer, const float* sum) {
    int lane = lane_index();
    if constexpr (kElementBytes == 2) {
#pragma unroll
      for (int i = 0; i < kChunkColumns / 16; ++i) {
        Word words[4];
#pragma unroll
        for (int j = 0; j < 4; ++j)
          words[j] = pack<Result>(sum[i * 8 + j * 2], sum[i * 8 + j * 2 + 1]);
        store_matrices(buffer + swizzled<kChunkBytes>(lane % 16, i * 32 + lane / 16 * 16), words);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kChunkColumns / 4; ++i) {
        int at = swizzled<kChunkBytes>(lane / 4 + i % 2 * 8, i / 2 * 32 + lane % 4 * 8);
        *reinterpret_cast<float2*>(buffer + at) = {sum[i * 2], sum[i * 2 + 1]};
      }
    }
  }

  __forceinline__ void copy_chunk(Corner at, const Byte* buffer) const {
    using Element = Bits<Result>;
    int m = arguments.a.rows, n = arguments.b.rows;
    Element* target = static_cast<Element*>(arguments.result) +
                      (static_cast<long long>(at.matrix) * m + at.outer) * n + at.inner;
#pragma unroll 4
    for (int row = 0; row < min(16, m - at.outer); ++row, target += n) {
#pragma unroll
      for (int first = 0; first < kChunkColumns; first += 32) {
        int column = first + lane_index();
        int offset = swizzled<kChunkBytes>(row, column * kElementBytes);
        if (at.inner + column < n)
          target[column] = *reinterpret_cast<const Element*>(buffer + offset);
      }
    }
  }
};

}  // namespace mircuda
