// Quantizes a matrix, and its transpose if asked, from one read.
#pragma once

#include "quantize/tile_quantizer.cuh"

namespace mircuda {

struct MatrixTiles {
  static constexpr bool kGrouped = false;

  static __forceinline__ Place find(const QuantizeArguments& arguments) {
    unsigned across = ceil_div(arguments.columns, 128), down = ceil_div(arguments.rows, 128);
    int row = blockIdx.x / across % down * 128;
    return {int(blockIdx.x / across / down), row, int(blockIdx.x % across * 128), arguments.rows,
            row};
  }
};

template <class Config, class Tiles = MatrixTiles>
struct Quantize {
  using Arguments = QuantizeArguments;
  using Quantizer = TileQuantizer<Config, Tiles::kGrouped>;
  using Storage = typename Quantizer::Storage;
  using Patch = typename Quantizer::Patch;

  static constexpr Type kInput = Config::input;
  static constexpr bool kGathers = requires { requires Config::gathered; };
  static constexpr int kWords = Quantizer::kWords;
  static constexpr int kThreads = 256;
  static constexpr int kMinBlocks = size_of(kInput) == 4 ? 2 : 4;

  static __forceinline__ void run(const Arguments& arguments, Byte* shared) {
    Storage& storage = *reinterpret_cast<Storage*>(shared);
    wait_for_previous_kernel();
    if (arguments.releases_early) release_next_kernel();
    Place place = Tiles::find(arguments);
    if (Tiles::kGrouped ? place.row >= place.row_end
                        : arguments.sizes && arguments.sizes[place.matrix] <= 0) {
      return;
    }

    Patch patch;
    load(patch, arguments, place);
    Quantizer::share_maxima(patch, storage);
    __syncthreads();
    Quantizer::share_scales(arguments, place, storage);
    __syncthreads();
    Quantizer::store_copies(patch, arguments, place, storage);
  }

  // Values past the edges read as zero.
  static __forceinline__ void load(Patch& patch, const Arguments& arguments, Place place) {
    using Element = Bits<kInput>;
    int row = place.row + patch_row() * 8, column = place.column + patch_column() * 8;
    const Element* source =
        static_cast<const Element*>(arguments.input) +
        (static_cast<long long>(place.matrix) * arguments.rows + row) * arguments.columns + column;
    const Element* picked[8];
#pragma unroll
    for (int i = 0; i < 8 * kGathers; ++i) {
      int line = min(max(arguments.picks[min(row + i, place.row_end - 1)], 0), arguments.lines - 1);
      picked[i] = static_cast<const Element*>(arguments.input) + 1ll * line * arguments.columns;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i, source += arguments.columns) {
      int count = row + i < place.row_end ? arguments.columns - column : 0;
      if constexpr (kGathers) source = picked[i] + column;
#pragma unroll
      for (int j = 0; j < kWords; ++j) patch[i][j] = 0;
      if constexpr (Config::aligned_columns) {
#pragma unroll
        for (int j = 0; j < kWords / 4; ++j) {
          uint4 words{};
          if (count > 0) words = __ldcg(reinterpret_cast<const uint4*>(source) + j);
          patch[i][j * 4] = words.x;
          patch[i][j * 4 + 1] = words.y;
          patch[i][j * 4 + 2] = words.z;
          patch[i][j * 4 + 3] = words.w;
        }
      } else {
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          int byte = j * sizeof(Element);
          if (j < count) patch[i][byte / 4] |= Word(source[j]) << byte % 4 * 8;
        }
      }
    }
  }
};

}  // namespace mircuda
