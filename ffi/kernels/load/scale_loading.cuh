// How scales reach the stages, for the scalings that read them there.
#pragma once

#include "mainloop/scaling.cuh"

namespace mircuda {

// One operand's scales for a tile, if they lie `in_fours`: in each block they are one run of
// memory, which the thread that drives TMA sends for. Rows past the edge keep whatever the stage
// held.
template <int Rows>
struct BulkScales {
  const ScaleView& scales;
  int offset;
  int bytes;

  __forceinline__ BulkScales(const OperandView& operand, int matrix, int row)
      : scales(operand.scales),
        offset(matrix * scales.batch_stride + row),
        bytes(min(Rows, operand.rows - row) * 4) {}

  __forceinline__ void load(float* target, int k, Barrier& barrier) const {
    bulk_load(target, scales.data + (offset + k * scales.k_stride), bytes, barrier);
  }
};

// The job of the warp that copies a tile's column scales into the stages, however they lie; it
// arrives once for each of its lanes. Every copy instruction slows the tensor cores a little, so
// scales that lie in aligned runs of four are copied four at a time. If `Gated`, half are those of
// `up`.
template <class Scaling, bool Gated = false, int Columns, class Ring>
__forceinline__ void stage_column_scales(float (*staged)[Columns], const OperandView& b,
                                         const Tile& tile, Ring& ring,
                                         const OperandView* up = nullptr, int batch = 0) {
  constexpr int kPart = Columns / (1 + Gated);
  // The offsets below are for b's matrix, and the two weights' scales lie alike.
  const float* up_scales = nullptr;
  if constexpr (Gated) {
    up_scales = up->scales.data + (matrix_of(*up, batch) - tile.b_matrix) * b.scales.batch_stride;
  }
  auto copy_all = [&]<int Width>() {
    constexpr int kCopies = ceil_div(kPart, 32 * Width);
    int offsets[kCopies];
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      int column = tile.b_row + (i * 32 + lane_index()) * Width;
      offsets[i] = scale_offset(b, tile.b_matrix, min(column, b.rows - Width));
    }
#pragma unroll 1
    for (int k = tile.k_begin; k < tile.k_end; ++k, ring.advance()) {
      ring.wait_until_empty();
      if (!Scaling::kFinishes || k == tile.k_end - 1) {
#pragma unroll 1
        for (int part = 0; part <= Gated; ++part) {
          const float* scales = (part ? up_scales : b.scales.data) + k * b.scales.k_stride;
#pragma unroll
          for (int i = 0; i < kCopies; ++i) {
            int column = (i * 32 + lane_index()) * Width;
            float* target = &staged[ring.stage][part * kPart + column];
            if (column < kPart) copy_async<Width * 4>(target, scales + offsets[i]);
          }
        }
      }
      ring.full().arrive_after_copies();
    }
  };
  if (kPart > 32 && b.scales.in_fours && (!Gated || up->scales.in_fours)) {
    copy_all.template operator()<4>();
  } else {
    copy_all.template operator()<1>();
  }
}

}  // namespace mircuda
