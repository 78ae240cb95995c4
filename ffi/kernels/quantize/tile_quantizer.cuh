// Quantizes a tile whose patches are in registers, and its transpose if asked. A patch stays there
// while the block finds its maxima, and is transposed there.
#pragma once

#include "quantize/patches.cuh"
#include "quantize/rounding.cuh"

namespace mircuda {

// The whole block calls `share_maxima`, `share_scales` and `store_copies`, with a barrier between
// each and the next. Values past the edges must be zero.
template <class Config, bool Grouped, class Round = Rounding<Config::storage, Config::power_of_two>>
struct TileQuantizer {
  using Arguments = QuantizeArguments;

  static constexpr Type kInput = Config::input;
  static constexpr int kWords = 2 * size_of(kInput);  // in a patch's row
  static constexpr bool kHasSquares = Config::straight == square || Config::transposed == square;

  // Index 0 is for the tile's rows and 1 for its columns. The padding spreads patches over banks.
  struct Storage {
    union {
      Word patch_maxima[2][16][128 + 4];
      Byte transposed_codes[128 * 128];  // once the scales are found
    };
    decltype(Round::divider(0)) dividers[2][128 + 16];
    Word warp_maxima[8];
  };

  using Patch = Word[8][kWords];

  static __forceinline__ void share_maxima(const Patch& patch, Storage& storage) {
    if constexpr (Config::straight == line) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        storage.patch_maxima[0][patch_column()][patch_row() * 8 + i] =
            largest_magnitude<kInput>(patch[i]);
      }
    }
    Word columns[kWords] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
#pragma unroll
      for (int j = 0; j < kWords; ++j) {
        columns[j] = larger<kInput>(columns[j], magnitudes<kInput>(patch[i][j]));
      }
    }
    if constexpr (Config::transposed == line) {
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        storage.patch_maxima[1][patch_row()][patch_column() * 8 + j] =
            __float_as_uint(unpack<kInput>(columns, j));
      }
    }
    if constexpr (kHasSquares) {
      Word largest = __reduce_max_sync(~0u, largest_magnitude<kInput>(columns));
      if (lane_index() == 0) storage.warp_maxima[threadIdx.x / 32] = largest;
    }
  }

  static __forceinline__ void share_scales(const Arguments& arguments, Place place,
                                           Storage& storage) {
    if (threadIdx.x < 128) {
      find_scales<false, Config::straight>(arguments, place, storage);
    } else {
      find_scales<true, Config::transposed>(arguments, place, storage);
    }
  }

  static __forceinline__ void store_copies(const Patch& patch, const Arguments& arguments,
                                           Place place, Storage& storage) {
    if constexpr (Config::straight != no_copy) store_straight(patch, arguments, place, storage);
    if constexpr (Config::transposed != no_copy) store_transposed(patch, arguments, place, storage);
  }

 private:
  // Each of 128 threads finds the scale of one line of the copy, and the first in a block saves it.
  template <bool Transposed, Extent Covers>
  static __forceinline__ void find_scales(const Arguments& arguments, Place place,
                                          Storage& storage) {
    if constexpr (Covers != no_copy) {
      const QuantizedView& copy = Transposed ? arguments.transposed : arguments.straight;
      int index = threadIdx.x % 128;
      int row = Transposed ? place.copy_row : place.row + index;
      int column = place.column + (Transposed ? index : 0);
      bool inside = Transposed ? column < arguments.columns : row < place.row_end;

      // Along each axis a block spans one value, 128, or (for any 2^31) all of them.
      int line_shift = Covers == square ? 7 : 0, k_shift = Covers == given ? 31 : 7;
      if (Covers == given && (Transposed ? copy.scale_columns : copy.scale_rows) == 1)
        line_shift = 31;
      int row_shift = Grouped ? Transposed * 7 : Transposed ? k_shift : line_shift;
      int column_shift = Transposed ? line_shift : k_shift;
      long long down = row >> row_shift, across = column >> column_shift;
      long long at = 1ll * place.matrix * copy.scale_rows * copy.scale_columns +
                     (copy.scales_transposed ? across * copy.scale_rows + down
                                             : down * copy.scale_columns + across);

      Word largest = 0;
      if constexpr (Covers == line) {
#pragma unroll
        for (int i = 0; i < 16; ++i)
          largest = max(largest, storage.patch_maxima[Transposed][i][index]);
      } else if constexpr (Covers == square) {
#pragma unroll
        for (Word maximum : storage.warp_maxima) largest = max(largest, maximum);
      } else if (inside) {
        largest = __float_as_uint(copy.maxima[at]);
      }
      float scale = Round::scale(largest);
      storage.dividers[Transposed][index + index / 8] = Round::divider(scale);
      bool first =
          row >> row_shift << row_shift == row && column >> column_shift << column_shift == column;
      if (inside && first) copy.scales[at] = scale;
    }
  }

  static __forceinline__ void store_straight(const Patch& patch, const Arguments& arguments,
                                             Place place, const Storage& storage) {
    int row = place.row + patch_row() * 8, column = place.column + patch_column() * 8;
    Byte* target = arguments.straight.values +
                   arguments.columns * (1ll * place.matrix * arguments.rows + row) + column;
#pragma unroll
    for (int i = 0; i < 8; ++i, target += arguments.columns) {
      uint2 codes =
          Round::template codes<kInput>(storage.dividers[0][patch_row() * 9 + i], patch[i]);
      store<Config::aligned_columns>(target, codes,
                                     row + i < place.row_end ? arguments.columns - column : 0);
    }
  }

  // Each thread transposes its patch. The codes then pass through shared memory, swizzled, only so
  // that a warp writes whole 128-byte lines.
  static __forceinline__ void store_transposed(const Patch& patch, const Arguments& arguments,
                                               Place place, Storage& storage) {
    auto staged = [&](int line, int byte) {
      return storage.transposed_codes + line * 128 + (byte ^ line / 8 % 8 * 16);
    };
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      Word column[kWords];
#pragma unroll
      for (int j = 0; j < kWords; ++j) {
        if constexpr (size_of(kInput) == 4) {
          column[j] = patch[j][i];
        } else {
          column[j] =
              __byte_perm(patch[2 * j][i / 2], patch[2 * j + 1][i / 2], i % 2 ? 0x7632 : 0x5410);
        }
      }
      *reinterpret_cast<uint2*>(staged(patch_column() * 8 + i, patch_row() * 8)) =
          Round::template codes<kInput>(storage.dividers[1][patch_column() * 9 + i], column);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      int line = i * 32 + threadIdx.x / 8, byte = threadIdx.x % 8 * 16;
      int length = arguments.transposed_length, row = place.copy_row + byte,
          column = place.column + line;
      Byte* target = arguments.transposed.values +
                     length * (1ll * place.matrix * arguments.columns + column) + row;
      store<Config::aligned_rows>(target, *reinterpret_cast<const uint4*>(staged(line, byte)),
                                  column < arguments.columns ? length - row : 0);
    }
  }

  // Stores as many of a vector's codes as the line has `room` for: all or none, if it is `Aligned`.
  template <bool Aligned, class Vector>
  static __forceinline__ void store(Byte* target, Vector codes, int room) {
    if constexpr (Aligned) {
      if (room > 0) *reinterpret_cast<Vector*>(target) = codes;
    } else {
#pragma unroll
      for (int i = 0; i < sizeof(Vector); ++i) {
        if (i < room) target[i] = reinterpret_cast<const Word*>(&codes)[i / 4] >> i % 4 * 8;
      }
    }
  }
};

}  // namespace mircuda
