// How a warp's values, in the order of its accumulators, reach an array.
#pragma once

#include "epilogue/layer.cuh"
#include "ptx/instructions.cuh"

namespace mircuda {

// Each warp stores its own 16 rows, a chunk of columns at a time, through `Buffers` buffers of its
// own. No warp waits for another, and the last stores drain during the next tile's products.
// TMA needs rows that are a multiple of 16 bytes; with others (not `Aligned`) the warp copies.
// It also copies the last rows of a `Ragged` tile, where TMA would run on into the next group.
template <Type Result, int Columns, int Buffers, bool Aligned, bool Ragged>
struct ChunkWriter {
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

  // The tile's rows stop at `end`.
  __forceinline__ void store(const float* values, Output output, Corner at, int end) {
    Byte* buffer = free_buffer();
    next_buffer = next_buffer + 1 == Buffers ? 0 : next_buffer + 1;
    write_chunk(buffer, values);
    if constexpr (Aligned) publish_shared_stores();
    __syncwarp();
    if constexpr (!Aligned) {
      copy_chunk(output.array, at, end, buffer);
    } else if (Ragged && at.outer + 16 > end) {
      copy_aligned_chunk(output.array, at, end, buffer);
      if (elect_one()) skip_tma_store();  // so that stores and buffers stay in step
    } else if (elect_one()) {
      tma_store(output.map, at, buffer);
    }
  }

  // The buffer that the next chunk will take, once nothing reads it any more.
  __forceinline__ Byte* free_buffer() {
    if (Aligned && elect_one()) wait_for_tma_stores<Buffers - 1>();
    __syncwarp();
    return storage.buffers[next_buffer];
  }

  // Shared memory must outlive the stores that read it.
  __forceinline__ void finish() {
    if (Aligned && elect_one()) wait_for_tma_stores<0>();
  }

  // Where a lane's i-th piece of a chunk lies: a row of four matrices, or two wide elements.
  static __forceinline__ int place(int i) {
    int lane = lane_index();
    return kElementBytes == 2
               ? swizzled<kChunkBytes>(lane % 16, i * 32 + lane / 16 * 16)
               : swizzled<kChunkBytes>(lane / 4 + i % 2 * 8, i / 2 * 32 + lane % 4 * 8);
  }

  static __forceinline__ void write_chunk(Byte* buffer, const float* sum) {
    if constexpr (kElementBytes == 2) {
#pragma unroll
      for (int i = 0; i < kChunkColumns / 16; ++i) {
        Word words[4];
#pragma unroll
        for (int j = 0; j < 4; ++j)
          words[j] = pack<Result>(sum[i * 8 + j * 2], sum[i * 8 + j * 2 + 1]);
        store_matrices(buffer + place(i), words);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kChunkColumns / 4; ++i) {
        *reinterpret_cast<float2*>(buffer + place(i)) = {sum[i * 2], sum[i * 2 + 1]};
      }
    }
  }

  __forceinline__ Bits<Result>* address(void* array, Corner at) const {
    return static_cast<Bits<Result>*>(array) +
           (1ll * at.matrix * arguments.a.rows + at.outer) * arguments.b.rows + at.inner;
  }

  __forceinline__ void copy_aligned_chunk(void* array, Corner at, int end,
                                          const Byte* buffer) const {
    constexpr int kAcross = kChunkBytes / 16;
    int byte = lane_index() % kAcross * 16, column = at.inner + byte / kElementBytes;
    if (column >= arguments.b.rows) return;
#pragma unroll 1
    for (int row = lane_index() / kAcross; at.outer + row < end; row += 32 / kAcross) {
      *reinterpret_cast<uint4*>(address(array, {column, at.outer + row, at.matrix})) =
          *reinterpret_cast<const uint4*>(buffer + swizzled<kChunkBytes>(row, byte));
    }
  }

  __forceinline__ void copy_chunk(void* array, Corner at, int end, const Byte* buffer) const {
    using Element = Bits<Result>;
    int n = arguments.b.rows;
    Element* target = address(array, at);
#pragma unroll 4
    for (int row = 0; row < min(16, end - at.outer); ++row, target += n) {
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
