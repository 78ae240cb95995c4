// From values to a scale and 8-bit codes. Every kernel that quantizes goes through here, and
// mircuda_jax/_reference.py gives the same bytes.
#pragma once

#include "types.cuh"

namespace mircuda {

// Without their sign bits, floats order as integers do, with NaN above infinity. So an integer
// maximum finds the largest magnitude and keeps a NaN, which fmaxf would drop.
template <Type T>
__forceinline__ Word magnitudes(Word word) {
  return word & (size_of(T) == 2 ? 0x7fff7fff : 0x7fffffff);
}

template <Type T>
__forceinline__ Word larger(Word first, Word second) {
  if constexpr (size_of(T) == 4) return max(first, second);
  Word both;
  asm("max.u16x2 %0, %1, %2;" : "=r"(both) : "r"(first), "r"(second));
  return both;
}

// The largest magnitude in `Count` packed words, as the bits of an f32.
template <Type T, int Count>
__forceinline__ Word largest_magnitude(const Word (&words)[Count]) {
  Word largest = magnitudes<T>(words[0]);
#pragma unroll
  for (int i = 1; i < Count; ++i) largest = larger<T>(largest, magnitudes<T>(words[i]));
  if constexpr (size_of(T) == 2) largest = max(largest & 0xffff, largest >> 16);
  return __float_as_uint(unpack<T>(&largest, 0));
}

// Divides a block's values by its scale, exactly as an f32 division would, at a third of the cost.
struct alignas(16) Divider {
  float boost;       // keeps the remainder of a tiny block out of the subnormals
  float scale;       // times `boost`
  float reciprocal;  // of that
  Word keep;         // no bits if the scale is zero or not finite: the codes are then zero

  // Subnormal inputs count as zero, as they do on XLA's CPU backend.
  __forceinline__ float divide(float value) const {
    asm("mul.rn.ftz.f32 %0, %0, %1;" : "+f"(value) : "f"(boost));
    float estimate = __fmul_rn(value, reciprocal);
    float excess = __fmaf_rn(estimate, scale, -value);
    return __fmaf_rn(-excess, reciprocal, estimate);
  }
};

template <Type Storage, bool PowerOfTwo>
struct Rounding {
  static constexpr float kLargest = Storage == e4m3 ? 448.0f : Storage == e5m2 ? 57344.0f : 127.0f;

  static __forceinline__ float scale(Word largest_magnitude) {
    float exact = __fdiv_rn(__uint_as_float(largest_magnitude), kLargest);
    if (exact < 0x1p-126f) return 0.0f;
    if (!PowerOfTwo || largest_magnitude >= 0x7f800000) return exact;
    return __uint_as_float(__float_as_uint(exact) + 0x007fffff & 0x7f800000);
  }

  static __forceinline__ Divider divider(float scale) {
    bool usable = scale > 0.0f && scale <= 0x1.fffffep127f;
    float boost = scale < 0x1p-60f ? 0x1p64f : 1.0f;
    float boosted = usable ? scale * boost : 1.0f;
    return {boost, boosted, __frcp_rn(boosted), usable ? ~0u : 0u};
  }

  // The codes of four values of one block, the first in the low byte.
  static __forceinline__ Word codes(const Divider& divider, float v0, float v1, float v2, float v3) {
    Word low = pair(divider.divide(v0), divider.divide(v1));
    Word high = pair(divider.divide(v2), divider.divide(v3));
    return __byte_perm(low, high, 0x5410) & divider.keep;
  }

  static __forceinline__ Word pair(float low, float high) {
    unsigned short both;
    if constexpr (Storage == e4m3) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(both) : "f"(high), "f"(low));
    } else if constexpr (Storage == e5m2) {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(both) : "f"(high), "f"(low));
    } else {
      // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
      both = __byte_perm(__float_as_uint(low + 0x1.8p23f), __float_as_uint(high + 0x1.8p23f), 0x40);
    }
    return both;
  }
};

}  // namespace mircuda
