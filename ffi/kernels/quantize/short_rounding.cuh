// The codes that `Rounding` gives, in half the instructions, for 16-bit values whose scale comes
// from the largest of them.
//
// The reciprocal is cut so short that its product with a value is exact. One correction then leaves
// an error of 2^-36 before rounding, so the quotient is a division's in all but a few cases. None
// of those changes a code: tests/kernels/test_pointwise.py tries every value with every maximum.
#pragma once

#include "quantize/rounding.cuh"

namespace mircuda {

template <Type Input, Type Storage, bool PowerOfTwo>
struct ShortRounding : Rounding<Storage, PowerOfTwo, Exactly::inline_for_16_bits> {
  static_assert(size_of(Input) == 2);

  struct alignas(16) Divider {
    float reciprocal;
    float shortfall;  // relative to it, and never negative, which keeps the sign of a zero
    Word mask;        // zeros if the scale is unusable

    // Subnormal inputs count as zero.
    __forceinline__ float divide(float value) const {
      asm("mul.rn.ftz.f32 %0, %0, %1;" : "+f"(value) : "f"(reciprocal));
      return __fmaf_rn(value, shortfall, value);
    }
  };

  static __forceinline__ Divider divider(float scale) {
    constexpr int kDigits = Input == bf16 ? 8 : 11;
    bool usable = scale > 0.0f && scale <= 0x1.fffffep127f;
    float divisor = usable ? scale : 1.0f;
    Word nearest = __float_as_uint(ShortRounding::reciprocal(divisor));
    float reciprocal = __uint_as_float((nearest - 1) & ~0u << kDigits);
    float rest = __fmaf_rn(-divisor, reciprocal, 1.0f);
    float shortfall = __fmaf_rn(__fmaf_rn(rest, rest, rest), rest, rest);  // rest / (1 - rest)
    return {reciprocal, shortfall, usable ? ~0u : 0u};
  }

  template <Type>
  static __forceinline__ uint2 codes(const Divider& divider, const Word* words) {
    auto two = [&](int i) -> unsigned short {
      return ShortRounding::pair(divider.divide(unpack<Input>(words, i)),
                                 divider.divide(unpack<Input>(words, i + 1)));
    };
    auto four = [&](int i) {
      Word word;
      asm("mov.b32 %0, {%1, %2};" : "=r"(word) : "h"(two(i)), "h"(two(i + 2)));
      return word & divider.mask;
    };
    return {four(0), four(4)};
  }
};

}  // namespace mircuda
