// How a fused layer's products become its result: `Config::tail(product, up, bias, residual)` for
// each element. With `keeps_products` the bare products are stored too, for the backward pass.
#pragma once

#include "epilogue.cuh"
#include "scaling.cuh"

namespace mircuda {

// The bits of `Count` elements from `index` on, which together fit a word; or zero. The load is
// volatile so that it stays well ahead of its use. Behind an `if`, each would work out its address
// afresh.
template <Type T, int Count = 1>
__forceinline__ Word load_bits(const void* array, long long index, bool is_inside = true) {
  const Bits<T>* source = static_cast<const Bits<T>*>(array) + index;
  Word word = 0;
  if constexpr (size_of(T) * Count == 4) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.b32 %0, [%1]; }"
                 : "+r"(word)
                 : "l"(source), "r"(int(is_inside))
                 : "memory");
  } else {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.u16 %0, [%1]; }"
                 : "+r"(word)
                 : "l"(source), "r"(int(is_inside))
                 : "memory");
  }
  return word;
}

// An element of the bias or the residual, which a layer may lack.
template <Type T>
__forceinline__ float addend(const Word* words, int index = 0) {
  if constexpr (T == none) {
    return 0;
  } else {
    return unpack<T>(words, index);
  }
}

// For the Hopper kernel. A gated tile has `Columns` of each product, the gate's first.
template <class Config, int Columns>
struct FusedEpilogue
    : StoreEpilogue<Config::result, Columns, Config::store_buffers, Config::aligned_result, false> {
  using Store =
      StoreEpilogue<Config::result, Columns, Config::store_buffers, Config::aligned_result, false>;
  using Store::kChunkColumns;

  static constexpr Type kBias = Config::bias;
  static constexpr Type kResidual = Config::residual;
  static constexpr int kChunkValues = kChunkColumns / 2;
  static constexpr int kChunks = Columns / kChunkColumns;
  using Residuals = Word[kChunkValues * size_of(kResidual) / 4];

  const FusedArguments& layer;
  // A lane holds every 32nd column's bias, and shuffles hand them round. That takes few registers
  // while the products run, and no bounds check for each element.
  Word biases[Columns / 32];

  __forceinline__ FusedEpilogue(const FusedArguments& layer, typename Store::WarpStorage& storage)
      : Store{layer, storage}, layer(layer) {}

  // Comes before the tile's products, which hide the wait for memory. With a residual there are no
  // registers to spare, and the biases come later with its first chunk.
  __forceinline__ void start(const Tile& tile) {
    if constexpr (kResidual == none) {
      load_biases(tile);
    } else {
      int m = layer.a.rows, n = layer.b.rows;
      constexpr int kLine = 128 / size_of(kResidual);
      int row = min(tile.a_row + threadIdx.x / 2, m - 1);
      const auto* start = static_cast<const Bits<kResidual>*>(layer.residual) + 1ll * row * n;
#pragma unroll
      for (int column = 0; column < Columns; column += 2 * kLine) {
        int wanted = min(column + lane_index() % 2 * kLine, Columns - 1);
        prefetch_to_l2(start + min(tile.b_row + wanted, n - 1));
      }
    }
  }

  __forceinline__ void store(const float (&sum)[Config::tile_n / 2], const Tile& tile) {
    Residuals residuals[kChunks];
    if constexpr (kResidual != none) load_biases(tile);
    load_residuals(residuals[0], tile, 0);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      int column = chunk * kChunkColumns;
      if (chunk + 1 < kChunks) load_residuals(residuals[chunk + 1], tile, column + kChunkColumns);
      const float* product = sum + column / 2;
      const float* up = product + Config::gated * Columns / 2;
      Corner at{tile.b_row + column, tile.a_row + warp_index() * 16, 0};
      if constexpr (Config::keeps_products) {
#pragma unroll
        for (int i = 0; i <= Config::gated; ++i) {
          this->store_chunk(i ? up : product, at, tile, layer.product_maps[i], layer.products[i]);
        }
      }
      float values[kChunkValues];
#pragma unroll
      for (int i = 0; i < kChunkValues; i += 4) {
        float bias[] = {bias_of(tile, column + i * 2, 0), bias_of(tile, column + i * 2, 1)};
#pragma unroll
        for (int j = i; j < i + 4; ++j) {
          values[j] =
              Config::tail(product[j], up[j], bias[j % 2], addend<kResidual>(residuals[chunk], j));
        }
      }
      this->store_chunk(values, at, tile, layer.result_map, layer.result);
    }
  }

  __forceinline__ void load_biases(const Tile& tile) {
    if constexpr (kBias != none) {
#pragma unroll
      for (int i = 0; i < Columns / 32; ++i) {
        int column = min(tile.b_row + i * 32 + lane_index(), layer.b.rows - 1);
        biases[i] = load_bits<kBias>(layer.bias, column);
      }
    }
  }

  // For one of this thread's two columns among the eight from `first` on. A lane is taken
  // modulo 32, so `b_row` changes nothing, but without it eight lanes would live in registers.
  __forceinline__ float bias_of(const Tile& tile, int first, int which) const {
    if constexpr (kBias == none) return 0;
    return __shfl_sync(~0u, addend<kBias>(&biases[first / 32]),
                       tile.b_row + first % 32 + lane_index() % 4 * 2 + which);
  }

  // In the order of the accumulators, for the chunk at `column`. Rows past the edge read the last.
  __forceinline__ void load_residuals(Residuals& words, const Tile& tile, int column) const {
    if constexpr (kResidual != none) {
      int m = layer.a.rows, n = layer.b.rows, first = tile.b_row + lane_index() % 4 * 2;
#pragma unroll
      for (int pair = 0; pair < kChunkValues / 2; ++pair) {
        int row = min(tile.a_row + accumulator_row() + pair % 2 * 8, m - 1);
        const auto* start =
            static_cast<const Bits<kResidual>*>(layer.residual) + (1ll * row * n + first);
        int offset = column + pair / 2 * 8;
        auto element = [&](int i) { return load_bits<kResidual>(start, i, i < n - first); };
        if constexpr (kResidual == f32) {
          words[pair * 2] = element(offset);
          words[pair * 2 + 1] = element(offset + 1);
        } else if constexpr (Config::aligned_result) {
          words[pair] = load_bits<kResidual, 2>(start, offset, offset < n - first);
        } else {
          words[pair] = element(offset) | element(offset + 1) << 16;
        }
      }
    }
  }
};

