// How quantized operands' scales enter the sum. Here "rows" are wgmma's A side and "columns" its B
// side. Scales may lie in any layout, with any alignment.
//
// A scaling has these hooks:
//   start(tile)                         finds a tile's scales, and fetches the first group's
//   fetch(k, tile)                      sends for those of the group of four blocks from k on
//   next_group()                        makes the fetched group the current one
//   factors(block)                      what `promote` needs for that block of the current group
//   promote(sum, partial, first, ...)   adds one block's FP8 partial sums, for the columns from
//                                       `first` on, to the f32 accumulators
//   finish(sum, staged)                 after the last block
// `staged` is the stage's copy of a scale for each column, if the scaling is `kStaged`. If it is
// `kBulk`, the stage has the rows' scales too, and the main loop puts those in the factors.
#pragma once

#include "ptx/wgmma.cuh"
#include "schedule/tile.cuh"

namespace mircuda {

enum ScalingKind { unscaled, block_scaled, column_scaled, outer_scaled };

// How the rows' scales reach the warps that multiply. Each warp may stream its own from global
// memory. TMA may bring a block's in bulk, if they are one run of memory; or a group's as one box,
// if each row's lie together.
enum class RowScales { streamed, bulk, boxed };

template <class Config>
constexpr RowScales kRowScalesOf = Config::boxed_scales  ? RowScales::boxed
                                   : Config::bulk_scales ? RowScales::bulk
                                                         : RowScales::streamed;

constexpr int kGroupBlocks = 4;

// A stage's scales: the columns' come first, and then the rows'. Or else a box.
template <class Scaling, int Rows, int Columns>
struct StagedScales {
  static constexpr int kFirstRow = Scaling::kStaged ? Columns : 0;
  using Stage = float[Scaling::kBoxed  ? Rows * kGroupBlocks
                      : Scaling::kBulk ? kFirstRow + Rows
                                       : Columns];
};

// Rows past the edge read the last row's scale: their results are never stored.
__forceinline__ int scale_offset(const OperandView& operand, int matrix, int row) {
  const ScaleView& scales = operand.scales;
  return matrix * scales.batch_stride +
         (min(row, operand.rows - 1) >> scales.row_shift) * scales.row_stride;
}

// An ordinary load, which the compiler may not delay past a barrier as it does a read-only one.
__forceinline__ float load_scale(const ScaleView& scales, int offset) {
  float scale;
  asm volatile("ld.global.f32 %0, [%1];" : "=f"(scale) : "l"(scales.data + offset) : "memory");
  return scale;
}

// One row's scales, straight from global memory. The four lanes of a quad each hold one block of
// the current group, and have the next group's on the way. Passing them through shared memory with
// cp.async instead made large products 7% slower.
struct ScaleStream {
  int offset;
  float current;
  float ahead;

  __forceinline__ void start(const OperandView& operand, int matrix, int row, const Tile& tile) {
    offset = scale_offset(operand, matrix, row);
    fetch(operand.scales, tile.k_begin, tile);
  }

  __forceinline__ void next_group() { current = ahead; }

  __forceinline__ float of_quad(int quad, int block) const {
    return __shfl_sync(~0u, current, quad * 4 + block);
  }

  __forceinline__ void fetch(const ScaleView& scales, int first, const Tile& tile) {
    int k = min(first + lane_index() % 4, tile.k_end - 1);
    ahead = load_scale(scales, offset + k * scales.k_stride);
  }
};

// The scales of the two columns that accumulators i to i + 3 lie in. The load is volatile so that
// the compiler does not gather all of a tile's in registers first.
__forceinline__ float2 staged_scales(const float* staged, int i) {
  float2 pair;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
               : "=f"(pair.x), "=f"(pair.y)
               : "r"(shared_address(staged) + lane_index() % 4 * 8 + i * 8)
               : "memory");
  return pair;
}

// The scales of this thread's two rows.
__forceinline__ float2 staged_row_scales(const float* staged) {
  float2 pair;
  asm volatile("ld.shared.f32 %0, [%2]; ld.shared.f32 %1, [%2 + 32];"
               : "=f"(pair.x), "=f"(pair.y)
               : "r"(shared_address(staged + accumulator_row()))
               : "memory");
  return pair;
}

// One row's scales for a whole group.
__forceinline__ void read_boxed_scales(float (&scales)[kGroupBlocks], const float* row) {
  asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(scales[0]), "=f"(scales[1]), "=f"(scales[2]), "=f"(scales[3])
               : "r"(shared_address(row))
               : "memory");
}

// No scales. The other scalings inherit the hooks that they do not need.
struct Unscaled {
  static constexpr bool kStaged = false;
  static constexpr bool kBulk = false;
  static constexpr bool kBoxed = false;
  static constexpr bool kFinishes = false;  // if so, only the last block's stage has scales

  struct Factors {};

  const OperandView& a;
  const OperandView& b;

  __forceinline__ void start(const Tile&) {}

  __forceinline__ void fetch(int, const Tile&) {}

  __forceinline__ void next_group() {}

  __forceinline__ Factors factors(int) const { return {}; }

  template <int Count>
  static __forceinline__ void promote(float* sum, const float (&partial)[Count], int first, Factors,
                                      const float*) {
#pragma unroll
    for (int i = 0; i < Count; ++i) sum[first / 2 + i] += partial[i];
  }
};

// What the two scalings with a scale for each row in every block share.
template <RowScales Route>
struct RowScaled : Unscaled {
  ScaleStream rows[2];

