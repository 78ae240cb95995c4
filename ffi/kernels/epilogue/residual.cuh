// An input of the epilogue that is shaped like the result.
#pragma once

#include "epilogue/layer.cuh"
#include "mainloop/scaling.cuh"
#include "ptx/wgmma.cuh"

namespace mircuda {

template <class Config, int Columns, class Writer>
struct ResidualInput {
  static constexpr Type kType = Config::residual;
  static constexpr int kChunkColumns = Writer::kChunkColumns;
  static constexpr int kChunkValues = kChunkColumns / 2;
  static constexpr int kChunks = Columns / kChunkColumns;
  using Chunk = Word[kChunkValues * size_of(kType) / 4];

  // A residual that lies as the result does is read in whole lines, and put in the accumulators'
  // order through the store buffers. Reading it in that order takes eight times the cache accesses.
  static constexpr bool kReadsLines =
      kType != none && Config::aligned_result && size_of(kType) == Writer::kElementBytes;
  static constexpr int kAcross = Writer::kChunkBytes / 16;
  // How many chunks of it the registers hold, and whether they can while the products run.
  static constexpr bool kIsCrowded = Config::keeps_products || Config::batched;
  static constexpr int kRoom = !kReadsLines || Config::tile_m > 128 || kType == f32
                                   ? 1
                                   : 2 + (Config::bias == none) - kIsCrowded;
  static constexpr int kAhead = kChunks < kRoom ? kChunks : kRoom;
  static constexpr bool kReadsEarly =
      kReadsLines && Config::scaling == unscaled && !is_fp8(Config::a);

  Layer<Config> layer;
  Chunk chunks[kChunks];

  // Comes before the tile's products. Where there are no registers to spare, the residual only
  // comes as far as L2.
  __forceinline__ void start(const Tile& tile) {
    if constexpr (kReadsEarly) load_first_chunks(tile);
    if constexpr (kType != none && !(kReadsEarly && kAhead == kChunks)) {
      int m = layer.arguments.a.rows, n = layer.arguments.b.rows;
      constexpr int kLine = 128 / size_of(kType);
      int row = min(tile.a_row + threadIdx.x / 2, m - 1);
      const auto* start = layer.residual(tile) + 1ll * row * n;
#pragma unroll
      for (int column = 0; column < Columns; column += 2 * kLine) {
        int wanted = min(column + lane_index() % 2 * kLine, Columns - 1);
        prefetch_to_l2(start + min(tile.b_row + wanted, n - 1));
      }
    }
  }

  // These three come after the products: once, and then before and after each chunk.
  __forceinline__ void resume(const Tile& tile) {
    if constexpr (!kReadsEarly) load_first_chunks(tile);
  }

  __forceinline__ void approach(const Tile& tile, int chunk) {
    if (!kReadsLines && chunk + 1 < kChunks) load_chunk(tile, chunk + 1);
  }

  __forceinline__ void pass(const Tile& tile, int chunk) {
    if (kReadsLines && chunk + kAhead < kChunks) load_chunk(tile, chunk + kAhead);
  }

  // Makes a chunk ready for `at`.
  __forceinline__ void arrange(int chunk, Writer& writer) {
    if constexpr (kReadsLines) reorder(chunks[chunk], writer.free_buffer());
  }

  __forceinline__ float at(int chunk, int i) const { return addend<kType>(chunks[chunk], i); }

  __forceinline__ void load_first_chunks(const Tile& tile) {
#pragma unroll
    for (int chunk = 0; chunk < kAhead; ++chunk) load_chunk(tile, chunk);
  }

  // From the order of lines into that of the accumulators.
  static __forceinline__ void reorder(Chunk& words, Byte* buffer) {
#pragma unroll
    for (int i = 0; i < kAcross / 2; ++i) {
      int piece = i * 32 + lane_index();
      int at = swizzled<Writer::kChunkBytes>(piece / kAcross, piece % kAcross * 16);
      *reinterpret_cast<uint4*>(buffer + at) = {words[i * 4], words[i * 4 + 1], words[i * 4 + 2],
                                                words[i * 4 + 3]};
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kChunkValues / (kType == f32 ? 2 : 8); ++i) {
      if constexpr (kType == f32) {
        uint2 pair = *reinterpret_cast<const uint2*>(buffer + Writer::place(i));
        words[i * 2] = pair.x;
        words[i * 2 + 1] = pair.y;
      } else {
        load_matrices(buffer + Writer::place(i), words + i * 4);
      }
    }
  }

  // Rows past the edge read the last.
  __forceinline__ void load_chunk(const Tile& tile, int chunk) {
    Chunk& words = chunks[chunk];
    int m = layer.arguments.a.rows, n = layer.arguments.b.rows, column = chunk * kChunkColumns;
    if constexpr (kReadsLines) {
      int first = tile.b_row + lane_index() % kAcross * 16 / size_of(kType);
#pragma unroll
      for (int i = 0; i < kAcross / 2; ++i) {
        int row = min(tile.a_row + warp_index() * 16 + (i * 32 + lane_index()) / kAcross, m - 1);
        const auto* start = layer.residual(tile) + (1ll * row * n + first);
        load_vector(start + column, words + i * 4, column < n - first);
      }
    } else if constexpr (kType != none) {
      int first = tile.b_row + lane_index() % 4 * 2;
#pragma unroll
      for (int pair = 0; pair < kChunkValues / 2; ++pair) {
        int row = min(tile.a_row + accumulator_row() + pair % 2 * 8, m - 1);
        const auto* start = layer.residual(tile) + (1ll * row * n + first);
        int offset = column + pair / 2 * 8;
        auto element = [&](int i) { return load_bits<kType>(start, i, i < n - first); };
        if constexpr (kType == f32) {
          words[pair * 2] = element(offset);
          words[pair * 2 + 1] = element(offset + 1);
        } else if constexpr (Config::aligned_result) {
          words[pair] = load_bits<kType, 2>(start, offset, offset < n - first);
        } else {
          words[pair] = element(offset) | element(offset + 1) << 16;
        }
      }
    }
  }
};

}  // namespace mircuda
