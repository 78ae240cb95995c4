// Gathers an operand's tokens, which Hopper's TMA cannot: the product's token i is the line
// `picks[i]` of an array, so that no copy in the groups' order need exist.
//
// Two spare warps copy with cp.async. Eight lanes bring a line's 128 bytes to where TMA's swizzle
// would put them, and each lane arrives on the stage's barrier once its copies have landed. As in
// QuACK's gathering kernels, only that barrier stands between the copies and wgmma.
#pragma once

#include "load/sources.cuh"
#include "mainloop/scaling.cuh"
#include "ptx/copies.cuh"

namespace mircuda {

template <class Config>
constexpr bool kGathersA = requires { requires Config::a_gathered; };

template <class Config>
constexpr bool kGathersB = requires { requires Config::b_gathered; };

constexpr int kGatherers = 64;  // threads

// What is left of a source, for the thread that drives TMA, if the gatherers do its work.
struct LeftToGatherers {
  template <class... Anything>
  __forceinline__ LeftToGatherers(const Anything&...) {}

  static __forceinline__ void prefetch_maps(const GemmArguments&) {}
  __forceinline__ int bytes(int) const { return 0; }
  __forceinline__ void load(int, int, Barrier&) const {}
};

template <bool IsGathered, class Source>
using ByTma = Choose<IsGathered, LeftToGatherers, Source>;

// Whatever a pick is, this is a line of the array.
__forceinline__ Word line_at(const GatherView& source, int pick) {
  return min(max(pick, 0), source.lines - 1);
}

// One of the gathering threads. It has the same 16 bytes of every eighth line of a stage.
struct Gatherer {
  const GatherView& source;
  Word thread = find_thread();

  // The gatherers are a warpgroup's odd warps. This is volatile so that what derives from it is
  // worked out afresh for each tile, and takes no registers in between.
  static __forceinline__ Word find_thread() {
    Word index;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
    return index / 64 % 2 * 32 + index % 32;
  }

  __forceinline__ int first_line() const { return thread / 8; }
  __forceinline__ int first_byte() const { return thread % 8 * 16; }

  __forceinline__ Word target(const void* tile) const {
    return shared_address(tile) + swizzled<128>(first_line(), first_byte());
  }

  template <class Ring>
  static __forceinline__ void hand_over(Ring& ring) {
    ring.full().arrive_after_copies();
    ring.advance();
  }
};

// The warps that multiply find a token's one scale themselves.
struct GatheredOuterScaled : OuterScaled {
  const GatherView& source;

  __forceinline__ void start(const Tile& tile) {
    auto scale = [&](int row) {
      Word line = line_at(source, source.picks[min(row, a.rows - 1)]);
      return load_scale(a.scales, line * a.scales.row_stride);
    };
    rows = {scale(tile.a_row + accumulator_row()), scale(tile.a_row + accumulator_row() + 8)};
  }
};

// Along rows: a tile's tokens are the same for all of K, so their lines wait in registers. Rows
// past the group's end get the first token, or keep what the stage held. The gatherers also bring
// any scales that lie in the stages.
template <class Config>
struct RowGatherer : Gatherer {
  using Weights = WeightList<Config>;
  static constexpr int kLines = Config::tile_m / 8;
  static constexpr int kScaleRows = Config::tile_m / kGatherers;
  static constexpr bool kHasRowScales = Config::bulk_scales || Config::boxed_scales;
  static_assert(kHasRowScales == (Config::scaling == block_scaled));
  static_assert(Config::scaling != column_scaled);

  template <class Stage, class ScaleStage, class Ring>
  __forceinline__ void fill(const ArgumentsFor<Config>& arguments, Stage* stages,
                            ScaleStage* scale_stages, const Tile& tile, Ring& ring) const {
    Word lines[kLines], scale_offsets[kScaleRows];
    find_lines<8>(lines, tile.a_row + first_line(), tile.a_end);
    if constexpr (kHasRowScales) {
      find_lines<kGatherers>(scale_offsets, tile.a_row + thread, tile.a_end);
#pragma unroll
      for (Word& offset : scale_offsets) offset *= arguments.a.scales.row_stride;
    }
    const Byte* column = source.data + first_byte();
#pragma unroll 1
    for (int k = 0; k < tile.k_end; ++k, column += 128) {
      ring.wait_until_empty();
      copy_lines(target(stages + ring.stage), column, lines, tile.a_end - tile.a_row,
                 k * 128 + first_byte() >= source.line_bytes);
      if constexpr (kHasRowScales) {
        float* scales = scale_stages[Config::boxed_scales ? 0 : ring.stage];
        copy_row_scales(scales, arguments.a.scales, scale_offsets, k);
      }
      if (Config::scaling == outer_scaled && k + 1 == tile.k_end) break;
      hand_over(ring);
    }
    // These come with the last block, by when the lines' registers are free.
    if (Config::scaling == outer_scaled && tile.k_end > 0) {
      copy_column_scales(scale_stages[ring.stage], Weights{arguments}, tile);
      hand_over(ring);
    }
  }

