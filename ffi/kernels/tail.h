// What a tail reads and writes; see mircuda_jax/_core/tail.py. The host compiler and NVRTC both
// read this file.
//
// The `Config` of a kernel with a tail has:
//   inputs[], input_count     a `TailInput` for each
//   outputs[], output_count   a `TailOutput` for each
//   tail(first_product, second_product, inputs, outputs)   one element's steps, from a float for
//                                                          each input to one for each output
#pragma once

namespace mircuda {

enum Type { bf16, f16, f32, e4m3, e5m2, s8, s32, none, u4, e2m1, e8m0 };

// What one scale of a quantized copy covers.
enum Extent {
  no_copy,
  line,    // 128 values that are consecutive in the copy
  square,  // a tile of 128 x 128
  given,   // a whole line or matrix, whose largest magnitude comes as an operand
};

enum class InputKind { absent, tile, row, column, scalar };

struct TailInput {
  InputKind kind;
  Type type;
};

enum class OutputKind { store, row_sums, column_sums, quantized };

struct TailOutput {
  OutputKind kind;
  int value;
  Type type;  // what is stored or summed, or what is rounded to before it is quantized
  Type storage = none;
  Extent straight = no_copy;
  Extent transposed = no_copy;
  bool power_of_two = false;
};

constexpr int kMostTailInputs = 12;
constexpr int kMostTailOutputs = 8;

}  // namespace mircuda
