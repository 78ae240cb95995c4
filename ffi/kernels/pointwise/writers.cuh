// How a pointwise kernel writes each kind of output. A writer has these members, in calling order:
//
//   take_row(arguments, place, i, inside, values)   for each row of the patch in turn
//   share(storage)                                  followed by a barrier, if it has `kBarriers`
//   combine(arguments, place, storage)              followed by another, if it has two
//   finish(arguments, place, storage)
//
// The values of a row that is not `inside` the matrix may be anything, NaN too.
#pragma once

#include "pointwise/readers.cuh"
#include "quantize/short_rounding.cuh"
#include "quantize/tile_quantizer.cuh"

namespace mircuda {

// Word `index` of eight values in a row.
template <Type T>
__forceinline__ Word packed_word(const float (&values)[8], int index) {
  if constexpr (T == f32) {
    return __float_as_uint(values[index]);
  } else {
    return pack<T>(values[2 * index], values[2 * index + 1]);
  }
}

template <int Index, Type T>
struct StoreWriter {
  static constexpr int kIndex = Index;
  static constexpr int kBarriers = 0;
  struct Storage {};

  Bits<T>* target;

  __forceinline__ void take_row(const PointwiseArguments& arguments, Place place, int i,
                                bool inside, const float (&values)[8]) {
    if (i == 0) {
      target = static_cast<Bits<T>*>(arguments.tail.outputs[Index].data) +
               patch_start(place, 1ll * arguments.rows * arguments.columns, arguments.columns);
    }
#pragma unroll
    for (int j = 0; j < size_of(T) / 2; ++j) {
      auto word = [&](int k) { return packed_word<T>(values, j * 4 + k); };
      if (inside) reinterpret_cast<uint4*>(target)[j] = {word(0), word(1), word(2), word(3)};
    }
    target += arguments.columns;
  }

  __forceinline__ void share(Storage&) const {}
  __forceinline__ void combine(const PointwiseArguments&, Place, Storage&) const {}
  __forceinline__ void finish(const PointwiseArguments&, Place, Storage&) const {}
};

// Writes the tile's part of each row's or column's sum, which it adds up in a fixed order.
template <int Index, bool PerRow>
struct SumsWriter {
  static constexpr int kIndex = Index;
  static constexpr int kBarriers = 1;
  struct alignas(16) Storage {
    float patch_sums[16][128 + 4];  // the padding spreads patches over banks
  };

  float sums[8] = {};

  __forceinline__ void take_row(const PointwiseArguments& arguments, Place place, int i,
                                bool inside, const float (&values)[8]) {
    if constexpr (PerRow) {
      float sum = values[0];
#pragma unroll
      for (int j = 1; j < 8; ++j) sum += values[j];
      sums[i] = inside ? sum : 0;
    } else {
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[j] = inside ? sums[j] + values[j] : sums[j];
    }
  }

  __forceinline__ void share(Storage& storage) const {
    int part = PerRow ? patch_column() : patch_row(), first = PerRow ? patch_row() : patch_column();
#pragma unroll
    for (int i = 0; i < 8; ++i) storage.patch_sums[part][first * 8 + i] = sums[i];
  }

  // Half of the block takes the rows' sums, and half the columns'.
  __forceinline__ void combine(const PointwiseArguments& arguments, Place place,
                               Storage& storage) const {
    int index = threadIdx.x % 128, at = (PerRow ? place.row : place.column) + index;
    int length = PerRow ? arguments.rows : arguments.columns;
    if ((threadIdx.x < 128) != PerRow || at >= length) return;
    float sum = storage.patch_sums[0][index];
#pragma unroll
    for (int i = 1; i < 16; ++i) sum += storage.patch_sums[i][index];
    int parts = PerRow ? arguments.tail.row_parts : arguments.tail.column_parts;
    long long part = 1ll * place.matrix * parts + (PerRow ? place.column : place.row) / 128;
    static_cast<float*>(arguments.tail.outputs[Index].data)[part * length + at] = sum;
  }

  __forceinline__ void finish(const PointwiseArguments&, Place, Storage&) const {}
};

template <class Config, int Index>
struct QuantizedWriter {
  struct Format {
    static constexpr Type input = Config::outputs[Index].type;
    static constexpr Type storage = Config::outputs[Index].storage;
    static constexpr Extent straight = Config::outputs[Index].straight;
    static constexpr Extent transposed = Config::outputs[Index].transposed;
    static constexpr bool power_of_two = Config::outputs[Index].power_of_two;
    static constexpr bool aligned_rows = Config::aligned_rows;
    static constexpr bool aligned_columns = true;
  };
  using Round = Choose<Format::input == f32, Rounding<Format::storage, Format::power_of_two>,
                       ShortRounding<Format::input, Format::storage, Format::power_of_two>>;
  using Quantizer = TileQuantizer<Format, false, Round>;
  using Storage = typename Quantizer::Storage;

  static constexpr int kIndex = Index;
  static constexpr int kBarriers = 2;

  typename Quantizer::Patch patch;

  __forceinline__ void take_row(const PointwiseArguments& arguments, Place place, int i,
                                bool inside, const float (&values)[8]) {
#pragma unroll
    for (int j = 0; j < Quantizer::kWords; ++j) {
      Word word = packed_word<Format::input>(values, j);
      patch[i][j] = inside ? word : 0;
    }
  }

  __forceinline__ void share(Storage& storage) const { Quantizer::share_maxima(patch, storage); }

  __forceinline__ void combine(const PointwiseArguments& arguments, Place place,
                               Storage& storage) const {
    Quantizer::share_scales(copies(arguments), place, storage);
  }

  __forceinline__ void finish(const PointwiseArguments& arguments, Place place,
                              Storage& storage) const {
    Quantizer::store_copies(patch, copies(arguments), place, storage);
  }

 private:
  static __forceinline__ QuantizeArguments copies(const PointwiseArguments& arguments) {
    const TailOutputView& view = arguments.tail.outputs[Index];
    return {.straight = view.straight,
            .transposed = view.transposed,
            .rows = arguments.rows,
            .columns = arguments.columns,
            .transposed_length = arguments.rows};
  }
};

template <class Config, int Index>
auto patch_writer() {
  constexpr TailOutput output = Config::outputs[Index];
  if constexpr (output.kind == OutputKind::store) {
    return StoreWriter<Index, output.type>();
  } else if constexpr (output.kind == OutputKind::quantized) {
    return QuantizedWriter<Config, Index>();
  } else {
    return SumsWriter<Index, output.kind == OutputKind::row_sums>();
  }
}

}  // namespace mircuda