  // Of rows so many `Apart`.
  template <int Apart, int Count>
  __forceinline__ void find_lines(Word (&lines)[Count], int row, int end) const {
    const int* picks = source.picks + row;
#pragma unroll
    for (int i = 0; i < Count; ++i)
      lines[i] = load_bits<s32>(picks, i * Apart, i * Apart < end - row);
#pragma unroll
    for (Word& line : lines) line = line_at(source, line);
  }

  __forceinline__ void copy_row_scales(float* staged, const ScaleView& scales,
                                       const Word (&offsets)[kScaleRows], int k) const {
#pragma unroll
    for (int i = 0; i < kScaleRows; ++i) {
      int row = i * kGatherers + thread;
      if constexpr (Config::boxed_scales) {
        const float* box = scales.data + (offsets[i] + k);
        if (k % kGroupBlocks == 0) copy_async<16>(staged + row * kGroupBlocks, box);
      } else {
        copy_async<4>(staged + row, scales.data + (offsets[i] + k * scales.k_stride));
      }
    }
  }

  __forceinline__ void copy_column_scales(float* staged, Weights weights, const Tile& tile) const {
#pragma unroll 1
    for (int column = thread; column < Weights::kRows; column += kGatherers) {
      int offset = scale_offset(weights.view(0), tile.b_matrix, tile.b_row + column);
#pragma unroll
      for (int i = 0; i < Weights::kCount; ++i) {
        copy_async<4>(staged + i * Weights::kRows + column, weights.view(i).scales.data + offset);
      }
    }
  }

  // It stops only at a few heights, since a condition for each copy would take more registers.
  __forceinline__ void copy_lines(Word first, const Byte* column, const Word (&lines)[kLines],
                                  int rows, bool is_past_edge) const {
    // With a pitch that is known before the loop, ptxas takes three instructions for an address.
    Word pitch = is_past_edge ? 0 : source.line_bytes;
#pragma unroll
    for (int i = 0; i < kLines; ++i) {
      if ((i == 1 || i == 4 || i == 8) && i * 8 >= rows) break;
      copy_or_clear(first + i * 1024, column + 1ull * lines[i] * pitch, is_past_edge);
    }
  }
};

// Along the contraction: each block of K has 64 other tokens, with a line in each of the tile's
// panels. The block that is not full comes first and begins with zeros, as in the other operand;
// see OperandTile::window_corner.
struct DepthGatherer : Gatherer {
  // Loads return behind the copies before them, so a lane fetches its picks so many blocks ahead.
  static constexpr int kAhead = 4;

  template <class Stage, class Ring>
  __forceinline__ void fill(Stage* stages, int first_row, const Tile& tile, Ring& ring) const {
    constexpr int kPanels = Stage::kRows / 64;
    Word byte = first_row * 2 + first_byte();
    int room = source.line_bytes - byte;
    const Byte* column = source.data + byte;
    // Lanes 4 * i to 4 * i + 3 fetch for the warp's i-th copy.
    int token =
        tile.tokens.end - tile.k_end * 64 + lane_index() / 4 * 8 + thread / 32 * 4 + thread % 4;
    int zeros = (tile.tokens.begin - tile.tokens.end & 63) - first_line();
    int ahead[kAhead], picks[kAhead];
    auto fetch = [&] {
#pragma unroll
      for (int i = 0; i < kAhead; ++i, token += 64) {
        ahead[i] = load_bits<s32>(source.picks, token,
                                  token >= tile.tokens.begin && token < tile.tokens.end);
      }
    };
    fetch();
#pragma unroll 1
    for (int k = 0; k < tile.k_end; ++k, zeros = 0) {
      if (k % kAhead == 0) {
#pragma unroll
        for (int i = 0; i < kAhead; ++i) picks[i] = line_at(source, ahead[i]);
        fetch();
      }
      int pick = element_at(picks, k % kAhead);
      // The copies are bound by how fast these two warps issue them, so nothing waits in between.
      Word lines[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) lines[i] = __shfl_sync(~0u, pick, i * 4 + lane_index() / 8);
      ring.wait_until_empty();
      Word first = target(stages + ring.stage);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const Byte* line = column + 1ull * lines[i] * source.line_bytes;
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) {
          copy_or_clear(first + panel * Stage::kPanelBytes + i * 1024, line + panel * 128,
                        i * 8 < zeros, panel * 128 < room);
        }
      }
      hand_over(ring);
    }
  }
};

}  // namespace mircuda
