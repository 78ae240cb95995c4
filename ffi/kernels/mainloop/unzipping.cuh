// For two weights that are the even and the odd columns of one array, which TMA loads whole.
#pragma once

#include "types.cuh"

namespace mircuda {

// Puts a tile's sums in the order that they would have if each weight had filled half of it.
//
// Of every eight columns, a thread has one of each weight. It needs two neighbouring ones of every
// sixteen, so the lanes of a quad trade.
template <int Count>
__forceinline__ void unzip(float (&sum)[Count]) {
  int lane = lane_index() % 4, giver = lane % 2 * 2 + lane / 2;
  bool is_odd = lane % 2, is_upper = lane / 2;
  float apart[Count];
#pragma unroll
  for (int i = 0; i < Count; i += 8) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      float left = sum[i + j], right = sum[i + j + 4];
      float one = __shfl_sync(~0u, is_odd ? right : left, giver, 4);
      float other = __shfl_sync(~0u, is_odd ? left : right, giver ^ 1, 4);
      float* pair = apart + j % 2 * Count / 2 + i / 2 + j / 2 * 2;
      pair[0] = is_upper ? other : one;
      pair[1] = is_upper ? one : other;
    }
  }
#pragma unroll
  for (int i = 0; i < Count; ++i) sum[i] = apart[i];
}

}  // namespace mircuda
