// Reads 4-bit weights from the stages, for the main loop in mainloop/register_loop.cuh.
#pragma once

#include "decode/channels.cuh"
#include "decode/nibbles.cuh"
#include "load/packed_source.cuh"

namespace mircuda {

template <class Config, class Source>
struct NibbleReader {
  using Decoder = DecoderFor<Config>;
  using Factors = typename Decoder::Factors;
  using Own = Channels<Config>;
  static constexpr int kWords = Config::depth / 32;  // of each channel, in a stage
  static constexpr int kStepsEach = Decoder::kRegisters / 2;
  // A quad's lanes need the same factors. Where groups are short, each prepares a quarter of them.
  static constexpr bool kSharesOut = Source::kGroups >= 4;
  static constexpr int kPrepared = kSharesOut ? Source::kGroups / 4 : Source::kGroups;

  const PackedArguments& arguments;
  const typename Source::Tiles& tiles;
  const typename Source::Factors& staged;
  // Of the four matrices that one instruction loads, the odd ones have the second channels.
  int place = kept(swizzled<Source::kRowBytes>(
      Own::row(lane_index() % 8 * 4) + lane_index() / 8 % 2, lane_index() / 16 * 16));
  int scale_place = kept(place_in<typename Source::Scales>());
  int zero_place = Config::zero_points ? kept(place_in<typename Source::Zeros>()) : 0;
  float tensor_scale;
  Word words[kWords][2];
  Factors prepared[kPrepared];

  // Of this lane's first group, in bytes.
  template <class ByGroup>
  static __forceinline__ int place_in() {
    int index = (kSharesOut ? lane_index() % 4 : 0) * Source::List::kRows + Own::first();
    return Own::weight() * sizeof(ByGroup) + index * sizeof(ByGroup::values[0][0]);
  }

  __forceinline__ void start(const Tile& tile) {
    const float* scales = arguments.packing[0].tensor_scales;
    if (Own::weight()) scales = arguments.packing[1].tensor_scales;
    tensor_scale = scales ? scales[Own::matrix(arguments, tile)] : 1.0f;
  }

  __forceinline__ void open(int stage, int) {
#pragma unroll
    for (int i = 0; i < kWords; i += 2) {
      load_matrices(tiles.stages[stage] + (place ^ i * 16), &words[0][0] + i * 2);
    }
#pragma unroll
    for (int i = 0; i < kPrepared; ++i) {
      auto at = [&](const auto& all, int bytes) {
        return reinterpret_cast<const Byte*>(all[0].values[kSharesOut ? i * 4 : i]) + bytes;
      };
      using Scales = Both<Config::b_scales>;
      auto scales = *reinterpret_cast<const Scales*>(at(staged.scales[stage], scale_place));
      Word zeros = 0;
      if constexpr (Config::zero_points) {
        zeros = *reinterpret_cast<const unsigned short*>(at(staged.zeros[stage], zero_place));
      }
      prepared[i] = Decoder::prepare(scales, zeros);
    }
  }

  // Those of the group that holds the stage's value `k`.
  __forceinline__ Factors factors_at(int k) const {
    int group = k / Source::kGroupDepth;
    if constexpr (!kSharesOut) return prepared[group];
    Factors factors = prepared[group / 4];
    Word* parts = reinterpret_cast<Word*>(&factors);
#pragma unroll
    for (int i = 0; i < Decoder::kFactorWords; ++i) {
      parts[i] = __shfl_sync(~0u, parts[i], group % 4, 4);
    }
    return factors;
  }

  template <int Steps>
  __forceinline__ void decode(int first_step, Word (&fragments)[Steps][4]) const {
    Factors factors[2];
#pragma unroll
    for (int step = 0; step < Steps; step += kStepsEach) {
      int word = (first_step + step) / kStepsEach;
      factors[0] =
          step == 0 || word * 32 % Source::kGroupDepth == 0 ? factors_at(word * 32) : factors[0];
      factors[1] = Source::kGroupDepth == 16 ? factors_at(word * 32 + 16) : factors[0];
#pragma unroll
      for (int channel = 0; channel < 2; ++channel) {
        Word out[Decoder::kRegisters];
        Decoder::decode(words[word][channel], factors, channel, out);
#pragma unroll
        for (int i = 0; i < Decoder::kRegisters; ++i) {
          fragments[step + i / 2][i % 2 * 2 + channel] = out[i];
        }
      }
    }
  }

  __forceinline__ float last_factor(int) const { return tensor_scale * Decoder::kShortfall; }
};

}  // namespace mircuda
