// The scales of a tile's FP8 tokens for one block of K, where the tokens are wgmma's columns.
#pragma once

#include "ptx/instructions.cuh"
#include "schedule/tile.cuh"

namespace mircuda {

// A thread needs a quarter of them. To spare its registers, each lane holds one in 32.
template <int Tokens>
struct TokenScales {
  Word held[ceil_div(Tokens, 32)];

  // Past the end of K, this reads the last block's.
  __forceinline__ void fetch(const PackedArguments& arguments, const Tile& tile, int block) {
    const ScaleView& view = arguments.a.scales;
    int first =
        tile.a_matrix * view.batch_stride + min(block, arguments.last_token_block) * view.k_stride;
#pragma unroll
    for (int i = 0; i * 32 < Tokens; ++i) {
      int row = min(tile.a_row + i * 32 + lane_index(), arguments.a.rows - 1);
      held[i] = load_bits<f32>(view.data, first + (row >> view.row_shift) * view.row_stride);
    }
  }

  __forceinline__ void multiply(float (&sums)[Tokens / 2]) const {
#pragma unroll
    for (int i = 0; i < Tokens / 4; ++i) {
      int token = i / 2 * 8 + i % 2;  // of a quad's first lane
      Word bits = __shfl_sync(~0u, held[token / 32], token % 32 + lane_index() % 4 * 2);
      sums[i / 2 * 4 + i % 2] *= __uint_as_float(bits);
      sums[i / 2 * 4 + i % 2 + 2] *= __uint_as_float(bits);
    }
  }
};

}  // namespace mircuda
