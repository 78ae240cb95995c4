// How the few-rows kernel's sums become its results. Their rows are the result's columns.
#pragma once

#include "epilogue/layer.cuh"
#include "ptx/wgmma.cuh"

namespace mircuda {

// A thread has two columns of the result for each of its tokens.
// It finishes them a piece at a time: two tokens of each eight.
template <class Config>
struct TransposedEpilogue {
  using Results = Layer<Config>;
  static constexpr int kPieces = Config::tile_m / 8;
  // Residuals are fetched so many pieces at a time, before the products if that is all of them.
  static constexpr int kGroup = kPieces < 4 ? kPieces : 4;
  static constexpr bool kFetchesEarly = kPieces <= 2;

  const ArgumentsFor<Config>& arguments;
  const Tile& tile;
  Results layer{arguments};
  Word biases[2];
  Word residuals[kGroup][4];
  // Where this thread's first element lies, and how far the result goes on from it.
  long long corner;
  int tokens_left;
  int columns_left;

  // Of element `i` of a piece.
  __forceinline__ int token(int piece, int i) const {
    return tile.a_row + piece * 8 + lane_index() % 4 * 2 + i % 2;
  }

  __forceinline__ int column(int i) const { return tile.b_row + accumulator_row() + i / 2 * 8; }

  // Works while the first weights are on their way, which shortens the kernel's end.
  __forceinline__ void start() {
    int m = arguments.a.rows, n = arguments.b.rows;
    corner = (1ll * tile.batch * m + token(0, 0)) * n + column(0);
    tokens_left = m - token(0, 0);
    columns_left = n - column(0);
    asm volatile("" : "+l"(corner), "+r"(tokens_left), "+r"(columns_left));
    if constexpr (Config::bias != none) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        biases[i] = load_bits<Config::bias>(layer.bias(tile), min(column(i * 2), n - 1));
      }
    }
    if constexpr (kFetchesEarly) fetch_residuals(0);
  }

  // Comes before each piece, whether or not this block stores it.
  __forceinline__ void prepare(int piece) {
    if (!kFetchesEarly && piece % kGroup == 0) fetch_residuals(piece);
  }

  __forceinline__ void fetch_residuals(int first) {
    if constexpr (Config::residual != none) {
      int m = arguments.a.rows, n = arguments.b.rows;
#pragma unroll
      for (int i = 0; i < kGroup * 4; ++i) {
        long long at =
            1ll * min(token(first + i / 4, i % 4), m - 1) * n + min(column(i % 4), n - 1);
        residuals[i / 4][i % 4] = load_bits<Config::residual>(layer.residual(tile), at);
      }
    }
  }

  // `products` has the piece's four elements for each weight.
  __forceinline__ void store(int piece, const float4 (&products)[Results::kProducts]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      auto product = [&](int weight) {
        return reinterpret_cast<const float*>(&products[weight])[i];
      };
      if constexpr (Results::kKept > 0) {
#pragma unroll
        for (int j = 0; j < Results::kKept; ++j) put(layer.kept(j).array, piece, i, product(j));
      }
      float value = Results::finish(product(0), product(Results::kProducts - 1),
                                    addend<Config::bias>(&biases[i / 2]),
                                    addend<Config::residual>(&residuals[piece % kGroup][i]));
      put(layer.result().array, piece, i, value);
    }
  }

  __forceinline__ void put(void* array, int piece, int i, float value) const {
    int down = piece * 8 + i % 2, across = i / 2 * 8;
    if (down < tokens_left && across < columns_left) {
      long long at = corner + 1ll * down * arguments.b.rows + across;
      static_cast<Bits<Config::result>*>(array)[at] = narrow<Config::result>(value);
    }
  }
};

}  // namespace mircuda
