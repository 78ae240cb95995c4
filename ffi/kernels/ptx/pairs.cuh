// Work on the parts of a word: its two 16-bit floats, its four bytes, or its bits.
#pragma once

#include "types.cuh"

namespace mircuda {

// Each of these rounds once, and keeps subnormal values.
template <Type T>
struct Pairs {
  static_assert(T == bf16 || T == f16);

  static __forceinline__ Word minus(Word a, Word b) {
    if constexpr (T == bf16) asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    if constexpr (T == f16) asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }

  static __forceinline__ Word times(Word a, Word b) {
    if constexpr (T == bf16) asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    if constexpr (T == f16) asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }

  static __forceinline__ Word times_plus(Word a, Word b, Word c) {
    if constexpr (T == bf16) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    if constexpr (T == f16) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
  }
};

constexpr Word in_both_halves(Word half) { return half * 0x10001; }

// One half of a word, twice. As an operand of `Pairs`, it takes no instruction of its own.
__forceinline__ Word half_twice(Word word, int half) {
  unsigned short halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  asm("mov.b32 %0, {%1, %1};" : "=r"(word) : "h"(halves[half]));
  return word;
}

// The two FP8 values in a word's low half, as a pair of f16.
template <Type T>
__forceinline__ Word widen_fp8(Word word) {
  unsigned short codes = word;
  if constexpr (T == e4m3) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(word) : "h"(codes));
  if constexpr (T == e5m2) asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(word) : "h"(codes));
  return word;
}

// |a - b|, for each byte.
__forceinline__ Word byte_distances(Word a, Word b) {
  asm("vabsdiff4.u32.u32.u32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0));
  return a;
}

// Any function of three words' bits in one instruction, where the compiler would take one for each
// constant. `Table` is that function of `kA`, `kB` and `kC`.
constexpr int kA = 0xf0, kB = 0xcc, kC = 0xaa;

template <int Table>
__forceinline__ Word bitwise(Word a, Word b, Word c) {
  asm("lop3.b32 %0, %0, %1, %2, %3;" : "+r"(a) : "r"(b), "r"(c), "n"(Table & 0xff));
  return a;
}

// The bits of `a` where the mask has ones, and those of `b` elsewhere.
__forceinline__ Word select_bits(Word mask, Word a, Word b) {
  return bitwise<kA & kB | ~kB & kC>(a, mask, b);
}

}  // namespace mircuda
