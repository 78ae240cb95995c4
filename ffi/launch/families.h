// The kernel families, and how each turns a call's buffers into its kernel's arguments.
#pragma once

#include "launch/tail.h"
#include "runtime/kernel.h"

namespace mircuda {

// `result` is [batch, M, N]. `a` and `b` have one matrix, or one for each entry of the batch; with
// `b_index`, b is a stack of which that one is read. A scaled product has `b_scales`, and
// `a_scales` unless the kernel quantizes a.
//
// One that is `fused` has a tail's slots in place of `result`, and a batch only if it is `batched`.
// If it is `gated` it has `up`, which is read as b is. The constant `result` is then the narrowest
// type that it stores or quantizes. Each tile writes one partial sum for a row or a column.
Launch prepare_hopper(const Kernel& kernel, Buffers& buffers);
Launch prepare_few_rows(const Kernel& kernel, Buffers& buffers);

// Has so many few-rows `products`. They share `a` and `a_scales`, and each has its other slots
// after a prefix of its own, as in p0_b and p2_result.
Launch prepare_side_by_side(const Kernel& kernel, Buffers& buffers);
FusedArguments few_rows_arguments(const Description& description, Buffers& buffers);

// As `hopper`. The `workspace` has a line for each warp of each piece.
Launch prepare_split_k(const Kernel& kernel, Buffers& buffers);

// Has the groups' `sizes`, and may have the number of rows `skipped` before the
// first group. The result is [M, N] along rows, and [groups, M, N] along depth.
//
// If one operand is `gathered`, its buffer has any number of tokens, and `picks` says which of them
// each of the product's is. Picks are clamped.
//
// If it is `windowed`, each weight is a part of its buffer's matrices, which settings such as
// b_first_line, b_line_step, b_lines, b_first_column and b_length describe. Two weights that are
// `zipped` are the even and the odd columns of b. Along rows, a tail's column input may have a line
// for each group; rows that no group has read the first.
//
// With `two_terms`, it adds the product of `second_a` and `second_b`, which are like a and b.
Launch prepare_ragged(const Kernel& kernel, Buffers& buffers);

// These take the slots of `hopper`, `few_rows`, `side_by_side` and `ragged` along rows. A weight of
// four bits is words, [matrices, N, K / 8]. Its `b_scales` and, with `zero_points`, `b_zeros` are
// [matrices, groups, N or more], and it may have `b_tensor_scales`, [matrices]. A weight of eight
// bits has f32 scales. So do FP8 tokens: for the whole of K, or with `token_blocks` for each 128. A
// tail only stores. A weight of f32 is [matrices, K, N], and has no scales.
Launch prepare_packed(const Kernel& kernel, Buffers& buffers);
Launch prepare_packed_few_rows(const Kernel& kernel, Buffers& buffers);
Launch prepare_packed_side_by_side(const Kernel& kernel, Buffers& buffers);
Launch prepare_packed_ragged(const Kernel& kernel, Buffers& buffers);
PackedArguments packed_few_rows_arguments(const Description& description, Buffers& buffers);

// Has only `a`, `b` and `result`.
Launch prepare_portable(const Kernel& kernel, Buffers& buffers);

// Makes the `straight` copy of the `input`, the `transposed` one or both, each with its scales. A
// copy whose extent is `given` takes its maxima. With `sizes`, matrices of size zero are left out.
Launch prepare_quantize(const Kernel& kernel, Buffers& buffers);

// The same without `sizes`. `tiles` holds the first row and the end of each tile. If it is
// `gathered`, its rows are the `picks` of the input.
Launch prepare_quantize_groups(const Kernel& kernel, Buffers& buffers);

// Runs a tail on `count` matrices of so many `rows` and `columns`, which are settings. There is a
// partial sum for each 128 columns of a row, and for each 128 rows of a column.
Launch prepare_pointwise(const Kernel& kernel, Buffers& buffers);

// Sorts the [tokens, k] slots that name `experts`, `per_block` of them in each block. With more
// than one block, it takes the `block_counts` that a launch which `counts` has made. Slots that
// name none of the `count` experts go last. See SortArguments for the results.
Launch prepare_sort_slots(const Kernel& kernel, Buffers& buffers);

// Copies each line of the `input` to its [tokens, k] `rows` of the `result`, which are distinct.
// One that is out of range is left out.
Launch prepare_spread_rows(const Kernel& kernel, Buffers& buffers);

// The bytes on a multiple of which a slot must start; 1 if it is read element by element.
int persistent_alignment(const Description& description, std::string_view slot);
int few_rows_alignment(const Description& description, std::string_view slot);
int side_by_side_alignment(const Description& description, std::string_view slot);
int packed_alignment(const Description& description, std::string_view slot);
int portable_alignment(const Description& description, std::string_view slot);
int quantize_alignment(const Description& description, std::string_view slot);
int sort_alignment(const Description& description, std::string_view slot);
int spread_alignment(const Description& description, std::string_view slot);

inline const Family& find_family(std::string_view name) {
  static constexpr Family families[] = {
      {"hopper", "Hopper", true, "cluster_m", prepare_hopper, persistent_alignment},
      {"split_k", "SplitK", true, "cluster_m", prepare_split_k, persistent_alignment},
      {"few_rows", "FewRows", true, "split", prepare_few_rows, few_rows_alignment},
      {"side_by_side", "SideBySide", true, "split", prepare_side_by_side, side_by_side_alignment},
      {"ragged", "Ragged", true, "cluster_m", prepare_ragged, persistent_alignment},
      {"packed", "Packed", true, "cluster_n", prepare_packed, packed_alignment},
      {"packed_few_rows", "PackedFewRows", true, "split", prepare_packed_few_rows,
       packed_alignment},
      {"packed_side_by_side", "PackedSideBySide", true, "split", prepare_packed_side_by_side,
       side_by_side_alignment},
      {"packed_ragged", "PackedRagged", true, nullptr, prepare_packed_ragged, packed_alignment},
      {"portable", "Portable", false, nullptr, prepare_portable, portable_alignment},
      {"quantize", "Quantize", true, nullptr, prepare_quantize, quantize_alignment},
      {"quantize_groups", "QuantizeGroups", true, nullptr, prepare_quantize_groups,
       quantize_alignment},
      {"pointwise", "Pointwise", true, nullptr, prepare_pointwise, tail_alignment},
      {"sort_slots", "SortSlots", true, nullptr, prepare_sort_slots, sort_alignment},
      {"spread_rows", "SpreadRows", true, nullptr, prepare_spread_rows, spread_alignment},
  };
  for (const Family& family : families) {
    if (family.name == name) return family;
  }
  fail("this release has no kernel family '", name, "'. Upgrade mircuda_jax.");
}

}  // namespace mircuda
