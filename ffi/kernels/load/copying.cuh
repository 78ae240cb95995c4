// Copies operands to aligned temporaries, in the launch of the kernel that then reads them there.
// ffi/runtime/staging.h says why.
//
// Warps take chunks in turn, and a block goes on when all chunks are done. So it waits only for
// warps that are running, however few blocks the GPU runs at once.
#pragma once

#include "ptx/instructions.cuh"

namespace mircuda {

// The source may start on any byte. It is read in whole words, each of which holds some of it.
__forceinline__ void copy_chunk(const Copy& copy, unsigned long long chunk) {
  int skipped = reinterpret_cast<unsigned long long>(copy.source) % 4;
  const Word* words =
      reinterpret_cast<const Word*>(static_cast<const Byte*>(copy.source) - skipped);
  long long last_word = (skipped + copy.bytes - 1) / 4;
  long long begin = (chunk - copy.first_chunk) * kCopyChunkBytes;
  long long end = min(begin + kCopyChunkBytes, copy.bytes);
#pragma unroll 2
  for (long long byte = begin + lane_index() * 16; byte < end; byte += 32 * 16) {
    Word read[5];
#pragma unroll
    for (int i = 0; i < 5; ++i) read[i] = words[min(byte / 4 + i, last_word)];
    auto shifted = [&](int i) { return __funnelshift_r(read[i], read[i + 1], skipped * 8); };
    static_cast<uint4*>(copy.target)[byte / 16] = {shifted(0), shifted(1), shifted(2), shifted(3)};
  }
}

// For the whole warp. Most blocks of a large grid find that none is left, and only read.
__forceinline__ unsigned long long take_chunk(const Copies& copies) {
  unsigned long long* taken = &copies.progress->taken;
  unsigned long long chunk = copies.chunks;
  if (lane_index() == 0 && load_acquiring(taken) < copies.chunks) chunk = atomicAdd(taken, 1);
  return __shfl_sync(~0u, chunk, 0);
}

// Called by every thread of the grid.
__forceinline__ void copy_operands(const Copies& copies) {
  wait_for_previous_kernel();
  CopyProgress& progress = *copies.progress;
  for (unsigned long long chunk; (chunk = take_chunk(copies)) < copies.chunks;) {
    int which = copies.count - 1;
    while (chunk < copies.each[which].first_chunk) --which;
    copy_chunk(copies.each[which], chunk);
    publish_global_stores();
    __threadfence();
    __syncwarp();
    if (lane_index() == 0) atomicAdd(&progress.copied, 1);
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    while (load_acquiring(&progress.copied) < copies.chunks) __nanosleep(200);
    __threadfence();
    // The last block to pass leaves the counts ready for the next launch.
    if (atomicAdd(&progress.blocks_past, 1) == gridDim.x * gridDim.y - 1) progress = {};
  }
  __syncthreads();
  publish_global_stores();
}

}  // namespace mircuda
