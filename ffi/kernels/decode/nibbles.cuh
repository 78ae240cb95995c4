// How a word of eight 4-bit codes becomes registers of wgmma's A operand.
//
// A thread decodes two neighbouring channels of the weight. A decoder has:
//   Factors, kFactorWords   what it needs of one group of both channels, and how much of it varies
//   prepare(scales, zeros)  makes those from the scales' bits and the zero points' bytes
//   decode(word, factors, channel, out)
//                           gives `kRegisters` registers, in the order of K. It takes the factors
//                           of the word's first 16 values of K, and those of its last
//   kShortfall              by which its sums must be multiplied in the end
// mircuda_jax/_core/packing.py has the order of a word's codes.
#pragma once

#include "decode/tf32.cuh"
#include "ptx/pairs.cuh"

namespace mircuda {

// The bits of one value for each of the two channels.
template <Type T>
struct alignas(2 * size_of(T)) Both {
  Choose<T == f32, uint2, Choose<size_of(T) == 2, Word, unsigned short>> bits;

  __forceinline__ float at(int channel) const {
    if constexpr (T == f32) {
      return __uint_as_float(channel ? bits.y : bits.x);
    } else if constexpr (T == e8m0) {
      // Its least value is subnormal. Its largest is NaN, as infinity times zero is.
      float power = __uint_as_float(max(Word(bits >> channel * 8 & 0xff) << 23, 1u << 22));
      return __fmaf_rn(power, 0.0f, power);
    } else {
      Word pair = bits;
      if constexpr (T == e4m3) pair = widen_fp8<T>(pair);
      return unpack<T == bf16 ? bf16 : f16>(&pair, channel);
    }
  }
};

// Both channels' scales, for multiplying pairs of `T`. A scale that `T` cannot hold is the sum of
// two, so that a weight is still rounded only once.
template <Type T, Type Stored>
struct PairScale {
  static constexpr bool kFits = Stored == T || Stored == e8m0 || Stored == e4m3;

  Word parts[kFits ? 1 : 2];

  static __forceinline__ PairScale of(Both<Stored> scales) {
    PairScale scale;
    if constexpr (Stored == T) {
      scale.parts[0] = scales.bits;
    } else {
      scale.parts[0] = pack<T>(scales.at(0), scales.at(1));
    }
    if constexpr (!kFits) {
      auto rest = [&](int i) { return scales.at(i) - unpack<T>(scale.parts, i); };
      scale.parts[1] = pack<T>(rest(0), rest(1));
    }
    return scale;
  }

  __forceinline__ Word times(Word pair, int channel) const {
    Word most = half_twice(parts[0], channel);
    if constexpr (kFits) {
      return Pairs<T>::times(pair, most);
    } else {
      return Pairs<T>::times_plus(pair, most, Pairs<T>::times(pair, half_twice(parts[1], channel)));
    }
  }
};

// (code - zero point) * scale. A code that is put in the last bits of a large float adds itself to
// that float, and so does the zero point, so their difference is exact.
template <Type T, Type Stored, bool ZeroPoints>
struct IntegerDecoder {
  static constexpr int kRegisters = 4;
  static constexpr float kShortfall = 1;
  static constexpr Word kLarge = in_both_halves(T == bf16 ? 0x4300 : 0x6400);  // 128, or 1024
  // In f16, 64 has room for a byte's high code where it lies, which saves a shift.
  static constexpr Word kSmaller = in_both_halves(0x5400);

  struct Factors {
    PairScale<T, Stored> scale;
    Word zeros;  // one in each half, added to `kLarge`
  };
  static constexpr int kFactorWords = sizeof(Factors) / 4 - !ZeroPoints;

  static __forceinline__ Factors prepare(Both<Stored> scales, Word zeros) {
    return {PairScale<T, Stored>::of(scales), __byte_perm(zeros, kLarge, 0x5150)};
  }

  // Pair `i` of a word, without its scale.
  static __forceinline__ Word levels(Word word, int i, Word zeros, int channel) {
    if constexpr (!ZeroPoints) zeros = kLarge + in_both_halves(8);
    Word pair;
    if (T == f16 && i % 2) {
      pair = bitwise<kA & kB | kC>(word >> (i - 1) * 4, 0x00f000f0, kSmaller);
      zeros = zeros * 16 + (kSmaller - kLarge * 16);
    } else {
      pair = bitwise<kA & kB | kC>(word >> i * 4, 0x000f000f, kLarge);
    }
    return Pairs<T>::minus(pair, half_twice(zeros, channel));
  }

  static __forceinline__ void decode(Word word, const Factors (&factors)[2], int channel,
                                     Word (&out)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Factors& own = factors[i / 2];
      out[i] = own.scale.times(levels(word, i, own.zeros, channel), channel);
    }
  }
};

// e2m1 * scale. A code's exponent becomes the last two bits of `T`'s, which gives its value over
// 2^kBias, subnormal codes too.
template <Type T, Type Stored>
struct FloatDecoder {
  static constexpr int kRegisters = 4;
  static constexpr float kBias = T == bf16 ? 0x1p126f : 0x1p14f;
  // An e4m3 scale has room for all of the bias but this, which saves a multiplication.
  static constexpr bool kFoldsBias = Stored == e4m3;
  static constexpr float kShortfall = kFoldsBias ? 128 : 1;
  static constexpr int kFirstBit = T == bf16 ? 6 : 9;  // of the magnitude, once it is in place
  static constexpr int kGap = 12 - kFirstBit;          // between that and the sign

