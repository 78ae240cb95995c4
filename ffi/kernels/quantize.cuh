// Quantizes a matrix, and its transpose if asked, from one read.
//
// A block takes a 128 x 128 tile and a thread an 8 x 8 patch of it. The patch stays in registers
// while the block finds its maxima, and is transposed there.
#pragma once

#include "rounding.cuh"

namespace mircuda {

// What one scale of a copy covers.
enum Extent {
  no_copy,
  line,    // 128 values that are consecutive in the copy
  square,  // the 128 x 128 tile
  given,   // a whole line or matrix, whose largest magnitude comes as an operand
};

template <class Config>
struct Quantize {
  using Arguments = QuantizeArguments;
  using Round = Rounding<Config::storage, Config::power_of_two>;

  static constexpr Type kInput = Config::input;
  static constexpr int kThreads = 256;
  static constexpr bool kBothWays = Config::straight != no_copy && Config::transposed != no_copy;
  static constexpr int kMinBlocks = size_of(kInput) == 4 ? 2 : kBothWays ? 3 : 4;
  static constexpr int kWords = 2 * size_of(kInput);  // in a patch's row
  static constexpr bool kHasSquares = Config::straight == square || Config::transposed == square;

  // Index 0 is for the tile's rows and 1 for its columns. The padding spreads patches over banks.
  struct Storage {
    Word patch_maxima[2][16][128 + 4];
    Divider dividers[2][128 + 16];
    Word warp_maxima[8];
  };
  static_assert(sizeof(Storage) == Config::shared_bytes, "the planner's figure differs");

  using Patch = Word[8][kWords];

  // Where this block's tile is.
  struct Place {
    int matrix;
    int row;
    int column;
  };

  // A warp covers 32 rows by 64 columns: whole 32-byte sectors of either copy.
  static __forceinline__ int patch_row() { return threadIdx.x / 64 * 4 + lane_index() / 8; }
  static __forceinline__ int patch_column() { return threadIdx.x / 32 % 2 * 8 + lane_index() % 8; }

  static __forceinline__ void run(const Arguments& arguments, Byte* shared) {
    Storage& storage = *reinterpret_cast<Storage*>(shared);
    unsigned across = ceil_div(arguments.columns, 128), down = ceil_div(arguments.rows, 128);
    Place place{int(blockIdx.x / across / down), int(blockIdx.x / across % down * 128),
                int(blockIdx.x % across * 128)};
    wait_for_previous_kernel();

    Patch patch;
    load(patch, arguments, place);
    share_maxima(patch, storage);
    __syncthreads();
    if (threadIdx.x < 128) {
      find_scales<false, Config::straight>(arguments, place, storage);
    } else {
      find_scales<true, Config::transposed>(arguments, place, storage);
    }
    __syncthreads();
    if constexpr (Config::straight != no_copy) store<false>(patch, arguments, place, storage);
    if constexpr (Config::transposed != no_copy) {
      Patch flipped;
      transpose(flipped, patch);
      store<true>(flipped, arguments, place, storage);
    }
  }

