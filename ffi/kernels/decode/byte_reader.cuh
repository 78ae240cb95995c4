// Reads 8-bit weights from the stages, for the main loop in mainloop/register_loop.cuh.
//
// They lie as for the 8-bit tensor cores, in the order of K, so a thread loads each pair by itself.
// Their f32 scales may lie in any layout. A scale of the whole of K multiplies the sums, and one of
// a block of 128 the weights.
#pragma once

#include "decode/channels.cuh"
#include "decode/tf32.cuh"
#include "load/packed_source.cuh"
#include "ptx/pairs.cuh"

namespace mircuda {

template <class Config, class Source>
struct ByteReader {
  using Own = Channels<Config>;
  static constexpr Type T = Config::a;
  static constexpr bool kInBlocks = Config::group > 0;
  static_assert(!kInBlocks || Config::group == 128);

  const PackedArguments& arguments;
  const typename Source::Tiles& tiles;
  const typename Source::Factors& unused;
  int places[2] = {kept(place_of(0)), kept(place_of(1))};
  const Byte* codes;
  const float* sources[2];
  float scales[2];
  float next_scales[2];

  // Half of the lanes load their second channel first, or they would meet the others' banks.
  static __forceinline__ int is_turned() { return lane_index() / 16; }

  static __forceinline__ int place_of(int load) {
    if constexpr (T == f32) return swizzled<Source::kRowBytes>(Own::row() + load, 0);
    return swizzled<Source::kRowBytes>(Own::row() + (load ^ is_turned()), lane_index() % 4 * 2);
  }

  __forceinline__ void start(const Tile& tile) {
    const ScaleView& view = arguments.b.scales;
    const float* data = Own::weight() ? arguments.up.scales.data : view.data;
    data += Own::matrix(arguments, tile) * view.batch_stride;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      int row = min(tile.b_row + Own::first() + i, arguments.b.rows - 1);
      sources[i] = data + (row >> view.row_shift) * view.row_stride;
    }
    fetch_scales(tile.k_begin);
  }

  __forceinline__ void fetch_scales(int k) {
    int block = min(k, arguments.k_blocks - 1) * Config::depth / 128;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      Word bits = load_bits<f32>(sources[i], kInBlocks ? block * arguments.b.scales.k_stride : 0);
      next_scales[i] = __uint_as_float(bits);
    }
  }

  __forceinline__ void open(int stage, int k) {
    codes = tiles.stages[stage];
    if constexpr (kInBlocks) {
      scales[0] = next_scales[0], scales[1] = next_scales[1];
      fetch_scales(k + 1);
    }
  }

  template <int Steps>
  __forceinline__ void decode(int first_step, Word (&fragments)[Steps][4]) const {
#pragma unroll
    for (int step = 0; step < Steps; ++step) {
      if constexpr (T == f32) {
        decode_to_tf32(first_step + step, fragments[step]);
      } else {
        decode_to_pairs(first_step + step, fragments[step]);
      }
    }
  }

  __forceinline__ void decode_to_pairs(int step, Word (&fragment)[4]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Word loaded[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        loaded[i] =
            *reinterpret_cast<const unsigned short*>(codes + (places[i] ^ step * 16) + half * 8);
      }
#pragma unroll
      for (int channel = 0; channel < 2; ++channel) {
        Word turn = (channel ^ is_turned()) * 0x4444;
        Word pair = __byte_perm(loaded[0], loaded[1], order_of(0, 1) + turn);
        fragment[half * 2 + channel] = weights_of(pair, channel);
      }
    }
  }

  // Of a step's eight values, lane c needs c and c + 4.
  __forceinline__ void decode_to_tf32(int step, Word (&fragment)[4]) const {
    using Weights = Tf32Weights<kInBlocks ? Config::stands_for : f32>;
    int c = lane_index() % 4;
#pragma unroll
    for (int channel = 0; channel < 2; ++channel) {
      uint2 all =
          *reinterpret_cast<const uint2*>(codes + (places[channel] ^ step / 2 * 16) + step % 2 * 8);
      Word levels = levels_of(__byte_perm(all.x, all.y, order_of(c, c + 4)));
      uint2 weights =
          Weights::template of<f16>(levels, kInBlocks ? Weights::scale(scales[channel]) : 1.0f);
      fragment[channel] = weights.x, fragment[channel + 2] = weights.y;
    }
  }

  // Picks two bytes. An integer goes to each half of the word, and FP8 values stay together.
  static __forceinline__ Word order_of(int first, int second) {
    return first + (second << (Config::b == s8 ? 8 : 4));
  }

  // In f16, which holds every one.
  static __forceinline__ Word levels_of(Word pair) {
    if constexpr (Config::b == s8) {
      constexpr Word kZero = in_both_halves(0x6480);  // 1024 + 128
      return Pairs<f16>::minus(bitwise<kA & kB ^ kC>(pair, 0x00ff00ff, kZero), kZero);
    } else {
      return widen_fp8<Config::b>(pair);
    }
  }

  __forceinline__ Word weights_of(Word pair, int channel) const {
    if constexpr (Config::b == s8 && T == bf16 && !kInBlocks) {
      // 128 plus the low seven bits, less 128 or 256 by the sign.
      constexpr Word kLarge = in_both_halves(0x4300);
      return Pairs<T>::minus(bitwise<kA & kB | kC>(pair, 0x007f007f, kLarge),
                             bitwise<kA & kB | kC>(pair, 0x00800080, kLarge));
    } else {
      Word levels = levels_of(pair);
      if constexpr (T == f16 && !kInBlocks) return levels;
      float scale = kInBlocks ? scales[channel] : 1.0f;
      return pack<T>(unpack<f16>(&levels, 0) * scale, unpack<f16>(&levels, 1) * scale);
    }
  }

  __forceinline__ float last_factor(int channel) const {
    return kInBlocks ? 1.0f : next_scales[channel];
  }
};

}  // namespace mircuda
