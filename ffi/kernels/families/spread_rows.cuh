// Copies each token to the rows of its slots, a warp for each token. A gather would read each token
// once for every slot, and XLA's moves only two bytes at a time.
#pragma once

#include "ptx/instructions.cuh"

namespace mircuda {

template <class Config>
struct SpreadRows {
  using Arguments = SpreadArguments;

  static constexpr int kThreads = kSpreadTokens * 32;
  static constexpr int kMinBlocks = 4;
  static constexpr int kAtOnce = 8;  // vectors in each lane

  struct Storage {};

  static __forceinline__ void run(const Arguments& arguments, Byte*) {
    int token = blockIdx.x * kSpreadTokens + warp_index(), bytes = arguments.line_bytes;
    wait_for_previous_kernel();
    if (token >= arguments.tokens) return;
    const Byte* line = arguments.input + 1ll * token * bytes;
    const int* rows = arguments.rows + 1ll * token * arguments.per_token;
#pragma unroll 1
    for (int first = lane_index() * 16; first < bytes; first += kAtOnce * 512) {
      Word words[kAtOnce][4];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        load_vector(line + first + i * 512, words[i], first + i * 512 < bytes);
      }
#pragma unroll 1
      for (int slot = 0; slot < arguments.per_token; ++slot) {
        int row = rows[slot];
        if (row < 0 || row >= arguments.result_rows) continue;
        Byte* target = arguments.result + 1ll * row * bytes + first;
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          store_vector(target + i * 512, {words[i][0], words[i][1], words[i][2], words[i][3]},
                       first + i * 512 < bytes);
        }
      }
    }
  }
};

}  // namespace mircuda
