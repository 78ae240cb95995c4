// How quantized operands' scales enter the sum. Here "rows" are wgmma's A side and "columns" its B
// side.
//
// A scaling has four hooks, which the main loop calls:
//   start(a, b, tile)                       before a tile; it may prefetch
//   next_block(k)                           while block k's first wgmma runs
//   promote(sum, partial, first, staged)    adds one block's FP8 partial sums, for the columns from
//                                           `first` on, to the f32 accumulators
//   finish(sum, staged)                     after the last block
// `staged` is the stage's copy of the column scales, for a scaling with kStagesColumns.
#pragma once

#include "scheduler.cuh"

namespace mircuda {

enum ScalingKind { unscaled, block_scaled, column_scaled, outer_scaled };

// Rows past the edge read the last row's scale: their results are never stored.
__forceinline__ int scale_offset(const OperandView& operand, int matrix, int row) {
  const ScaleView& scales = operand.scales;
  return matrix * scales.batch_stride +
         (min(row, operand.rows - 1) >> scales.row_shift) * scales.row_stride;
}

// The first of the two rows whose accumulators this thread holds; the other is 8 further on.
__forceinline__ int accumulator_row() { return threadIdx.x / 32 * 16 + lane_index() / 4; }

// One row's scales, block after block, straight from global memory in any layout. The four lanes of
// a quad each hold one of four consecutive blocks, and have the next four on the way.
struct ScaleStream {
  int offset;
  float current;
  float ahead;

  __forceinline__ void start(const OperandView& operand, int matrix, int row, const Tile& tile) {
    offset = scale_offset(operand, matrix, row);
    fetch(operand.scales, tile.k_begin, tile);
  }

  __forceinline__ void next_block(const ScaleView& scales, int k, const Tile& tile) {
    if ((k - tile.k_begin) % 4 == 0) {
      current = ahead;
      fetch(scales, k + 4, tile);
    }
  }

  // Block k's scale in the stream of quad `quad`.
  __forceinline__ float of_quad(int quad, int k, const Tile& tile) const {
    return __shfl_sync(~0u, current, quad * 4 + (k - tile.k_begin) % 4);
  }

  __forceinline__ void fetch(const ScaleView& scales, int first, const Tile& tile) {
    int k = first + lane_index() % 4;
    if (k < tile.k_end) ahead = __ldg(scales.data + (offset + k * scales.k_stride));
  }
};

// The scales of this thread's two rows in the current block.
struct RowScales {
  ScaleStream streams[2];
  float scale[2];

  __forceinline__ void start(const OperandView& a, const Tile& tile) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      streams[i].start(a, tile.a_matrix, tile.a_row + accumulator_row() + i * 8, tile);
    }
  }

  __forceinline__ void next_block(const OperandView& a, int k, const Tile& tile) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      streams[i].next_block(a.scales, k, tile);
      scale[i] = streams[i].of_quad(lane_index() / 4, k, tile);
    }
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

// What the scalings share: the operands, and hooks that apply no scale.
struct Unscaled {
  static constexpr bool kStagesColumns = false;
  static constexpr bool kChangesWithK = false;

  const OperandView& a;
  const OperandView& b;

  __forceinline__ void start(const Tile&) {}

  __forceinline__ void next_block(int, const Tile&) {}

  template <int Count>
  __forceinline__ void promote(float* sum, const float (&partial)[Count], int first, const float*) {
#pragma unroll
    for (int i = 0; i < Count; ++i) sum[first / 2 + i] += partial[i];
  }

  template <Type A, int Count>
  __forceinline__ void finish(float (&)[Count], const float*) {}
};

// In every block, a scale for each row and one for each 128 columns: one FMA per accumulator.
template <int Columns>
struct BlockScaled : Unscaled {
  // The widest run of a tile's columns that never crosses a multiple of 128.
  static constexpr int kRun = Columns % 128 == 0 ? 128 : Columns % 64 == 0 ? 64 : 32;
  static constexpr int kRuns = Columns / kRun;
  static_assert(Columns % kRun == 0 && kRuns <= 8, "each run takes one quad's stream");