// For the few-rows kernel, in which a thread has two columns of the result for each of its tokens.
// It finishes them a piece at a time: two tokens of each eight.
template <class Config>
struct FewRowsEpilogue {
  static constexpr int kPieces = Config::tile_m / 8;
  // Residuals are fetched so many pieces at a time, before the products if that is all of them.
  static constexpr int kGroup = kPieces < 4 ? kPieces : 4;
  static constexpr bool kFetchesEarly = kPieces <= 2;

  const ArgumentsFor<Config>& arguments;
  const Tile& tile;
  Word biases[2];
  Word residuals[kGroup][4];

  // Of element `i` of a piece.
  __forceinline__ int token(int piece, int i) const {
    return tile.b_row + piece * 8 + lane_index() % 4 * 2 + i % 2;
  }

  __forceinline__ int column(int i) const { return tile.a_row + accumulator_row() + i / 2 * 8; }

  __forceinline__ void start() {
    if constexpr (Config::bias != none) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        biases[i] =
            load_bits<Config::bias>(arguments.bias, min(column(i * 2), arguments.b.rows - 1));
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
        residuals[i / 4][i % 4] = load_bits<Config::residual>(arguments.residual, at);
      }
    }
  }

  __forceinline__ void store(int piece, int i, float product, float up) const {
    if constexpr (Config::keeps_products) {
      put(arguments.products[0], piece, i, product);
      if constexpr (Config::gated) put(arguments.products[1], piece, i, up);
    }
    if constexpr (Config::fused) {
      product = Config::tail(product, up, addend<Config::bias>(&biases[i / 2]),
                             addend<Config::residual>(&residuals[piece % kGroup][i]));
    }
    put(arguments.result, piece, i, product);
  }

  __forceinline__ void put(void* array, int piece, int i, float value) const {
    int m = arguments.a.rows, n = arguments.b.rows;
    if (token(piece, i) < m && column(i) < n) {
      long long at = (static_cast<long long>(tile.batch) * m + token(piece, i)) * n + column(i);
      static_cast<Bits<Config::result>*>(array)[at] = narrow<Config::result>(value);
    }
  }
};

}  // namespace mircuda
