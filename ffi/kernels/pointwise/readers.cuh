// How a pointwise kernel reads each kind of input. A reader has these members, in calling order:
//
//   start(arguments, place)                   begins the loads that the whole patch needs
//   load_row(arguments, i, inside, storage)   begins the copies for each of its rows in turn
//   share(storage)                            followed by a barrier, if it `kShares`
//   read_row(storage, i, values)              once those have ended; row 0 is always read
//
// Nothing past an edge is loaded, and the values there may be anything, NaN too.
#pragma once

#include "ptx/copies.cuh"
#include "quantize/patches.cuh"

namespace mircuda {

// Whether row `i` of the thread's patch lies in the matrix. No edge cuts through a patch's row.
__forceinline__ bool is_inside(const PointwiseArguments& arguments, Place place, int i) {
  bool has_columns = place.column + patch_column() * 8 < arguments.columns;
  return i < (has_columns ? arguments.rows - place.row - patch_row() * 8 : 0);
}

// The index of the patch's first element, in matrices with these strides.
__forceinline__ long long patch_start(Place place, long long batch_stride, int pitch) {
  return place.matrix * batch_stride + 1ll * (place.row + patch_row() * 8) * pitch +
         (place.column + patch_column() * 8);
}

// For an input that is absent. The others replace the members that they need.
template <int Index>
struct PatchReader {
  static constexpr int kIndex = Index;
  static constexpr bool kShares = false;
  struct Storage {};

  __forceinline__ void start(const PointwiseArguments&, Place) {}
  __forceinline__ void load_row(const PointwiseArguments&, int, bool, auto&) {}
  __forceinline__ void share(auto&) const {}
  __forceinline__ void read_row(const Storage&, int, float (&)[8]) const {}
};

// Each thread copies `Ahead` rows of its own patch to a ring in shared memory, and needs no barrier
// to read them. Loads into registers would be moved by ptxas, to just before their first use.
template <int Index, Type T, int Ahead>
struct TileReader : PatchReader<Index> {
  static constexpr int kVectors = size_of(T) / 2;  // in a patch's row
  struct Storage {
    uint4 rows[Ahead][kVectors][256];
  };

  const Bits<T>* source;

  __forceinline__ void start(const PointwiseArguments& arguments, Place place) {
    const TailInputView& view = arguments.tail.inputs[Index];
    source =
        static_cast<const Bits<T>*>(view.data) + patch_start(place, view.batch_stride, view.pitch);
  }

  __forceinline__ void load_row(const PointwiseArguments& arguments, int i, bool inside,
                                Storage& storage) {
#pragma unroll
    for (int j = 0; j < kVectors; ++j) {
      // The two vectors of an f32 row share a sector, which only L1 keeps from being fetched twice.
      copy_vector_if<kVectors == 2>(inside, &storage.rows[i % Ahead][j][threadIdx.x],
                                    reinterpret_cast<const uint4*>(source) + j);
    }
    source += arguments.tail.inputs[Index].pitch;
  }

  __forceinline__ void read_row(const Storage& storage, int i, float (&values)[8]) const {
    uint4 vectors[kVectors];
#pragma unroll
    for (int j = 0; j < kVectors; ++j) vectors[j] = storage.rows[i % Ahead][j][threadIdx.x];
#pragma unroll
    for (int j = 0; j < 8; ++j) values[j] = unpack<T>(reinterpret_cast<const Word*>(vectors), j);
  }
};

// A tile's 128 values pass through shared memory, so that they need no alignment and each is loaded
// and widened once.
template <int Index, Type T, bool PerRow>
struct LineReader : PatchReader<Index> {
  static constexpr bool kShares = true;
  struct alignas(16) Storage {
    float values[128];
  };

  Word bits;
  float kept[8];

  __forceinline__ void start(const PointwiseArguments& arguments, Place place) {
    const TailInputView& view = arguments.tail.inputs[Index];
    int at = (PerRow ? place.row : place.column) + threadIdx.x;
    bits = 0;
    if (threadIdx.x < 128 && at < (PerRow ? arguments.rows : arguments.columns)) {
      bits = __ldcg(static_cast<const Bits<T>*>(view.data) + place.matrix * view.batch_stride + at);
    }
  }

  __forceinline__ void share(Storage& storage) const {
    if (threadIdx.x < 128) storage.values[threadIdx.x] = unpack<T>(&bits, 0);
  }

  __forceinline__ void read_row(const Storage& storage, int i, float (&values)[8]) {
    if (PerRow || i == 0) {
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        kept[j] = storage.values[PerRow ? patch_row() * 8 + i : patch_column() * 8 + j];
      }
    }
#pragma unroll
    for (int j = 0; j < 8; ++j) values[j] = kept[j];
  }
};

template <int Index, Type T>
struct ScalarReader : PatchReader<Index> {
  using Storage = typename PatchReader<Index>::Storage;

  Word bits;

  __forceinline__ void start(const PointwiseArguments& arguments, Place place) {
    const TailInputView& view = arguments.tail.inputs[Index];
    bits = __ldca(static_cast<const Bits<T>*>(view.data) + place.matrix * view.batch_stride);
  }

  __forceinline__ void read_row(const Storage&, int, float (&values)[8]) const {
#pragma unroll
    for (float& value : values) value = unpack<T>(&bits, 0);
  }
};

template <class Config, int Index>
auto patch_reader() {
  constexpr TailInput input = Config::inputs[Index];
  if constexpr (input.kind == InputKind::absent) {
    return PatchReader<Index>();
  } else if constexpr (input.kind == InputKind::tile) {
    return TileReader<Index, input.type, Config::rows_ahead>();
  } else if constexpr (input.kind == InputKind::scalar) {
    return ScalarReader<Index, input.type>();
  } else {
    return LineReader<Index, input.type, input.kind == InputKind::row>();
  }
}

}  // namespace mircuda
