// The epilogue's inputs that have a value for each column, one for each row, or just one.
#pragma once

#include "epilogue/chunks.cuh"

namespace mircuda {

// The products leave registers for one column input to wait in, unless a tile input takes them.
template <class Tail>
constexpr bool kLoadsLinesEarly =
    count_inputs<Tail>(InputKind::tile) == 0 && count_inputs<Tail>(InputKind::column) <= 1 &&
    count_inputs<Tail>(InputKind::row) + count_inputs<Tail>(InputKind::scalar) <= 1;

// A lane holds every 32nd column's value, and shuffles hand them round. That takes few registers,
// and no bounds check for each element.
template <class Chunks, int Index>
struct ColumnInput : NoInput<Chunks> {
  using Config = typename Chunks::Config;
  static constexpr Type kType = Config::inputs[Index].type;

  Word words[Chunks::kTileColumns / 32];

  __forceinline__ void start(const Chunks& at) {
    if constexpr (kLoadsLinesEarly<Config>) load(at);
  }

  __forceinline__ void resume(const Chunks& at) {
    if constexpr (!kLoadsLinesEarly<Config>) load(at);
  }

  __forceinline__ void load(const Chunks& at) {
#pragma unroll
    for (int i = 0; i < Chunks::kTileColumns / 32; ++i) {
      int column = min(at.tile.b_row + i * 32 + lane_index(), at.columns() - 1);
      words[i] = load_bits<kType>(input_array<Config, Index>(at.arguments, at.tile), column);
    }
  }

  // A lane is taken modulo 32, so `b_row` changes nothing, but without it eight lanes would live
  // in registers.
  __forceinline__ float4 four(const Chunks& at, int chunk, int i) const {
    int first = chunk * Chunks::kColumns + i * 2;
    auto value = [&](int which) {
      return __shfl_sync(~0u, unpack<kType>(&words[first / 32], 0),
                         at.tile.b_row + first % 32 + lane_index() % 4 * 2 + which);
    };
    float left = value(0), right = value(1);
    return {left, right, left, right};
  }
};

// Also a scalar, which is one row that all read.
template <class Chunks, int Index>
struct RowInput : NoInput<Chunks> {
  using Config = typename Chunks::Config;
  static constexpr Type kType = Config::inputs[Index].type;
  static constexpr int kCount = Config::inputs[Index].kind == InputKind::row ? 2 : 1;

  Word words[kCount];

  __forceinline__ void start(const Chunks& at) {
    if constexpr (kLoadsLinesEarly<Config>) {
      load(at);
    } else {
      prefetch_to_l2(address(at, lane_index() % 2));
    }
  }

  __forceinline__ void resume(const Chunks& at) {
    if constexpr (!kLoadsLinesEarly<Config>) load(at);
  }

  static __forceinline__ const void* address(const Chunks& at, int which) {
    int row = kCount == 1 ? 0 : min(at.row(which), at.rows() - 1);
    return input_array<Config, Index>(at.arguments, at.tile) + row;
  }

  __forceinline__ void load(const Chunks& at) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) words[i] = load_bits<kType>(address(at, i), 0);
  }

  __forceinline__ float4 four(const Chunks&, int, int) const {
    float upper = unpack<kType>(&words[0], 0), lower = unpack<kType>(&words[kCount - 1], 0);
    return {upper, upper, lower, lower};
  }
};

}  // namespace mircuda
