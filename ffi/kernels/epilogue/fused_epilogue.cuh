// How a fused layer's products become its result: `Config::tail(product, up, bias, residual)` for
// each element. With `keeps_products` the bare products are stored too, for the backward pass.
#pragma once

#include "epilogue/addends.cuh"
#include "epilogue/epilogue.cuh"
#include "mainloop/scaling.cuh"

namespace mircuda {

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

  // A residual that lies as the result does is read in whole lines, and put in the accumulators'
  // order through the store buffers. Reading it in that order takes eight times the cache accesses.
  static constexpr bool kReadsLines =
      kResidual != none && Config::aligned_result && size_of(kResidual) == Store::kElementBytes;
  static constexpr int kAcross = Store::kChunkBytes / 16;
  // How many chunks of it the registers hold, and whether they can while the products run.
  static constexpr int kRoom = !kReadsLines || Config::tile_m > 128 || kResidual == f32
                                   ? 1
                                   : 2 + (kBias == none) - Config::keeps_products;
  static constexpr int kAhead = kChunks < kRoom ? kChunks : kRoom;
  static constexpr bool kReadsEarly =
      kReadsLines && Config::scaling == unscaled && !is_fp8(Config::a);

  const FusedArguments& layer;
  Residuals residuals[kChunks];
  // A lane holds every 32nd column's bias, and shuffles hand them round. That takes few registers
  // while the products run, and no bounds check for each element.
  Word biases[Columns / 32];

  __forceinline__ FusedEpilogue(const FusedArguments& layer, typename Store::WarpStorage& storage)
      : Store{layer, storage}, layer(layer) {}

  // Comes before the tile's products, which hide the wait for memory. Where there are no
  // registers to spare, the residual only comes as far as L2, and the biases wait.
  __forceinline__ void start(const Tile& tile) {
    if constexpr (kResidual == none) load_biases(tile);
    if constexpr (kReadsEarly) load_first_residuals(tile);
    if constexpr (kResidual != none && !(kReadsEarly && kAhead == kChunks)) {
      int m = layer.a.rows, n = layer.b.rows;
      constexpr int kLine = 128 / size_of(kResidual);
      int row = min(tile.a_row + threadIdx.x / 2, m - 1);
      const auto* start = residual_in<Config>(layer, tile.batch) + 1ll * row * n;
#pragma unroll
      for (int column = 0; column < Columns; column += 2 * kLine) {
        int wanted = min(column + lane_index() % 2 * kLine, Columns - 1);
        prefetch_to_l2(start + min(tile.b_row + wanted, n - 1));
      }
    }
  }

  __forceinline__ void load_first_residuals(const Tile& tile) {
#pragma unroll
    for (int chunk = 0; chunk < kAhead; ++chunk) load_residuals(tile, chunk);
  }

  __forceinline__ void store(const float (&sum)[Config::tile_n / 2], const Tile& tile) {
    if constexpr (kResidual != none) load_biases(tile);
    if constexpr (!kReadsEarly) load_first_residuals(tile);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      int column = chunk * kChunkColumns;
      if (!kReadsLines && chunk + 1 < kChunks) load_residuals(tile, chunk + 1);
      const float* product = sum + column / 2;
      const float* up = product + Config::gated * Columns / 2;
      Corner at{tile.b_row + column, tile.a_row + warp_index() * 16,
                Config::batched ? tile.batch : 0};
      if constexpr (Config::keeps_products) {
#pragma unroll
        for (int i = 0; i <= Config::gated; ++i) {
          this->store_chunk(i ? up : product, at, tile, layer.product_maps[i], layer.products[i]);
        }
      }
      if constexpr (kReadsLines) reorder(residuals[chunk]);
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
      if (kReadsLines && chunk + kAhead < kChunks) load_residuals(tile, chunk + kAhead);
      this->store_chunk(values, at, tile, layer.result_map, layer.result);
    }
  }

  __forceinline__ void load_biases(const Tile& tile) {
    if constexpr (kBias != none) {
#pragma unroll
      for (int i = 0; i < Columns / 32; ++i) {
        int column = min(tile.b_row + i * 32 + lane_index(), layer.b.rows - 1);
        biases[i] = load_bits<kBias>(bias_in<Config>(layer, tile.batch), column);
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

  // From the order of lines into that of the accumulators.
  __forceinline__ void reorder(Residuals& words) {
    Byte* buffer = this->free_buffer();
#pragma unroll
    for (int i = 0; i < kAcross / 2; ++i) {
      int piece = i * 32 + lane_index();
      int at = swizzled<Store::kChunkBytes>(piece / kAcross, piece % kAcross * 16);
      *reinterpret_cast<uint4*>(buffer + at) = {words[i * 4], words[i * 4 + 1], words[i * 4 + 2],
                                                words[i * 4 + 3]};
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kChunkValues / (kResidual == f32 ? 2 : 8); ++i) {
      if constexpr (kResidual == f32) {
        uint2 pair = *reinterpret_cast<const uint2*>(buffer + Store::place(i));
        words[i * 2] = pair.x;
        words[i * 2 + 1] = pair.y;
      } else {
        load_matrices(buffer + Store::place(i), words + i * 4);
      }
    }
  }

  // Rows past the edge read the last.
  __forceinline__ void load_residuals(const Tile& tile, int chunk) {
    Residuals& words = residuals[chunk];
    int m = layer.a.rows, n = layer.b.rows, column = chunk * kChunkColumns;
    if constexpr (kReadsLines) {
      int first = tile.b_row + lane_index() % kAcross * 16 / size_of(kResidual);
#pragma unroll
      for (int i = 0; i < kAcross / 2; ++i) {
        int row = min(tile.a_row + warp_index() * 16 + (i * 32 + lane_index()) / kAcross, m - 1);
        const auto* start = residual_in<Config>(layer, tile.batch) + (1ll * row * n + first);
        load_vector(start + column, words + i * 4, column < n - first);
      }
    } else if constexpr (kResidual != none) {
      int first = tile.b_row + lane_index() % 4 * 2;
#pragma unroll
      for (int pair = 0; pair < kChunkValues / 2; ++pair) {
        int row = min(tile.a_row + accumulator_row() + pair % 2 * 8, m - 1);
        const auto* start = residual_in<Config>(layer, tile.batch) + (1ll * row * n + first);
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

}  // namespace mircuda
