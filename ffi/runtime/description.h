// The text by which a custom call names its kernel:
//
//   v2 hopper a=bf16 tile_m=128 ... ; band=8 max_sms=0 operands=a,b results=result ...
//
// A format version, a kernel family, the constants that are compiled into the kernel, and after the
// semicolon the settings of its launch. No field has a default. Exported modules hold this text, so
// every later release must still build and run it; see upgrade.h.
//
// The settings `operands` and `results` name the call's buffers, the slots, in whichever order the
// call has them. A slot that is not named is absent, and one that the kernel has no use for is
// refused.
//
//   products    operands  a, a_scales, b, b_scales, b_index, up, up_scales, up_index, sizes,
//                         skipped, picks
//                         Packed weights add b_zeros and b_tensor_scales, and the same for up.
//                         A ragged product of `two_terms` adds second_a and second_b.
//               results   result (unless it has a tail), workspace
//   quantizers  operands  input, tiles, picks, sizes, straight_maxima, transposed_maxima
//               results   straight, straight_scales, transposed, transposed_scales
//   the sort    operands  experts, block_counts
//               results   sizes, slots, tokens, rows; or block_counts
//
// families.h says what each holds. Every family has the settings `max_sms` (0 for no limit) and
// `dependent_launch`, which lets the kernel start before the previous one has ended. A quantizer
// also has `releases_early`, which promises that only our kernels read its results, and so lets
// the next kernel start early in turn. A persistent kernel has `rounds`; see schedule/rounds.cuh.
//
// A kernel with a tail has the constant `rough` and three lists, each of which may be `none`:
//
//   inputs=column.bf16,absent,tile.f32       a kind and a type
//   steps=add.0.2,constant.0,max.5.6         a function of steps.cuh and the values that it takes.
//                                            0 and 1 are the products, then come the inputs, and
//                                            each step makes the next. A constant takes its bits
//   outputs=store.7.bf16,row_sums.7.f32,quantized.7.bf16.e4m3.line.no_copy.0
//                                            a kind, a value, and the rest of a `TailOutput`
//
// Their slots are input0, input1, ... and output0, output1, ... A quantized output has a
// quantizer's four slots and its setting `scales_k_major`, each after its own name, as in
// output2_straight_scales. A tile that is wider than the matrix has a setting such as
// input1_first_column.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace mircuda {

struct Description {
  using Fields = std::map<std::string, std::string, std::less<>>;

  // Reads any released format.
  explicit Description(std::string_view text);

  // In the current format, with the fields sorted.
  std::string text() const;

  // A constant or a setting. `true` and `false` are numbers too.
  const std::string& word(std::string_view key) const;
  int number(std::string_view key) const;

  std::string family;
  Fields constants;
  Fields settings;
};

std::vector<std::string_view> split(std::string_view text, char separator);

// Whether a word may reach the generated source.
bool is_plain(std::string_view word);

// Whether a constant is one of the lists that tail.h reads.
bool is_of_tail(std::string_view key);

}  // namespace mircuda
