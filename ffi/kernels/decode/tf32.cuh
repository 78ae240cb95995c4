// Weights for f32 tokens, which the tensor cores multiply as tf32.
#pragma once

#include "types.cuh"

namespace mircuda {

// A weight is a level times a scale, rounded to the type that it `StandsFor`.
template <Type StandsFor>
struct Tf32Weights {
  // wgmma cuts off an f32's last 13 bits. A scale that is larger by a third to two thirds of the
  // last place that stays turns that into rounding, at no cost for each weight.
  static __forceinline__ float scale(float stored) {
    return StandsFor == f32 ? stored * (1 + 0x1.6ap-12f) : stored;
  }

  // For a pair of levels in `T`.
  template <Type T>
  static __forceinline__ uint2 of(Word levels, float scale) {
    float first = unpack<T>(&levels, 0) * scale, second = unpack<T>(&levels, 1) * scale;
    if constexpr (StandsFor != f32) {
      Word rounded = pack<StandsFor>(first, second);
      first = unpack<StandsFor>(&rounded, 0), second = unpack<StandsFor>(&rounded, 1);
    }
    return {__float_as_uint(first), __float_as_uint(second)};
  }
};

}  // namespace mircuda
