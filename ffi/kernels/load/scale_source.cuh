// The source of the scales that a scaling reads from the stages; see sources.cuh.
#pragma once

#include "load/weights.cuh"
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

// TMA brings those that lie in bulk or in boxes. A helper warp copies any other columns' scales.
// As in scaling.cuh, the rows are wgmma's A side.
template <class Scaling, int Rows, int Columns, int Stages>
struct ScaleSource {
  using Layout = StagedScales<Scaling, Rows, Columns>;
  using Stage = typename Layout::Stage;
  static constexpr int kHelperWarps = Scaling::kStaged && !Scaling::kBulk;
  static constexpr int kArrivals = 32 * kHelperWarps;

  // There is room for one box, which must have been read before the next group's first block loads.
  static_assert(!Scaling::kBoxed || (Stages <= kGroupBlocks && !Scaling::kStaged));

  struct Tiles {
    Stage stages[Scaling::kStaged || Scaling::kBulk ? Stages : 1];
  };

  const GemmArguments& arguments;
  Tiles& tiles;
  const Tile& tile;
  BulkScales<Rows> rows{arguments.a, tile.a_matrix, tile.a_row};
  BulkScales<Columns> columns{arguments.b, tile.b_matrix, tile.b_row};

  static __forceinline__ void prefetch_maps(const GemmArguments& arguments) {
    if constexpr (Scaling::kBoxed) prefetch_map(arguments.a_scales_map);
  }

  static __forceinline__ bool has_box(int k) { return Scaling::kBoxed && k % kGroupBlocks == 0; }

  __forceinline__ int bytes(int k) const {
    if constexpr (Scaling::kBulk) return rows.bytes + (Scaling::kStaged ? columns.bytes : 0);
    return has_box(k) * sizeof(Tiles);
  }

  __forceinline__ void load(int k, int stage, Barrier& full) const {
    if (has_box(k)) {
      tma_load(&tiles, arguments.a_scales_map, {k, tile.a_row, tile.a_matrix}, full, Reuse::likely);
    }
    if constexpr (Scaling::kBulk) {
      rows.load(tiles.stages[stage] + Layout::kFirstRow, k, full);
      if constexpr (Scaling::kStaged) columns.load(tiles.stages[stage], k, full);
    }
  }

  // Copies the scales of each operand in the list, however they lie, and arrives once for each
  // lane. Every copy instruction slows the tensor cores a little, so scales that lie in aligned
  // runs of four are copied four at a time.
  template <class List, class Ring>
  static __forceinline__ void help(Stage* stages, const List& list, const Tile& tile, Ring& ring) {
    bool in_fours = Columns / List::kCount > 32;
#pragma unroll
    for (int i = 0; i < List::kCount; ++i) in_fours = in_fours && list.view(i).scales.in_fours;
    in_fours ? copy_columns<4>(stages, list, tile, ring)
             : copy_columns<1>(stages, list, tile, ring);
  }

  template <int Width, class List, class Ring>
  static __forceinline__ void copy_columns(Stage* stages, const List& list, const Tile& tile,
                                           Ring& ring) {
    constexpr int kPart = Columns / List::kCount, kCopies = ceil_div(kPart, 32 * Width);
    // The offsets are for the first operand's matrix, and the others' scales lie alike.
    const OperandView& first = list.view(0);
    const float* starts[List::kCount];
#pragma unroll
    for (int i = 0; i < List::kCount; ++i) {
      starts[i] = list.view(i).scales.data +
                  (list.matrix(i, tile) - tile.b_matrix) * first.scales.batch_stride;
    }
    int offsets[kCopies];
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      int column = tile.b_row + (i * 32 + lane_index()) * Width;
      offsets[i] = scale_offset(first, tile.b_matrix, min(column, first.rows - Width));
    }
#pragma unroll 1
    for (int k = tile.k_begin; k < tile.k_end; ++k, ring.advance()) {
      ring.wait_until_empty();
      if (!Scaling::kFinishes || k == tile.k_end - 1) {
#pragma unroll 1
        for (int part = 0; part < List::kCount; ++part) {
          const float* scales = element_at(starts, part) + k * first.scales.k_stride;
#pragma unroll
          for (int i = 0; i < kCopies; ++i) {
            int column = (i * 32 + lane_index()) * Width;
            float* target = &stages[ring.stage][part * kPart + column];
            if (column < kPart) copy_async<Width * 4>(target, scales + offsets[i]);
          }
        }
      }
      ring.full().arrive_after_copies();
    }
  }
};

}  // namespace mircuda