  RowScales rows;
  ScaleStream runs;
  float run_scale[kRuns];

  __forceinline__ void start(const Tile& tile) {
    rows.start(a, tile);
    runs.start(b, tile.b_matrix, tile.b_row + min(lane_index() / 4, kRuns - 1) * kRun, tile);
  }

  __forceinline__ void next_block(int k, const Tile& tile) {
    rows.next_block(a, k, tile);
    runs.next_block(b.scales, k, tile);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) run_scale[run] = runs.of_quad(run, k, tile);
  }

  template <int Count>
  __forceinline__ void promote(float* sum, const float (&partial)[Count], int first, const float*) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      int at = first / 2 + i;
      sum[at] += rows.scale[i / 2 % 2] * run_scale[at * 2 / kRun] * partial[i];
    }
  }
};

// In every block, a scale for each row and each column: two operations per accumulator.
struct ColumnScaled : Unscaled {
  static constexpr bool kStagesColumns = true;
  static constexpr bool kChangesWithK = true;

  RowScales rows;

  __forceinline__ void start(const Tile& tile) { rows.start(a, tile); }

  __forceinline__ void next_block(int k, const Tile& tile) { rows.next_block(a, k, tile); }

  template <int Count>
  __forceinline__ void promote(float* sum, const float (&partial)[Count], int first,
                               const float* staged) {
#pragma unroll
    for (int i = 0; i < Count; i += 4) {
      float2 columns = staged_scales(staged, first / 2 + i);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float scaled = partial[i + j] * (j % 2 ? columns.y : columns.x);
        sum[first / 2 + i + j] += rows.scale[j / 2] * scaled;
      }
    }
  }
};

// A scale for each row and each column that holds for all of K, applied once at the end.
struct OuterScaled : Unscaled {
  static constexpr bool kStagesColumns = true;

  float row_scale[2];

  __forceinline__ void start(const Tile& tile) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      int row = tile.a_row + accumulator_row() + i * 8;
      row_scale[i] = __ldg(a.scales.data + scale_offset(a, tile.a_matrix, row));
    }
  }

  template <Type A, int Count>
  __forceinline__ void finish(float (&sum)[Count], const float* staged) {
#pragma unroll
    for (int i = 0; i < Count; i += 4) {
      float2 columns = staged_scales(staged, i);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float value = A == s8 ? __int2float_rn(__float_as_int(sum[i + j])) : sum[i + j];
        sum[i + j] = value * (j % 2 ? columns.y : columns.x) * row_scale[j / 2];
      }
    }
  }
};

template <ScalingKind Kind, int Columns>
using ScalingFor =
    Choose<Kind == block_scaled, BlockScaled<Columns>,
           Choose<Kind == column_scaled, ColumnScaled,
                  Choose<Kind == outer_scaled, OuterScaled, Unscaled>>>;

// The job of the warp that copies column scales into the stages. Word-sized copies put no demand on
// the scales' layout or alignment, as TMA would. Each lane counts as one arrival.
template <class Scaling, int Columns, class Ring>
__forceinline__ void stage_column_scales(float (*staged)[Columns], const OperandView& b,
                                         const Tile& tile, Ring& ring) {
  constexpr int kPerLane = ceil_div(Columns, 32);
  int offsets[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    offsets[i] = scale_offset(b, tile.b_matrix, tile.b_row + i * 32 + lane_index());
  }
#pragma unroll 1
  for (int k = tile.k_begin; k < tile.k_end; ++k, ring.advance()) {
    ring.wait_until_empty();
    if (Scaling::kChangesWithK || k == tile.k_end - 1) {
      const float* scales = b.scales.data + k * b.scales.k_stride;
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        int column = i * 32 + lane_index();
        if (column < Columns) copy_word_async(&staged[ring.stage][column], scales + offsets[i]);
      }
    }
    ring.full().arrive_after_copies();
  }
}

}  // namespace mircuda
