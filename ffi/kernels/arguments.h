// What the handlers pass to the kernels. The host compiler and NVRTC both read this file, so it
// includes nothing.
#pragma once

namespace mircuda {

// The driver's CUtensorMap: how TMA walks one array.
struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};

// Divides a value below 2^31 with one multiplication; the GPU has no integer divider.
struct Divisor {
  unsigned value;
  unsigned multiplier;
  unsigned shift;
};

// The scale of `row` in the 128-wide block `k` of the contraction is
// data[batch * batch_stride + (row >> row_shift) * row_stride + k * k_stride].
// A stride is zero where one scale covers the whole axis.
struct ScaleView {
  const float* data;
  int batch_stride;
  int row_stride;
  int k_stride;
  int row_shift;
};

// One side of a product: [batch, rows, K], whichever way it lies in memory.
struct OperandView {
  TensorMap map;
  ScaleView scales;
  int rows;
  int matrices;        // 1 if every batch entry reads the same matrix
  const int* matrix;   // if set, the one matrix of the stack that is read
};

// The order of tiles: bands of tile rows, each swept column by column.
struct TileOrder {
  int tiles;
  int columns;
  Divisor per_batch;
  Divisor per_band;
  Divisor band_height;
  Divisor last_band_height;
  int full_bands;
};

// result[batch, a.rows, b.rows] = a * b^T
struct GemmArguments {
  OperandView a;
  OperandView b;
  TensorMap result_map;
  void* result;
  TileOrder order;
  int k_blocks;
};

struct PortableArguments {
  const void* a;
  const void* b;
  void* result;
  long long a_batch_stride;
  long long b_batch_stride;
  int a_pitch;
  int b_pitch;
  int m;
  int n;
  int k;
};

// One quantized copy of the input. Its scales lie in the input's order of axes.
struct QuantizedView {
  unsigned char* values;
  float* scales;
  const float* maxima;  // shaped like `scales`, where a block is larger than the kernel's tile
  int scale_rows;
  int scale_columns;
};

struct QuantizeArguments {
  const void* input;
  QuantizedView straight;
  QuantizedView transposed;
  int rows;
  int columns;
};

}  // namespace mircuda
