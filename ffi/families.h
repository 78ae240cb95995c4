// The kernel families, and how each turns a call's buffers into its kernel's arguments.
#pragma once

#include "kernel.h"

namespace mircuda {

// Operands: a, b, then each one's scales if it has any, then with `indexed` which matrix of b to
// read. Result: [batch, M, N].
//
// A fused layer goes on with `up`, its scales and its index if it is `gated`, then any bias and
// residual. With `keeps_products`, each product is one more result.
void launch_hopper(const Kernel& kernel, CUstream stream, Buffers& operands, Buffers& results);
void launch_few_rows(const Kernel& kernel, CUstream stream, Buffers& operands, Buffers& results);

// As `hopper`, but never fused. A second result is the workspace, with a line for each warp of each
// piece.
void launch_split_k(const Kernel& kernel, CUstream stream, Buffers& operands, Buffers& results);

// Operands: a, b, each one's scales if it has any, the group sizes, then with `skips` the number of
// rows before the first group. Result: [M, N] along rows, and [groups, M, N] along depth.
void launch_ragged(const Kernel& kernel, CUstream stream, Buffers& operands, Buffers& results);

// Operands: a, b. Result: [batch, M, N].
void launch_portable(const Kernel& kernel, CUstream stream, Buffers& operands, Buffers& results);

// Operands: the input, then the maxima of each copy whose extent is `given`, then with `skips_idle`
// a group size for each matrix. Results: values and scales of the straight copy, then of the
// transposed one, where each is wanted.
void launch_quantize(const Kernel& kernel, CUstream stream, Buffers& operands, Buffers& results);

// The same, after a first operand that holds the first row and the end of each tile.
void launch_quantize_groups(const Kernel& kernel, CUstream stream, Buffers& operands,
                            Buffers& results);

inline const Family& find_family(std::string_view name) {
  static const Family families[] = {
      {"hopper", "Hopper", true, {"cluster_m", "cluster_n"}, launch_hopper},
      {"split_k", "SplitK", true, {"cluster_m"}, launch_split_k},
      {"few_rows", "FewRows", true, {"split"}, launch_few_rows},
      {"ragged", "Ragged", true, {"cluster_m"}, launch_ragged},
      {"portable", "Portable", false, {}, launch_portable},
      {"quantize", "Quantize", true, {}, launch_quantize},
      {"quantize_groups", "QuantizeGroups", true, {}, launch_quantize_groups},
  };
  for (const Family& family : families) {
    if (family.name == name) return family;
  }
  fail("this release has no kernel family '", name, "'. Upgrade mircuda_jax.");
}

}  // namespace mircuda
