// The weights by which a product multiplies the same tokens: b, and a gated layer's `up`.
//
// They are shaped and laid alike, and so are their scales. Each fills an equal part of a tile of
// operand b, in the list's order, unless they are `zipped`: then they are b's alternate columns.
#pragma once

#include "schedule/tile.cuh"

namespace mircuda {

template <class Config>
struct WeightList {
  static constexpr int kCount = Config::gated ? 2 : 1;
  static constexpr int kRows = Config::tile_n / kCount;  // of each, in a tile
  static constexpr bool kZipped = requires { requires Config::zipped; };
  static constexpr int kArrays = kZipped ? 1 : kCount;

  struct Weight {
    const TensorMap& map;
    const OperandView& view;
    const HeadStart& head_start;
  };

  const ArgumentsFor<Config>& arguments;

  __forceinline__ Weight operator[](int i) const {
    if constexpr (kCount > 1) {
      if (i == 1) return {arguments.up_map, arguments.up, arguments.up_head_start};
    }
    return {arguments.b_map, arguments.b, arguments.head_start};
  }

  __forceinline__ const OperandView& view(int i) const { return (*this)[i].view; }

  // Which matrix of its stack a tile reads. The scheduler has found the first weight's, and in a
  // ragged product the group's is that of all.
  __forceinline__ int matrix(int i, const Tile& tile) const {
    if (i == 0 || requires { Config::ragged; }) return tile.b_matrix;
    return matrix_of(view(i), Config::batched ? tile.batch : 0);
  }
};

// Stands in for the list where a tile's columns are one operand's.
struct OneOperand {
  static constexpr int kCount = 1;

  const OperandView& operand;

  __forceinline__ const OperandView& view(int) const { return operand; }
  __forceinline__ int matrix(int, const Tile& tile) const { return tile.b_matrix; }
};

}  // namespace mircuda
