// The steps that a fused layer's tail is made of; see mircuda_jax/_core/steps.py. Generated code
// can call nothing else. NaN, infinity and the sign of zero come out as they do in JAX.
//
// Nothing hides a tail behind the tensor cores. So for a 16-bit result the costly steps use the
// hardware's approximations, each of which errs by no more than rounding its value to f16 does.
#pragma once

#include "types.cuh"

namespace mircuda {

#define MIRCUDA_INSTRUCTION(NAME, TEXT)      \
  __forceinline__ float NAME(float x) {      \
    asm(TEXT " %0, %1;" : "=f"(x) : "f"(x)); \
    return x;                                \
  }
MIRCUDA_INSTRUCTION(rough_exp2, "ex2.approx.ftz.f32")
MIRCUDA_INSTRUCTION(rough_log2, "lg2.approx.ftz.f32")
MIRCUDA_INSTRUCTION(rough_reciprocal, "rcp.approx.ftz.f32")
MIRCUDA_INSTRUCTION(rough_tanh, "tanh.approx.f32")
MIRCUDA_INSTRUCTION(square_root, "sqrt.approx.f32")
#undef MIRCUDA_INSTRUCTION

// x / pi, less a multiple of two. Each piece of 1 / (2 pi) has 29 bits, so its product with a float
// is exact. CUDA's own reduction has a loop and a table, which would be repeated 128 times.
__forceinline__ float half_turns(float x) {
  constexpr double kPieces[] = {0x145f306dp-31,  0x19391054p-60,  0x14fe13abp-89,
                                0x1d1f534dp-118, 0x1b81b6c5p-147, 0x5664f10p-176};
  double turns = 0;
#pragma unroll
  for (double piece : kPieces) turns += x * piece - rint(x * piece);
  return 2 * (turns - rint(turns));
}

template <bool Rough>
struct Steps {
  static constexpr bool kRough = Rough;
  static constexpr float kLog2E = 1.44269504f;
  static constexpr float kLn2 = 0.693147181f;

  static __forceinline__ float constant(Word bits) { return __uint_as_float(bits); }
  static __forceinline__ float copy(float x) { return x; }

  static __forceinline__ float add(float x, float y) { return x + y; }
  static __forceinline__ float sub(float x, float y) { return x - y; }
  static __forceinline__ float mul(float x, float y) { return x * y; }
  static __forceinline__ float neg(float x) { return -x; }
  static __forceinline__ float abs(float x) { return fabsf(x); }
  static __forceinline__ float sign(float x) { return fabsf(x) > 0 ? copysignf(1, x) : x; }

  // Within two units in the last place, as in XLA. The exact quotient needs a subroutine.
  static __forceinline__ float div(float x, float y) {
    asm("div.full.f32 %0, %1, %2;" : "=f"(x) : "f"(x), "f"(y));
    return x;
  }

  // fmaxf and fminf would drop a NaN.
  static __forceinline__ float max(float x, float y) {
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(x) : "f"(x), "f"(y));
    return x;
  }

  static __forceinline__ float min(float x, float y) {
    asm("min.NaN.f32 %0, %1, %2;" : "=f"(x) : "f"(x), "f"(y));
    return x;
  }

  static __forceinline__ float eq(float x, float y) { return x == y; }
  static __forceinline__ float ne(float x, float y) { return x != y; }
  static __forceinline__ float lt(float x, float y) { return x < y; }
  static __forceinline__ float le(float x, float y) { return x <= y; }
  static __forceinline__ float gt(float x, float y) { return x > y; }
  static __forceinline__ float ge(float x, float y) { return x >= y; }
  static __forceinline__ float is_finite(float x) { return isfinite(x); }

  static __forceinline__ float select(float which, float if_false, float if_true) {
    return which != 0 ? if_true : if_false;
  }

  static __forceinline__ float floor(float x) { return floorf(x); }
  static __forceinline__ float ceil(float x) { return ceilf(x); }
  static __forceinline__ float round_away(float x) { return roundf(x); }
  static __forceinline__ float round_to_even(float x) { return rintf(x); }
  static __forceinline__ float round_to_bf16(float x) { return rounded<bf16>(x); }
  static __forceinline__ float round_to_f16(float x) { return rounded<f16>(x); }

  static __forceinline__ float sqrt(float x) { return square_root(x); }
  static __forceinline__ float rsqrt(float x) { return rsqrtf(x); }
  static __forceinline__ float pow(float x, float y) { return powf(x, y); }
  static __forceinline__ float log(float x) { return logf(x); }
  static __forceinline__ float erf(float x) { return erff(x); }
  static __forceinline__ float atan(float x) { return atanf(x); }
  static __forceinline__ float sinh(float x) { return sinhf(x); }
  static __forceinline__ float cosh(float x) { return coshf(x); }
  static __forceinline__ float cos(float x) { return cospif(half_turns(x)); }
  static __forceinline__ float sin(float x) { return fabsf(x) < 1e-4f ? x : sinpif(half_turns(x)); }

  static __forceinline__ float exp2(float x) { return kRough ? rough_exp2(x) : exp2f(x); }
  static __forceinline__ float exp(float x) { return kRough ? rough_exp2(x * kLog2E) : expf(x); }
  static __forceinline__ float tanh(float x) { return kRough ? rough_tanh(x) : tanhf(x); }

  // Not through tanh, which would lose all of the small values' digits.
  static __forceinline__ float logistic(float x) { return rough_reciprocal(1 + exp(-x)); }

  // Near zero, where the approximations cancel, these two take a series.
  static __forceinline__ float expm1(float x) {
    if constexpr (!kRough) return expm1f(x);
    return fabsf(x) < 1.0f / 128 ? x * (1 + x / 2) : exp(x) - 1;
  }

  static __forceinline__ float log1p(float x) {
    if constexpr (!kRough) return log1pf(x);
    return fabsf(x) < 1.0f / 128 ? x * (1 - x / 2) : rough_log2(1 + x) * kLn2;
  }

  // A minimax fit of log2(erfc(z)), as far as the z at which erfc underflows.
  static __forceinline__ float erfc(float x) {
    if constexpr (!kRough) return erfcf(x);
    constexpr float kTerms[] = {5.6029091e-7f, -2.4245172e-5f, 4.498332e-4f, -4.7376072e-3f,
                                3.1883534e-2f, -0.14859717f,   -0.92028028f, -1.6271836f};
    float z = min(fabsf(x), 9.5f), sum = kTerms[0];
#pragma unroll
    for (int i = 1; i < 8; ++i) sum = fmaf(sum, z, kTerms[i]);
    float value = rough_exp2(sum * z);
    return x < 0 ? 2 - value : value;
  }

 private:
  template <Type T>
  static __forceinline__ float rounded(float x) {
    Word word = pack<T>(x, 0.0f);
    return unpack<T>(&word, 0);
  }
};

}  // namespace mircuda
