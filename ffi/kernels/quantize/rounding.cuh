// From values to a scale and 8-bit codes. Every kernel that quantizes goes through here, and
// mircuda_jax/_xla/ gives the same bytes.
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

// The same for pairs of 16-bit values that still have their signs, as the result may.
template <Type T>
__forceinline__ Word larger_magnitudes(Word first, Word second) {
  if constexpr (T == bf16) {
    asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(first) : "r"(second));
  } else {
    asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(first) : "r"(second));
  }
  return first;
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
  Word pick;         // the bytes that make four codes of two pairs; zeros if the scale is unusable

  // Subnormal inputs count as zero, as they do on XLA's CPU backend.
  __forceinline__ float divide(float value) const {
    asm("mul.rn.ftz.f32 %0, %0, %1;" : "+f"(value) : "f"(boost));
    float estimate = __fmul_rn(value, reciprocal);
    float excess = __fmaf_rn(estimate, scale, -value);
    return __fmaf_rn(-excess, reciprocal, estimate);
  }
};

// How a scale and its reciprocal are rounded exactly. CUDA's own way calls a subroutine for rare
// values, and a call among wgmma's registers makes ptxas serialize the products. One correction by
// the remainder gives the same bits for every maximum that is a bf16 or an f16.
enum class Exactly { as_cuda_does, inline_for_16_bits };

template <Type Storage, bool PowerOfTwo, Exactly How = Exactly::as_cuda_does>
struct Rounding {
  static constexpr float kLargest = Storage == e4m3 ? 448.0f : Storage == e5m2 ? 57344.0f : 127.0f;

  static __forceinline__ float over_largest(float x) {
    if constexpr (How == Exactly::as_cuda_does) return __fdiv_rn(x, kLargest);
    float estimate = __fmul_rn(x, 1 / kLargest);
    return __fmaf_rn(__fmaf_rn(-estimate, kLargest, x), 1 / kLargest, estimate);
  }

  static __forceinline__ float reciprocal(float x) {
    if constexpr (How == Exactly::as_cuda_does) return __frcp_rn(x);
    float estimate;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(x));
    return __fmaf_rn(__fmaf_rn(-estimate, x, 1.0f), estimate, estimate);
  }

  static __forceinline__ float scale(Word largest_magnitude) {
    float largest = __uint_as_float(largest_magnitude);
    if (largest_magnitude >= 0x7f800000) return largest;
    if (largest < kLargest * 0x1p-126f) return 0.0f;
    float exact = over_largest(largest);
    if (!PowerOfTwo) return exact;
    return __uint_as_float(__float_as_uint(exact) + 0x007fffff & 0x7f800000);
  }

  static __forceinline__ Divider divider(float scale) {
    bool usable = scale > 0.0f && scale <= 0x1.fffffep127f;
    float boost = scale < 0x1p-60f ? 0x1p64f : 1.0f;
    float boosted = usable ? scale * boost : 1.0f;
    return {boost, boosted, reciprocal(boosted), usable ? 0x5410u : 0x3333u};
  }

  // The codes of eight packed values of one block, the first in the low byte.
  template <Type Input>
  static __forceinline__ uint2 codes(const Divider& divider, const Word* words) {
    auto two = [&](int i) {
      return pair(divider.divide(unpack<Input>(words, i)),
                  divider.divide(unpack<Input>(words, i + 1)));
    };
    return {__byte_perm(two(0), two(2), divider.pick), __byte_perm(two(4), two(6), divider.pick)};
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
