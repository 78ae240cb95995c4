// Quantizes the tokens of a ragged product. Tiles start at each group's first row, and rows that no
// group has are neither read nor written.
//
// The straight copy has a scale in every row. In the transposed one each tile takes 128 columns, so
// that every group starts on a block and ends in zeros.
#pragma once

#include "families/quantize.cuh"

namespace mircuda {

struct GroupTiles {
  static constexpr bool kGrouped = true;

  static __forceinline__ Place find(const QuantizeArguments& arguments) {
    unsigned across = ceil_div(arguments.columns, 128), tile = blockIdx.x / across;
    Span rows = arguments.tiles[tile];
    return {0, rows.begin, int(blockIdx.x % across * 128), rows.end, int(tile * 128)};
  }
};

template <class Config>
using QuantizeGroups = Quantize<Config, GroupTiles>;

}  // namespace mircuda