  __forceinline__ void start(const Tile& tile) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      rows[i].start(a, tile.a_matrix, tile.a_row + accumulator_row() + i * 8, tile);
    }
  }

  __forceinline__ void fetch(int k, const Tile& tile) {
#pragma unroll
    for (ScaleStream& row : rows) row.fetch(a.scales, k, tile);
  }

  __forceinline__ void next_group() {
#pragma unroll
    for (ScaleStream& row : rows) row.next_group();
  }

  __forceinline__ float2 factors(int block) const {
    return {rows[0].of_quad(lane_index() / 4, block), rows[1].of_quad(lane_index() / 4, block)};
  }
};

template <>
struct RowScaled<RowScales::bulk> : Unscaled {
  static constexpr bool kBulk = true;

  __forceinline__ float2 factors(int) const { return {}; }

  __forceinline__ float2 read_rows(const float* staged, int) { return staged_row_scales(staged); }
};

// The box comes with the first block of its group.
template <>
struct RowScaled<RowScales::boxed> : Unscaled {
  static constexpr bool kBoxed = true;

  float rows[2][kGroupBlocks];

  __forceinline__ float2 factors(int) const { return {}; }

  __forceinline__ float2 read_rows(const float* box, int block) {
#pragma unroll
    for (int i = 0; i < 2 && block == 0; ++i) {
      read_boxed_scales(rows[i], box + (accumulator_row() + i * 8) * kGroupBlocks);
    }
    return {rows[0][block], rows[1][block]};
  }
};

// In every block, a scale for each row and one for each 128 columns: one FMA per accumulator.
// The tile's columns come from so many `Weights`; see weight_scaling.cuh.
template <int Columns, RowScales Route, int Weights = 1>
struct BlockScaled : RowScaled<Route> {
  using Rows = RowScaled<Route>;
  using Rows::b;

  // The widest run of a tile's columns that never crosses a multiple of 128.
  static constexpr int kPart = Columns / Weights;
  static constexpr int kRun = kPart % 128 == 0 ? 128 : kPart % 64 == 0 ? 64 : 32;
  static constexpr int kRuns = Columns / kRun;
  static_assert(kPart % kRun == 0 && kRuns <= 8, "each run takes one quad's stream");

  struct Factors {
    float2 rows;
    float runs[kRuns];
  };

  ScaleStream runs;

  __forceinline__ void start(const Tile& tile) {
    Rows::start(tile);
    runs.start(b, tile.b_matrix, tile.b_row + min(lane_index() / 4, kRuns - 1) * kRun, tile);
  }

  __forceinline__ void fetch(int k, const Tile& tile) {
    Rows::fetch(k, tile);
    runs.fetch(b.scales, k, tile);
  }

  __forceinline__ void next_group() {
    Rows::next_group();
    runs.next_group();
  }

  __forceinline__ Factors factors(int block) const {
    Factors factors{Rows::factors(block)};
#pragma unroll
    for (int run = 0; run < kRuns; ++run) factors.runs[run] = runs.of_quad(run, block);
    return factors;
  }

  template <int Count>
  static __forceinline__ void promote(float* sum, const float (&partial)[Count], int first,
                                      const Factors& factors, const float*) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      int at = first / 2 + i;
      float row = i & 2 ? factors.rows.y : factors.rows.x;
      sum[at] += row * factors.runs[at * 2 / kRun] * partial[i];
    }
  }
};

// In every block, a scale for each row and each column: two operations per accumulator.
template <RowScales Route>
struct ColumnScaled : RowScaled<Route> {
  static constexpr bool kStaged = true;

  struct Factors {
    float2 rows;
  };

  __forceinline__ Factors factors(int block) const { return {RowScaled<Route>::factors(block)}; }

  template <int Count>
  static __forceinline__ void promote(float* sum, const float (&partial)[Count], int first,
                                      const Factors& factors, const float* staged) {
    float2 rows = factors.rows;
#pragma unroll
    for (int i = 0; i < Count; i += 4) {
      float2 columns = staged_scales(staged, first / 2 + i);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float scale = (j & 2 ? rows.y : rows.x) * (j & 1 ? columns.y : columns.x);
        sum[first / 2 + i + j] += scale * partial[i + j];
      }
    }
  }
};

// A scale for each row and each column that holds for all of K, applied once at the end.
struct OuterScaled : Unscaled {
  static constexpr bool kStaged = true;
  static constexpr bool kFinishes = true;

  float2 rows;

  __forceinline__ void start(const Tile& tile) {
    int row = tile.a_row + accumulator_row();
    rows = {load_scale(a.scales, scale_offset(a, tile.a_matrix, row)),
            load_scale(a.scales, scale_offset(a, tile.a_matrix, row + 8))};
  }

  template <Type A, int Count>
  __forceinline__ void finish(float (&sum)[Count], const float* staged) const {
#pragma unroll
    for (int i = 0; i < Count; i += 4) {
      float2 columns = staged_scales(staged, i);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float value = A == s8 ? __int2float_rn(__float_as_int(sum[i + j])) : sum[i + j];
        sum[i + j] = (j & 2 ? rows.y : rows.x) * (j & 1 ? columns.y : columns.x) * value;
      }
    }
  }
};

template <ScalingKind Kind, int Columns, RowScales Route = RowScales::streamed>
using ScalingFor = Choose<Kind == block_scaled, BlockScaled<Columns, Route>,
                          Choose<Kind == column_scaled, ColumnScaled<Route>,
                                 Choose<Kind == outer_scaled, OuterScaled, Unscaled>>>;

}  // namespace mircuda