  // Values past the edges read as zero.
  static __forceinline__ void load(Patch& patch, const Arguments& arguments, Place place) {
    using Element = Bits<kInput>;
    int row = place.row + patch_row() * 8, column = place.column + patch_column() * 8;
    const Element* source =
        static_cast<const Element*>(arguments.input) +
        (static_cast<long long>(place.matrix) * arguments.rows + row) * arguments.columns + column;
#pragma unroll
    for (int i = 0; i < 8; ++i, source += arguments.columns) {
      int count = row + i < arguments.rows ? arguments.columns - column : 0;
#pragma unroll
      for (int j = 0; j < kWords; ++j) patch[i][j] = 0;
      if constexpr (Config::aligned_columns) {
#pragma unroll
        for (int j = 0; j < kWords / 4; ++j) {
          uint4 words{};
          if (count > 0) words = __ldcs(reinterpret_cast<const uint4*>(source) + j);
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

  // Each of 128 threads finds the scale of one line of the copy, and the first in a block saves it.
  template <bool Transposed, Extent Covers>
  static __forceinline__ void find_scales(const Arguments& arguments, Place place,
                                          Storage& storage) {
    if constexpr (Covers != no_copy) {
      const QuantizedView& copy = Transposed ? arguments.transposed : arguments.straight;
      int index = threadIdx.x % 128;
      int row = place.row + (Transposed ? 0 : index), column = place.column + (Transposed ? index : 0);
      bool inside = row < arguments.rows && column < arguments.columns;

      // Along each axis a block spans one value, 128, or (for any 2^31) all of them.
      int line_shift = Covers == square ? 7 : 0, k_shift = Covers == given ? 31 : 7;
      if (Covers == given && (Transposed ? copy.scale_columns : copy.scale_rows) == 1) line_shift = 31;
      int row_shift = Transposed ? k_shift : line_shift;
      int column_shift = Transposed ? line_shift : k_shift;
      long long at = (static_cast<long long>(place.matrix) * copy.scale_rows + (row >> row_shift)) *
                         copy.scale_columns +
                     (column >> column_shift);

      Word largest = 0;
      if constexpr (Covers == line) {
#pragma unroll
        for (int i = 0; i < 16; ++i) largest = max(largest, storage.patch_maxima[Transposed][i][index]);
      } else if constexpr (Covers == square) {
#pragma unroll
        for (Word maximum : storage.warp_maxima) largest = max(largest, maximum);
      } else if (inside) {
        largest = __float_as_uint(copy.maxima[at]);
      }
      float scale = Round::scale(largest);
      storage.dividers[Transposed][index + index / 8] = Round::divider(scale);
      bool first = row >> row_shift << row_shift == row && column >> column_shift << column_shift == column;
      if (inside && first) copy.scales[at] = scale;
    }
  }

  static __forceinline__ void transpose(Patch& flipped, const Patch& patch) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
#pragma unroll
      for (int j = 0; j < kWords; ++j) {
        if constexpr (size_of(kInput) == 4) {
          flipped[i][j] = patch[j][i];
        } else {
          flipped[i][j] = __byte_perm(patch[2 * j][i / 2], patch[2 * j + 1][i / 2], i % 2 ? 0x7632 : 0x5410);
        }
      }
    }
  }

  // `patch` lies as the copy does.
  template <bool Transposed>
  static __forceinline__ void store(const Patch& patch, const Arguments& arguments, Place place,
                                    const Storage& storage) {
    int row = place.row + patch_row() * 8, column = place.column + patch_column() * 8;
    int lines = Transposed ? arguments.columns : arguments.rows;
    int length = Transposed ? arguments.rows : arguments.columns;
    int first_line = Transposed ? column : row, start = Transposed ? row : column;
    Byte* target = (Transposed ? arguments.transposed : arguments.straight).values +
                   (static_cast<long long>(place.matrix) * lines + first_line) * length + start;
    const Divider* dividers = storage.dividers[Transposed] + (Transposed ? patch_column() : patch_row()) * 9;
#pragma unroll
    for (int i = 0; i < 8; ++i, target += length) {
      auto value = [&](int j) { return unpack<kInput>(patch[i], j); };
      Divider divider = dividers[i];
      uint2 codes{Round::codes(divider, value(0), value(1), value(2), value(3)),
                  Round::codes(divider, value(4), value(5), value(6), value(7))};
      int count = first_line + i < lines ? length - start : 0;
      if constexpr (Transposed ? Config::aligned_rows : Config::aligned_columns) {
        if (count > 0) *reinterpret_cast<uint2*>(target) = codes;
      } else {
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          if (j < count) target[j] = (j < 4 ? codes.x : codes.y) >> j % 4 * 8;
        }
      }
    }
  }
};

}  // namespace mircuda
