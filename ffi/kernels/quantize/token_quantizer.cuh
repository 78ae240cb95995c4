// Quantizes one block of a few tokens inside shared memory, for the few-rows kernel.
#pragma once

#include "ptx/instructions.cuh"
#include "quantize/rounding.cuh"

namespace mircuda {

// A warp takes eight tokens, and a team of warps one block. That is a long chain of dependent
// steps, so teams take the blocks in turn.
template <Type Input, Type Storage, bool PowerOfTwo, int Tokens>
struct TokenQuantizer {
  static constexpr int kTeamWarps = Tokens / 8;
  static constexpr int kTeams = Tokens <= 16 ? 4 : 2;
  static constexpr int kWarps = kTeams * kTeamWarps;

  // One lane for each token.
  static __forceinline__ bool writes_a_scale() { return lane_index() % 4 == 0; }

  // `raw` has 128 values for each token; `codes` is a swizzled operand tile.
  static __forceinline__ void run(const Byte* raw, Byte* codes, float* scales, int warp_in_team) {
    using Round = Rounding<Storage, PowerOfTwo>;
    // Four lanes share a token's 16 chunks. Each starts on another, to spread over the banks.
    struct alignas(16) Chunk {
      Word words[2 * size_of(Input)];
    } chunks[4];
    int token = warp_in_team * 8 + lane_index() / 4;
    auto position = [](int i) { return (lane_index() + i * 4) % 16; };

    Word each[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      chunks[i] = reinterpret_cast<const Chunk*>(raw)[token * 16 + position(i)];
      each[i] = largest_magnitude<Input>(chunks[i].words);
    }
    Word largest = largest_magnitude<f32>(each);
    largest = max(largest, __shfl_xor_sync(~0u, largest, 1));
    largest = max(largest, __shfl_xor_sync(~0u, largest, 2));

    float scale = Round::scale(largest);
    if (writes_a_scale()) scales[token] = scale;
    Divider divider = Round::divider(scale);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      *reinterpret_cast<uint2*>(codes + swizzled<128>(token, position(i) * 8)) =
          Round::template codes<Input>(divider, chunks[i].words);
    }
  }
};

}  // namespace mircuda