  using Factors = PairScale<T, Stored>;
  static constexpr int kFactorWords = sizeof(Factors) / 4;

  static __forceinline__ Factors prepare(Both<Stored> scales, Word) {
    if constexpr (kFoldsBias) {
      return {pack<T>(scales.at(0) * (kBias / kShortfall), scales.at(1) * (kBias / kShortfall))};
    } else {
      return Factors::of(scales);
    }
  }

  // Pair `i` of a word, over the bias. The gap is opened in two codes of a half at once: by raising
  // the signs of two, and by lowering the magnitudes of the other two.
  static __forceinline__ Word small_levels(Word word, int i) {
    constexpr Word kRaised = in_both_halves(T == bf16 ? 0x0088 : 0x0808);
    Word raised = select_bits(kRaised << kGap, word << kGap, word);
    Word lowered = select_bits(0x88888888 ^ kRaised, word, word >> kGap);
    Word pair = kRaised >> i * 4 & 8 ? raised << kFirstBit - i * 4 : lowered << 12 - i * 4;
    return pair & in_both_halves(0x8000 | 7 << kFirstBit);
  }

  static __forceinline__ Word levels(Word word, int i) {
    return Pairs<T>::times(small_levels(word, i), pack<T>(kBias, kBias));
  }

  static __forceinline__ void decode(Word word, const Factors (&factors)[2], int channel,
                                     Word (&out)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      out[i] = factors[i / 2].times(kFoldsBias ? small_levels(word, i) : levels(word, i), channel);
    }
  }
};

// Either kind of code for f32 tokens, by way of its level in bf16.
template <class Config>
struct Tf32Decoder {
  using Integers = IntegerDecoder<bf16, Config::b_scales, Config::zero_points>;
  // A tensor scale comes after the sums. Before it a weight has few bits, but may be large.
  using Weights = Tf32Weights<Config::b_scales == e4m3 ? f32 : Config::stands_for>;
  static constexpr int kRegisters = 8;
  static constexpr float kShortfall = 1;

  struct Factors {
    float scales[2];
    Word zeros;
  };
  static constexpr int kFactorWords = 2 + Config::zero_points;

  static __forceinline__ Factors prepare(Both<Config::b_scales> scales, Word zeros) {
    return {{Weights::scale(scales.at(0)), Weights::scale(scales.at(1))},
            Integers::prepare(scales, zeros).zeros};
  }

  // Of each eight values, lane c has 2c and 2c + 1, and needs c and c + 4.
  static __forceinline__ void decode(Word word, const Factors (&factors)[2], int channel,
                                     Word (&out)[8]) {
    int c = lane_index() % 4;
    word = __byte_perm(__shfl_sync(~0u, word, c / 2, 4), __shfl_sync(~0u, word, c / 2 + 2, 4),
                       c % 2 ? 0x7632 : 0x5410);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Factors& own = factors[i / 2];
      Word levels = Config::b == e2m1 ? FloatDecoder<bf16, Config::b_scales>::levels(word, i)
                                      : Integers::levels(word, i, own.zeros, channel);
      uint2 weights = Weights::template of<bf16>(levels, own.scales[channel]);
      out[i * 2] = weights.x, out[i * 2 + 1] = weights.y;
    }
  }
};

// code - zero point, in e4m3, whose bytes from 0 to 16 are those numbers over 512. That is exact;
// the main loop multiplies each group's sums by its scale.
template <Type Stored, bool ZeroPoints>
struct Fp8Decoder {
  static constexpr int kRegisters = 2;
  static constexpr float kShortfall = 512;

  struct Factors {
    float scales[2];
    Word zeros;
  };
  static constexpr int kFactorWords = 2 + ZeroPoints;

  static __forceinline__ Factors prepare(Both<Stored> scales, Word zeros) {
    return {{scales.at(0), scales.at(1)}, zeros};
  }

  static __forceinline__ void decode(Word word, const Factors (&factors)[2], int channel,
                                     Word (&out)[2]) {
    Word zero = ZeroPoints ? __byte_perm(factors[0].zeros, 0, channel * 0x1111) : 0x08080808;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      Word codes = word >> i * 4 & 0x0f0f0f0f;
      Word not_negative = codes + (0x80808080 - zero);  // in each byte's highest bit
      out[i] = bitwise<~kA & kB | kC>(not_negative, 0x80808080, byte_distances(codes, zero));
    }
  }
};

template <class Config>
using PairDecoder = Choose<Config::b == e2m1, FloatDecoder<Config::a, Config::b_scales>,
                           IntegerDecoder<Config::a, Config::b_scales, Config::zero_points>>;

template <class Config>
using DecoderFor = Choose<Config::a == e4m3, Fp8Decoder<Config::b_scales, Config::zero_points>,
                          Choose<Config::a == f32, Tf32Decoder<Config>, PairDecoder<Config>>>;

}  // namespace mircuda
