// How the quantize and pointwise families divide a matrix: a block takes a 128 x 128 tile, and each
// of its 256 threads an 8 x 8 patch of that.
#pragma once

#include "types.cuh"

namespace mircuda {

// Where a block's tile is.
struct Place {
  int matrix;
  int row;
  int column;
  int row_end;   // rows from here on read as zeros
  int copy_row;  // where `row` goes in the transposed copy
};

__forceinline__ int patch_row() { return threadIdx.x / 16; }
__forceinline__ int patch_column() { return threadIdx.x % 16; }

}  // namespace mircuda
