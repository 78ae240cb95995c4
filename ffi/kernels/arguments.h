// What the handlers pass to the kernels. The host compiler and NVRTC both read this file, so it
// includes no library.
#pragma once

#include "tail.h"

namespace mircuda {

// The driver's CUtensorMap: how TMA walks one array.
struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};

// A stage holds this much of the contraction for every row, in the type that is multiplied.
constexpr int kStageBits = 1024;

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
  bool in_fours;  // four consecutive rows' scales always make one aligned 16 bytes
};

// One side of a product: [batch, rows, K], whichever way it lies in memory.
struct OperandView {
  ScaleView scales;
  int rows;
  int matrices;       // 1 if every batch entry reads the same matrix
  const int* matrix;  // if set, the one matrix of the stack that is read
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
  int last_row;  // the furthest that a tile starts
  int last_column;
};

struct ByteRange {
  const unsigned char* data;
  unsigned size;
};

constexpr int kMostHeadStartBlocks = 4;

// What to prefetch; see head_start.cuh.
struct HeadStart {
  ByteRange small_arrays[3];
  const unsigned char* b;
  long long pitch;
  int lines;
  int blocks;  // of K; none if the matrix of b is not known before the previous kernel ends
};

struct alignas(8) Span {
  int begin;
  int end;
};

// How a ragged product's `rows` divide: first those that are skipped, if any, then `count` groups.
struct GroupView {
  const int* sizes;
  const int* skipped;
  int count;
  int rows;
};

// The last `tiles` of the order each give `pieces` pieces, of so many `blocks` of K, to the grid's
// first clusters, the `helpers`. See split_k.cuh.
struct Split {
  Divisor tiles;
  int pieces;
  int blocks;
  int helpers;
  float* sums;
};

// An array of so many `lines`, of which a ragged product's token i is the line `picks[i]`.
struct GatherView {
  const unsigned char* data;
  const int* picks;
  int lines;
  unsigned line_bytes;
};

// A warp's sums for one piece are followed by a line of this many floats, which holds their flag.
constexpr int kFlagFloats = 32;

// One quantized copy of a matrix.
struct QuantizedView {
  unsigned char* values;
  float* scales;
  const float* maxima;  // shaped like `scales`, where a block is larger than the kernel's tile
  int scale_rows;       // how many there are along each of the matrix's axes
  int scale_columns;
  bool scales_transposed;
};

// In elements, a tile's value is data[batch * batch_stride + row * pitch + column]. The other kinds
// lie at data[batch * batch_stride + (row, column or nothing)].
struct TailInputView {
  const void* data;        // at the first column that is read
  long long batch_stride;  // zero if the whole batch reads the same
  int pitch;
};

// A store is [batch, M, N]. Partial sums are f32: [batch, row_parts, M] for the rows, and
// [batch, column_parts, N] for the columns. A kernel must write every one of them.
struct TailOutputView {
  void* data;  // unless it is quantized
  QuantizedView straight;
  QuantizedView transposed;
};

struct TailArguments {
  TailInputView inputs[kMostTailInputs];
  TailOutputView outputs[kMostTailOutputs];
  int row_parts;  // how many partial sums each row has
  int column_parts;
};

// result[batch, a.rows, b.rows] = a * b^T
struct GemmArguments {
  TensorMap a_map;
  TensorMap b_map;
  TensorMap result_map;
  TensorMap a_scales_map;
  TileOrder order;
  int k_blocks;
  int a_bytes;  // how much of a's tile is loaded
  OperandView a;
  OperandView b;
  void* result;
  HeadStart head_start;
  GroupView groups;
  union {
    Split split;
    GatherView gathered;  // a ragged product is never split
  };
};

// The sum of two products that are alike, in one accumulation. The first's `k_blocks` counts both.
struct TwoTermArguments : GemmArguments {
  GemmArguments second;
};

// For a product with a tail, which has no use for `result` and its map.
struct TailedArguments : GemmArguments {
  TensorMap up_map;  // the second weight, which is shaped and laid as b is
  OperandView up;
  HeadStart up_head_start;
  TailArguments tail;
};

constexpr int kMostStagedInputs = 3;

// The few-rows kernel does without these maps.
struct FusedArguments : TailedArguments {
  TensorMap store_maps[kMostTailOutputs];
  TensorMap input_maps[kMostStagedInputs];  // of the tile inputs in turn, if they are staged
};

// What a 4-bit weight has beside its codes. The maps are of [matrices, groups, N].
struct PackingView {
  TensorMap scales_map;
  TensorMap zeros_map;
  const float* tensor_scales;  // one for each matrix, or none
};

// For weights that are decoded in registers. A store of whole lines uses `result_map`.
struct PackedArguments : TailedArguments {
  PackingView packing[2];  // of b, and of `up`
  int last_token_block;    // of the scales of FP8 tokens, along K
};

constexpr int kMostSideBySide = 4;

// A kernel for fewer products than the most reads only the beginning.
template <class One, int Count>
struct SideBySideArguments {
  unsigned ends[kMostSideBySide];  // of each product's blocks, in the grid
  One each[Count];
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

struct QuantizeArguments {
  const void* input;
  QuantizedView straight;
  QuantizedView transposed;
  int rows;
  int columns;
  int transposed_length;  // `rows`, unless groups are padded
  const Span* tiles;      // the rows of each tile, if they follow groups
  const int* sizes;       // if set, a matrix whose size is not positive is left out
  bool releases_early;    // see `release_next_kernel`
  const int* picks;       // if it gathers: which of the input's `lines` each row is
  int lines;
};

struct PointwiseArguments {
  TailArguments tail;
  int rows;
  int columns;
  Divisor tiles_down;
  Divisor tiles_across;
  bool releases_early;
};

// Makes a row of each of so many slots, which name `experts`, of which there are `count`.
struct SortArguments {
  const int* experts;
  int* block_counts;  // [blocks, count + 1]
  int* sizes;
  int* slots;   // each row's
  int* tokens;  // each row's
  int* rows;    // each slot's, or -1 if it names none of the experts
  int length;
  int count;
  int per_block;
  Divisor per_token;
};

constexpr int kSpreadTokens = 8;  // by each block

// Each of so many `tokens` goes to the `rows` that its slots name, if the result has them.
struct SpreadArguments {
  const unsigned char* input;
  const int* rows;
  unsigned char* result;
  int tokens;
  int per_token;
  int result_rows;
  int line_bytes;
};

// What a kernel copies before it starts; see copying.cuh.
constexpr int kMostCopies = 8;
constexpr int kCopyChunkBytes = 8192;

struct Copy {
  const void* source;
  void* target;  // aligned, and padded, to 16 bytes
  long long bytes;
  unsigned long long first_chunk;
};

struct CopyProgress {
  unsigned long long taken;  // chunks
  unsigned long long copied;
  unsigned long long blocks_past;
};

struct Copies {
  Copy each[kMostCopies];
  int count;
  unsigned long long chunks;
  CopyProgress* progress;
};

}  // namespace mircuda
