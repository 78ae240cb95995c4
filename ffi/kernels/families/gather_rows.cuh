// Copies the picked lines of a matrix, a warp for each. XLA's gather moves two bytes at a time.
#pragma once

#include "ptx/instructions.cuh"

namespace mircuda {

template <class Config>
struct GatherRows {
  using Arguments = GatherArguments;

  static constexpr int kThreads = kGatheredRows * 32;
  static constexpr int kMinBlocks = 4;
  static constexpr int kAtOnce = 8;  // vectors in each lane

  struct Storage {};

  static __forceinline__ void run(const Arguments& arguments, Byte*) {
    const GatherView& source = arguments.source;
    int row = blockIdx.x * kGatheredRows + warp_index();
    wait_for_previous_kernel();
    if (row >= arguments.rows) return;
    int line = min(max(source.picks[row], 0), source.lines - 1);
    if (row >= *arguments.live_rows) return;
    const Byte* from = source.data + 1ll * line * source.line_bytes;
    Byte* to = arguments.result + 1ll * row * source.line_bytes;
#pragma unroll 1
    for (int first = lane_index() * 16; first < source.line_bytes; first += kAtOnce * 512) {
      Word words[kAtOnce][4];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        load_vector(from + first + i * 512, words[i], first + i * 512 < source.line_bytes);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        store_vector(to + first + i * 512, {words[i][0], words[i][1], words[i][2], words[i][3]},
                     first + i * 512 < source.line_bytes);
      }
    }
  }
};

}  // namespace mircuda
